# SPDX-License-Identifier: Apache-2.0
"""Drive vLLM's scheduler as its engine core does, with its own manager or with kvshm's."""

import json
import os
import tempfile
import time
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path

import reference  # This sets vLLM's environment, so it must be imported first.

# isort: split
from vllm import config as configs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, resolve_kv_cache_block_sizes
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

import device
import kvshm

PLUGIN = "kvshm.vllm.Scheduler"
N_DRAFTS = 3
GROUPS = {
    "full": kvshm.Group("full", 0, 16),
    "window": kvshm.Group("window", 48, 16),
    "chunked": kvshm.Group("chunked", 64, 16),
    "compressed": kvshm.Group("compressed", 4, 16),
    "circular": kvshm.Group("circular", 4, 8),
    "mamba": kvshm.Group("mamba", 0, 16),
    "mamba2": kvshm.Group("mamba", 0, 16, checkpoint_align=1),
    "sharded": kvshm.Group("full", 0, 16, cp_ranks=2),
}
MODELS = tempfile.TemporaryDirectory()


@dataclass
class Case:
    """A configuration to test."""

    kinds: str  # Keys of GROUPS, joined by "+".
    n_blocks: int = 120
    max_len: int = 512
    max_seqs: int = 8
    step_tokens: int = 96
    overlaps: bool = False  # Asynchronous scheduling.
    policy: str = "fcfs"
    caching: bool = True
    eviction: str = "lru"
    drafter: str = ""  # "ngram", "eagle", or "mtp" with a module for each draft.
    stages: int = 1
    hash_tokens: int | None = None
    retention: int | None = 0
    block_tokens: int = 16

    @property
    def groups(self):
        return [GROUPS[kind] for kind in self.kinds.split("+")]


def make_model(name, **shape):
    folder = Path(MODELS.name, name)
    folder.mkdir(exist_ok=True)
    shape.update(max_position_embeddings=1 << 17, num_hidden_layers=2)
    (folder / "config.json").write_text(json.dumps(shape))
    return str(folder)


def make_config(case, scheduler_cls, **more):
    if case.drafter == "mtp":
        family = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
        folder = make_model("mtp", num_nextn_predict_layers=N_DRAFTS, **family)
    else:
        folder = make_model("llama", model_type="llama", architectures=["LlamaForCausalLM"])
    model = configs.ModelConfig(
        folder, skip_tokenizer_init=True, dtype="float16", max_model_len=case.max_len
    )
    parallel = configs.ParallelConfig(
        pipeline_parallel_size=case.stages, distributed_executor_backend="mp"
    )
    if case.drafter:
        more["speculative_config"] = configs.SpeculativeConfig(
            method=case.drafter,
            model=folder if case.drafter == "eagle" else None,
            num_speculative_tokens=N_DRAFTS,
            target_model_config=model,
            target_parallel_config=parallel,
        )
    has_states = any(group.kind == "mamba" for group in case.groups)
    config = configs.VllmConfig(
        model_config=model,
        parallel_config=parallel,
        device_config=configs.DeviceConfig("cpu"),
        cache_config=configs.CacheConfig(
            block_size=case.block_tokens,
            enable_prefix_caching=case.caching,
            mamba_cache_mode="align" if has_states and case.caching else "none",
            prefix_match_unit=case.hash_tokens,
            prefix_cache_retention_interval=case.retention,
        ),
        scheduler_config=configs.SchedulerConfig(
            max_model_len=case.max_len,
            is_encoder_decoder=False,
            max_num_seqs=case.max_seqs,
            max_num_batched_tokens=case.step_tokens,
            async_scheduling=case.overlaps,
            policy=case.policy,
            scheduler_cls=scheduler_cls,
        ),
        **more,
    )
    parallel.decode_context_parallel_size = max(max(g.cp_ranks for g in case.groups), 1)
    config.scheduler_config.disable_hybrid_kv_cache_manager = False  # As on a GPU.
    return config


