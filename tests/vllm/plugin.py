# SPDX-License-Identifier: Apache-2.0
"""Run vLLM's scheduler once with its own KV-cache manager and once with kvshm's.

The model is simulated. Both must schedule the same tokens into the same blocks in every step.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from dataclasses import dataclass, replace
from itertools import count, islice, product
from pathlib import Path

import reference  # This sets vLLM's environment, so it must be imported first.

# isort: split
from vllm import config as configs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, resolve_kv_cache_block_sizes
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

import kvshm

PLUGIN = "kvshm.vllm.Scheduler"
os.environ["KVSHM_EVICTION"] = "lru"


@dataclass
class Case:
    """A configuration to test. `overlaps` turns on asynchronous scheduling."""

    groups: tuple
    n_blocks: int = 120
    max_len: int = 512
    max_seqs: int = 8
    step_tokens: int = 96
    overlaps: bool = False
    policy: str = "fcfs"
    caching: bool = True


def make_config(case, scheduler_cls, **more):
    with tempfile.TemporaryDirectory() as model:
        shape = {"model_type": "llama", "max_position_embeddings": case.max_len}
        shape.update(architectures=["LlamaForCausalLM"], num_hidden_layers=1)
        Path(model, "config.json").write_text(json.dumps(shape))
        has_states = any(group.kind == "mamba" for group in case.groups)
        return configs.VllmConfig(
            model_config=configs.ModelConfig(model, skip_tokenizer_init=True, dtype="float16"),
            device_config=configs.DeviceConfig("cpu"),
            cache_config=configs.CacheConfig(
                block_size=16,
                enable_prefix_caching=case.caching,
                mamba_cache_mode="align" if has_states and case.caching else "none",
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


def make_scheduler(case, scheduler_cls, **more):
    """Construct the scheduler in the way that vLLM's engine core does."""
    config = make_config(case, scheduler_cls, **more)
    pool = kvshm.Pool(max_seq_tokens=case.max_len, caching=case.caching)
    groups = [
        specs.KVCacheGroupSpec([f"layer{i}"], reference.spec_of(group, pool))
        for i, group in enumerate(case.groups)
    ]
    cache = specs.KVCacheConfig(case.n_blocks, [], groups, 0 if case.caching else None)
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


def trim_as_kvshm_does(scheduler):
    """Free the blocks that windows have passed now, and not at the request's next allocation.

    This is one of the differences by design in docs/vllm.md.
    """
    for request in scheduler.running:
        scheduler.kv_cache_manager.remove_skipped_blocks(
            request.request_id, request.num_computed_tokens
        )


def key_as_kvshm_does(manager):
    """Make vLLM cache all of a request's scheduled tokens before it frees the request."""
    free = manager.free

    def key_and_free(request):
        if request.num_computed_tokens:
            manager.cache_blocks(request, min(request.num_computed_tokens, request.num_tokens))
        free(request)

    manager.free = key_and_free


class Engine:
    def __init__(self, case, scheduler_cls):
        self.case = case
        self.scheduler = make_scheduler(case, scheduler_cls)
        self.trims = not scheduler_cls and any(group.kind != "full" for group in case.groups)
        if not scheduler_cls and case.overlaps:
            key_as_kvshm_does(self.scheduler.kv_cache_manager)
        self.hasher = get_request_block_hasher(self.scheduler.hash_block_size, sha256)
        self.in_flight = deque()
        self.seconds = []
        self.errors = []
        self.counts = Counter()

    def submit(self, number, tokens, n_output, priority, resumable=False):
        params = SamplingParams(max_tokens=n_output)
        params.update_from_generation_config({}, eos_token_id=7)
        hasher = self.hasher if self.case.caching else None
        request = Request(
            str(number),
            tokens,
            params,
            None,
            arrival_time=number,
            priority=priority,
            block_hasher=hasher,
            resumable=resumable,
        )
        self.scheduler.add_request(request)

    def sample(self, plan):
        """Derive each token from its position. With short maximum lengths, 1 in 97 is the EOS."""
        ids = list(plan.num_scheduled_tokens)
        requests = [self.scheduler.requests[i] for i in ids]
        first = 7 if self.case.max_len < 1000 else 8
        tokens = [
            [] if r.is_prefill_chunk else [first + r.num_computed_tokens % 97] for r in requests
        ]
        return ModelRunnerOutput(ids, {i: n for n, i in enumerate(ids)}, tokens)

    def step(self):
        """Run one step, and return what the scheduler decided in a comparable form."""
        start = time.perf_counter()
        plan = self.scheduler.schedule()
        spent = time.perf_counter() - start
        if self.trims:
            trim_as_kvshm_does(self.scheduler)
        self.in_flight.append((plan, self.sample(plan)))
        if len(self.in_flight) > self.case.overlaps:
            start = time.perf_counter()
            outputs = self.scheduler.update_from_output(*self.in_flight.popleft())
            spent += time.perf_counter() - start
            for client in outputs.values():
                self.errors += [output.error for output in client.outputs if output.error]
                if stats := client.scheduler_stats:
                    self.counts["hit_tokens"] += stats.prefix_cache_stats.hits
        self.seconds.append(spent)
        self.counts.update(steps=1, preemptions=len(plan.preempted_req_ids))
        return {
            "tokens": plan.num_scheduled_tokens,
            "new": [
                (r.req_id, r.num_computed_tokens, r.block_ids) for r in plan.scheduled_new_reqs
            ],
            "added": plan.scheduled_cached_reqs.new_block_ids,
            "preempted": plan.preempted_req_ids,
            "copies": sorted(map(tuple, plan.kv_cache_block_copies or ())),
            "zeroed": set(plan.new_block_ids_to_zero or ())
            - {copy.dst_block_id for copy in plan.kv_cache_block_copies or ()},
            "counts": dict(self.counts),
        }