def make_scheduler(case, scheduler_cls, given_specs=None, **more):
    """Construct the scheduler in the way that vLLM's engine core does."""
    os.environ["KVSHM_EVICTION"] = case.eviction
    config = make_config(case, scheduler_cls, **more)
    pool = kvshm.Pool(
        max_seq_tokens=case.max_len,
        caching=case.caching,
        draft_tokens=config.num_speculative_tokens,
        peek_tokens=config.num_prefill_lookahead_tokens,
    )
    if given_specs is None:
        given_specs = [reference.spec_of(group, pool) for group in case.groups]
    groups = [specs.KVCacheGroupSpec([f"layer{i}"], spec) for i, spec in enumerate(given_specs)]
    tensors = [specs.KVCacheTensor(4096 * case.n_blocks, ["layer0"], 0, 4096)]
    retention = case.retention if case.caching else None
    cache = specs.KVCacheConfig(case.n_blocks, tensors, groups, retention)
    config.cache_config.num_gpu_blocks = case.n_blocks
    block_size, hash_size = resolve_kv_cache_block_sizes(cache, config)
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=cache,
        structured_output_manager=StructuredOutputManager(config),
        block_size=block_size,
        hash_block_size=hash_size,
        log_stats=True,
    )


class Engine:
    """Its model has no KV, and samples by position."""

    def __init__(self, case, scheduler_cls, **more):
        self.case = case
        self.scheduler = scheduler = make_scheduler(case, scheduler_cls, **more)
        self.hasher = get_request_block_hasher(
            scheduler.hash_block_size, sha256, scheduler.num_hash_lookahead_tokens
        )
        self.in_flight = deque()
        self.seconds = []
        self.outputs = []
        self.counts = Counter()

    @property
    def errors(self):
        return [output.error for output in self.outputs if output.error]

    @property
    def is_busy(self):
        planned = any(plan.num_scheduled_tokens for plan, _ in self.in_flight)
        return self.scheduler.has_requests() or planned

    def submit(self, number, tokens, n_output, priority=0, extra=None, **options):
        params = SamplingParams(max_tokens=n_output, extra_args=extra)
        params.update_from_generation_config({}, eos_token_id=device.EOS)
        hashes = self.case.caching or self.scheduler.connector
        request = Request(
            str(number),
            list(tokens),
            params,
            None,
            arrival_time=number,
            priority=priority,
            block_hasher=self.hasher if hashes else None,
            **options,
        )
        self.scheduler.add_request(request)

    def abort(self, request_id):
        self.scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)

    def sample(self, plan):
        """Derive each token from its position. With short maximum lengths, 1 in 97 is the EOS."""
        requests = [self.scheduler.requests[i] for i in plan.num_scheduled_tokens]
        first = device.EOS + (self.case.max_len >= 1000)
        return [
            [] if r.is_prefill_chunk else [first + r.num_computed_tokens % 97] for r in requests
        ]

    def launch(self, plan):
        """Start a step. Return what finish() needs."""
        return self.sample(plan)

    def finish(self, plan, tokens, transfers=None):
        ids = list(plan.num_scheduled_tokens)
        indices = {name: n for n, name in enumerate(ids)}
        return ModelRunnerOutput(ids, indices, tokens, kv_connector_output=transfers)

    def step(self):
        """Run one step, and return what the scheduler decided in a comparable form."""
        scheduler = self.scheduler
        start = time.perf_counter()
        plan = scheduler.schedule()
        spent = time.perf_counter() - start
        self.in_flight.append((plan, self.launch(plan)))
        if len(self.in_flight) == scheduler.vllm_config.max_concurrent_batches:
            spent += self.take_output()
        self.seconds.append(spent)
        self.counts.update(steps=1, preemptions=len(plan.preempted_req_ids))
        copies = plan.kv_cache_block_copies or ()
        self.counts["copies"] += len(copies)
        return {
            "tokens": plan.num_scheduled_tokens,
            "preempted": plan.preempted_req_ids,
            "counts": dict(self.counts),
            "new": [
                (r.req_id, r.num_computed_tokens, r.block_ids) for r in plan.scheduled_new_reqs
            ],
            "added": plan.scheduled_cached_reqs.new_block_ids,
            "copies": sorted(map(tuple, copies)),
            "zeroed": set(plan.new_block_ids_to_zero or ()) - {c.dst_block_id for c in copies},
        }

    def take_output(self):
        """Finish the oldest step, and return the seconds that the scheduler took for it."""
        plan, launched = self.in_flight.popleft()
        output = self.finish(plan, launched)
        start = time.perf_counter()
        clients = self.scheduler.update_from_output(plan, output)
        spent = time.perf_counter() - start
        for client in clients.values():
            self.outputs += client.outputs
            if stats := client.scheduler_stats:
                self.counts["hit_tokens"] += stats.prefix_cache_stats.hits
                if loads := stats.connector_prefix_cache_stats:
                    self.counts["loaded_tokens"] += loads.hits + loads.preempted_hits
                if drafts := stats.spec_decoding_stats:
                    self.counts["drafts"] += drafts.num_draft_tokens
                    self.counts["accepted"] += drafts.num_accepted_tokens
        if self.case.drafter and not self.case.overlaps:
            n_missing = self.counts["steps"] % (N_DRAFTS + 1) * (self.case.drafter == "ngram")
            proposed = [[0] * (N_DRAFTS - n_missing) for _ in output.req_ids]
            self.scheduler.update_draft_token_ids(DraftTokenIds(output.req_ids, proposed))
        return spent

    def reset(self):
        """Reset the cache as after a weight update: beside a connector, with no step in flight."""
        while self.scheduler.connector and self.in_flight:
            self.take_output()
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True)

    def close(self):
        """Shut down, after checking that the plug-in has let go of everything."""
        manager = self.scheduler.kv_cache_manager
        if hasattr(manager, "leader"):
            while self.in_flight:
                self.take_output()
            manager.leader.audit()
            with kvshm.Inspector(manager.leader.name) as inspector:
                report = inspector.report(whole=True)
            assert not report.findings and not report.active_blocks and report.admissions, report
            assert not manager._held
        self.scheduler.shutdown()


class CheckedEngine(Engine):
    """Its model is a Device. A step runs only when its output is taken, as late as it may."""

    def __init__(self, case, scheduler_cls, **more):
        super().__init__(case, scheduler_cls, **more)
        self.device = device.Device(self.scheduler)
        self.answers = {}
        self.aborted = set()

    def submit(self, number, tokens, n_output, *args, **options):
        self.device.expect(str(number), tokens, n_output)
        self.answers[str(number)] = device.answer(
            tokens, min(n_output, self.case.max_len - len(tokens))
        )
        super().submit(number, tokens, n_output, *args, **options)

    def abort(self, request_id):
        self.aborted.add(request_id)
        super().abort(request_id)

    def launch(self, plan):
        requests = self.scheduler.requests
        return {name for name in plan.num_scheduled_tokens if not requests[name].is_prefill_chunk}

    def finish(self, plan, samples):
        self.device.prepare(plan)
        return super().finish(plan, self.device.run(plan, samples))

    def step(self):
        decided = super().step()
        if self.counts["steps"] % 16 == 0 and hasattr(self.scheduler.kv_cache_manager, "leader"):
            self.scheduler.kv_cache_manager.leader.audit()
        assert self.counts["steps"] < 100_000, "the requests make no progress"
        return decided

    def close(self):
        super().close()
        found = {name: [] for name in self.answers}
        for output in self.outputs:
            found[output.request_id] += output.new_token_ids
        for name, tokens in self.answers.items():
            assert found[name] == (tokens[: len(found[name])] if name in self.aborted else tokens)


def draw_requests(rng, case, n_requests=120):
    """Yield prompts that share prefixes or go on from an earlier answer, with output lengths."""
    stems = [[rng.randrange(8, 999) for _ in range(300)] for _ in range(4)]
    turns = deque(maxlen=16)
    for _ in range(n_requests):
        tokens = rng.choice(stems)[: rng.randrange(1, 300)]
        if turns and rng.random() < 0.4:
            tokens = rng.choice(turns)[:340]
        tokens = tokens + [rng.randrange(8, 999) for _ in range(rng.randrange(40))]
        n_output = rng.randrange(1, 120)
        turns.append(tokens + device.answer(tokens, n_output))
        yield tokens, n_output, rng.randrange(3) * (case.policy == "priority")


def serve(engines, requests, rng=None, resets=True):
    """Yield what each engine decides in each step. With `rng`, add aborts and cache resets."""
    first = engines[0].scheduler
    requests = enumerate(requests)
    while True:
        while len(first.waiting) < engines[0].case.max_seqs and (request := next(requests, None)):
            for engine in engines:
                engine.submit(request[0], *request[1])
        if not any(engine.is_busy for engine in engines):
            return
        if rng and first.requests and rng.random() < 0.02:
            victim = rng.choice(sorted(first.requests))
            for engine in engines:
                engine.abort(victim)
        if rng and resets and rng.random() < 0.004:
            for engine in engines:
                engine.reset()
        yield [engine.step() for engine in engines]