def compare(case, requests, rng=None):
    """Serve the requests on both managers. With `rng`, add random aborts and cache resets."""
    engines = stock, ours = Engine(case, None), Engine(case, PLUGIN)
    requests = enumerate(requests)
    while True:
        for number, request in islice(
            requests, max(case.max_seqs - len(stock.scheduler.waiting), 0)
        ):
            for engine in engines:
                engine.submit(number, list(request[0]), *request[1:])
        if not stock.scheduler.has_requests() and not any(
            p.num_scheduled_tokens for p, _ in stock.in_flight
        ):
            break
        if rng and stock.scheduler.requests and rng.random() < 0.02:
            victim = rng.choice(sorted(stock.scheduler.requests))
            for engine in engines:
                engine.scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)
        if rng and rng.random() < 0.004:
            assert all(e.scheduler.reset_prefix_cache(reset_running_requests=True) for e in engines)
        theirs, mine = stock.step(), ours.step()
        # The priority policy can preempt a request that is already in the step. kvshm then frees
        # its blocks in another order than vLLM, so the block ids are not compared.
        for key in ("tokens", "preempted") if case.policy == "priority" else theirs:
            assert theirs[key] == mine[key], (case, stock.counts, key, theirs[key], mine[key])

    leader = ours.scheduler.kv_cache_manager.leader
    with kvshm.Inspector(leader.name) as inspector:
        report = inspector.report(whole=True)
    assert not report.findings and not report.active_blocks and report.admissions, report
    assert not ours.scheduler.kv_cache_manager._held
    ours.scheduler.shutdown()
    return engines


def draw_requests(rng, case):
    stems = [[rng.randrange(8, 999) for _ in range(300)] for _ in range(4)]
    for _ in range(120):
        tokens = rng.choice(stems)[: rng.randrange(1, 300)]
        tail = [rng.randrange(8, 999) for _ in range(rng.randrange(40))]
        yield tokens + tail, rng.randrange(1, 120), rng.randrange(3) * (case.policy == "priority")


def read_trace(path, limit):
    with open(path) as lines:
        for row in map(json.loads, islice(lines, limit)):
            tokens = [8 + number for number in row["hash_ids"] for _ in range(512)]
            yield tokens[: row["input_length"]], row["output_length"], 0


def check_refusals(case):
    """Check that unsupported settings are refused at start-up with the reason."""
    refused = {
        "KV events": {"kv_events_config": configs.KVEventsConfig(enable_kv_cache_events=True)},
        "--kv-cache-metrics": {
            "observability_config": configs.ObservabilityConfig(kv_cache_metrics=True)
        },
        "CrossAttentionSpec": {},
    }
    for reason, more in refused.items():
        try:
            make_scheduler(
                case if more else replace(case, groups=(kvshm.Group("cross", 8, 16),)),
                PLUGIN,
                **more,
            )
        except kvshm.Invalid as error:
            assert reason in str(error), error
        else:
            raise AssertionError(f"{reason} was not refused")


def check_session(case, n_prompt):
    """Check that a streaming request can stop and then continue with more input.

    With asynchronous scheduling, a step beyond the stop token is already in flight by then.
    """
    engine = Engine(case, PLUGIN)
    scheduler, manager = engine.scheduler, engine.scheduler.kv_cache_manager
    sample = engine.sample

    def stop_once(plan):
        output = sample(plan)
        for tokens in filter(None, output.sampled_token_ids):
            tokens[0] = 7 if scheduler.requests["0"].num_computed_tokens == n_prompt + 5 else 9
        return output

    engine.sample = stop_once
    for tokens in range(10, 10 + n_prompt), range(500, 520):
        engine.submit(0, list(tokens), 100, 0, resumable=True)
        for _ in range(12):
            engine.step()
    info = manager.leader.get(manager._held["0"].seq)
    assert info.committed_tokens == scheduler.requests["0"].num_computed_tokens > n_prompt + 25
    manager.leader.audit()
    scheduler.shutdown()


def smallest_pool(case):
    """Return an engine with the smallest pool allowed, checking the error for each smaller one."""
    for n_blocks in count(case.max_len // 16 // 2 if case.groups[0].kind == "full" else 4):
        try:
            return Engine(replace(case, n_blocks=n_blocks), PLUGIN)
        except kvshm.Invalid as error:
            assert re.search(rf"is {case.max_len}, .* only \d+ tokens in {n_blocks} bl", str(error))


def check_limits(case, rng):
    """Check that the engine survives the longest prompts, and sessions that grow too long."""
    engine = smallest_pool(case)
    scheduler, longest = engine.scheduler, case.max_len - 1

    def draw_tokens():
        return [9] * rng.choice(
            [1, longest, longest - rng.randrange(40), rng.randrange(1, longest)]
        )

    def run(n_steps):
        while n_steps and scheduler.has_requests():
            engine.step()
            n_steps -= 1

    for number in range(30):
        engine.submit(number, draw_tokens(), rng.randrange(1, 60), rng.randrange(3))
    run(100_000)
    for number in range(30, 50):
        n_errors = len(engine.errors)
        while len(engine.errors) == n_errors:
            engine.submit(number, draw_tokens()[: rng.choice([99, longest])], 9, 0, resumable=True)
            run(rng.choice([0, 3, 100_000]))
    assert not scheduler.requests and not scheduler.kv_cache_manager.usage
    assert all(f"length of {case.max_len}" in error.message for error in engine.errors)
    scheduler.kv_cache_manager.leader.audit()
    scheduler.shutdown()


def check_recording(case):
    """Check that kvshm record has each request from its arrival, and each step's true time."""
    engine = Engine(replace(case, max_seqs=1), PLUGIN)
    command = [Path(sys.executable).with_name("kvshm"), "record", "--requests", "3"]
    name = engine.scheduler.kv_cache_manager.leader.name
    with subprocess.Popen([*command, name], stdout=subprocess.PIPE) as recorder:
        first = json.loads(recorder.stdout.readline())["engine"]
        for number in range(3):
            engine.submit(number, list(range(10, 50)), 4, 0)
        sample = engine.sample
        engine.sample = lambda plan: time.sleep(0.01) or sample(plan)
        while engine.scheduler.has_requests():
            engine.step()
        rows = list(map(json.loads, recorder.stdout))
    engine.scheduler.shutdown()

    assert first["max_step_tokens"] == case.step_tokens, first
    assert first["steps_in_flight"] == 1 + case.overlaps, first
    steps, requests = ([row for row in rows if key in row] for key in ("step_ms", "timestamp"))
    assert sum(step["tokens"] for step in steps) == 40 + 8 + 8 + 3 * 3, steps
    assert sum(step["step_ms"] for step in steps) >= 10 * len(steps), steps
    for number, row in enumerate(requests):
        assert (row["input_length"], row["output_length"]) == (40, 4), row
        assert row["hit_tokens"] == 32 * (number > 0) and row["hash_ids"] == requests[0]["hash_ids"]
        assert row["first_token_ms"] >= 10 + 40 * number, row  # It has waited for the others.
        assert row["timestamp"] <= requests[0]["timestamp"] + requests[0]["first_token_ms"], row
    assert len(requests) == 3 and len(requests[0]["hash_ids"]) == 2, requests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="Mooncake's conversation trace")
    parser.add_argument("--limit", type=int, default=200, help="of its requests")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()

    full, window = kvshm.Group("full", 0, 16), kvshm.Group("window", 48, 16)
    chunked, mamba = kvshm.Group("chunked", 64, 16), kvshm.Group("mamba", 0, 16)
    check_refusals(Case((full,)))
    for overlaps in False, True:
        check_recording(Case((full,), overlaps=overlaps))
    for groups in (full,), (window,), (full, window), (full, chunked), (full, mamba):
        counts = Counter()
        case = Case(groups, n_blocks=40 + 20 * len(groups))
        for variant in (
            case,
            replace(case, overlaps=True),
            replace(case, caching=False),
            replace(case, caching=False, policy="priority"),
        ):
            for seed in range(args.seeds):
                rng = random.Random(seed)
                counts += compare(variant, draw_requests(rng, variant), rng)[0].counts
        for n_prompt in range(70, 76):
            check_session(replace(case, overlaps=n_prompt > 70), n_prompt)
        for overlaps, policy in product((False, True), ("fcfs", "priority")):
            for seed in range(args.seeds):
                check_limits(replace(case, overlaps=overlaps, policy=policy), random.Random(seed))
        assert counts["hit_tokens"] and counts["preemptions"], counts
        print(f"{'+'.join(group.kind for group in groups)}: equal in {dict(counts)}")

    for overlaps in (False, True) if args.trace else ():
        case = Case((full,), 65536, 131072, 256, 8192, overlaps)
        stock, ours = compare(case, read_trace(args.trace, args.limit))
        print(f"the trace, {'async' if overlaps else 'sync'}: equal in {dict(stock.counts)}")
        for name, engine in ("vLLM", stock), ("kvshm", ours):
            mean, median = (1e6 * f(engine.seconds) for f in (statistics.mean, statistics.median))
            print(f"  a step with {name}'s manager: mean {mean:.0f} us, median {median:.0f} us")


if __name__ == "__main__":
    main()
