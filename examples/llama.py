# SPDX-License-Identifier: Apache-2.0
"""A rank of a Llama model, whose attention goes through kvshm's tables.

Each pipeline stage has some of the layers, and the ranks of a stage split them tensor-parallel.
A single rank on a GPU runs its decode steps from a CUDA graph.

This is what the rank and its leader exchange:

    a message          the path of a new file at which to make the process group, or nothing
    a request's data   nothing, for greedy decoding, or the fields of Sampling as a JSON object
    a step's payload   Leader.plan_tokens()
    a step's reply     from the last stage, JSON: each entry's token, and its Sampling.describe()
"""

import asyncio
import gc
import json
import math
import operator
import os
import random
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from transformers import AutoModelForCausalLM

import kvshm
from kvshm.identity import resolve_commit, weights_id

TIMEOUT = 600
PEER_TIMEOUT = timedelta(seconds=30)  # How long a rank that dies while they meet holds up the rest.
HAS_GPU = torch.cuda.is_available()

Work = Callable[[], Tensor]


class PeerLost(Exception):
    """A collective has failed, as it does when another rank dies."""


def communicate(collective: Callable[..., Any], tensor: Tensor, **options: Any) -> Tensor:
    try:
        collective(tensor, **options)
    except (RuntimeError, ValueError) as error:  # ValueError: there is no process group.
        raise PeerLost(str(error)) from None
    return tensor


def cuda_graph(work: Work) -> Work:
    """Capture the work's kernels, and return a function that replays them on the current stream."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # cuBLAS sets itself up in its first call, which a capture does not allow.
    torch.cuda.current_stream().wait_stream(stream)
    gc.collect()  # Freeing device memory would spoil the capture.
    with torch.cuda.graph(graph, stream=stream):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class Sizes(NamedTuple):
    """All that the model takes from the host about a batch. Each may exceed the step's own."""

    n_entries: int
    n_tokens: int
    max_query_tokens: int
    max_key_tokens: int


@dataclass(frozen=True)
class Sampling:
    """How one sequence chooses its tokens."""

    request_id: int
    first_id: int = 0
    """The id of its request's sample 0. All samples get the same data, but must differ."""
    temperature: float = 0
    seed: int = 0
    logprobs: int | None = None

    def choose(self, logits: Tensor, position: int) -> int:
        """Draw the token at `position`.

        No state is kept between tokens. So all ranks draw the same, also after a preemption and if
        one of them is new.
        """
        if self.temperature < 1e-5:
            return int(logits.argmax())
        key = f"{self.seed} {self.request_id - self.first_id} {position}"
        generator = torch.Generator(logits.device).manual_seed(random.Random(key).getrandbits(63))
        return int((logits / self.temperature).softmax(-1).multinomial(1, generator=generator))

    def describe(self, logits: Tensor, token: int) -> Any:
        """If asked to, return pairs of id and log-probability: the token, then the likeliest."""
        if self.logprobs is None:
            return None
        logprobs = logits.log_softmax(-1)
        ids = [token, *logprobs.topk(self.logprobs).indices.tolist()]
        return list(zip(ids, logprobs[ids].tolist(), strict=True))


class Shard:
    """One rank's slice of the layers, attention heads and MLP weights, with its KV cache."""

    def __init__(
        self, name: str, revision: str, worker: kvshm.Worker, device: torch.device
    ) -> None:
        rank, n_ranks = worker.stage_rank, worker.stage_ranks
        model = AutoModelForCausalLM.from_pretrained(name, revision=revision).float()
        self.config = config = model.config
        if config.model_type != "llama" or n_ranks > config.num_key_value_heads:
            raise SystemExit(
                f"{name} must be a Llama model with a KV head for each rank of a stage"
            )
        if worker.n_stages > (n_layers := config.num_hidden_layers):
            raise SystemExit(f"{name} has only {n_layers} layers to divide among the stages")
        first, end = ((worker.stage + i) * n_layers // worker.n_stages for i in (0, 1))

        def share(n_units: int, unit: int = 1) -> slice:
            return slice(rank * n_units // n_ranks * unit, (rank + 1) * n_units // n_ranks * unit)

        n_heads = config.num_key_value_heads
        keys = share(n_heads, config.head_dim)
        queries = share(n_heads, config.head_dim * config.num_attention_heads // n_heads)
        hidden, every = share(config.intermediate_size), slice(None)
        parts = {
            "q_proj": (queries, every),
            "k_proj": (keys, every),
            "v_proj": (keys, every),
            "o_proj": (every, queries),
            "gate_proj": (hidden, every),
            "up_proj": (hidden, every),
            "down_proj": (every, hidden),
        }
        self.layers = [
            {
                (part := path.split(".")[-2]): weight[parts.get(part, every)].to(device, copy=True)
                for path, weight in layer.state_dict().items()
            }
            for layer in model.model.layers[first:end]
        ]
        self.embed, self.norm, self.head = (
            module.to(device)
            for module in (model.model.embed_tokens, model.model.norm, model.lm_head)
        )
        self.rotary = model.model.rotary_emb
        self.token_shape = ((keys.stop - keys.start) // config.head_dim, config.head_dim)
        self.token_bytes = len(self.layers) * 2 * (keys.stop - keys.start) * 4
        self.device, self.is_whole = device, n_ranks == 1

    def allocate(self, worker: kvshm.Worker) -> list[Tensor]:
        """Allocate and return a K and a V tensor for each layer, and wrap kvshm's tables.

        Each tensor has the shape (blocks, tokens in a block, KV heads, head size).
        """
        view, tables = worker.view(), worker.tables()
        self.positions, self.slots, self.table, self.lengths, self.offsets = map(
            torch.from_dlpack,
            (view.positions, view.slots, tables.dense, tables.lengths, tables.query_offsets),
        )
        every_position = torch.arange(view.row_width * view.block_tokens)[None]
        angles = self.rotary(torch.empty(0), every_position)
        self.cos, self.sin = (angle[0, :, None].to(self.device) for angle in angles)
        shape = (view.n_blocks, view.block_tokens, *self.token_shape)
        self.kv = [torch.zeros(shape, device=self.device) for _ in range(2 * len(self.layers))]
        return self.kv

    def forward(self, sizes: Sizes, x: Tensor, stage: dist.ProcessGroup | None) -> Tensor:
        """Run this stage's layers on the step's hidden states, together with its other ranks.

        Attention pads every entry's queries to the length of the longest. No shape depends on a
        tensor's contents and nothing is read back, so a graph can capture this. Tokens past the
        step's own write their KV to the null block, which no real token attends to.
        """
        n_entries, n_tokens, max_query_tokens, max_key_tokens = sizes
        block_tokens = self.kv[0].shape[1]
        positions, slots = self.positions[:n_tokens], self.slots[:n_tokens]
        table = self.table[:n_entries, : -(-max_key_tokens // block_tokens)]

        # The token for each place among the padded queries, and the place of each token.
        starts, tokens = self.offsets[:n_entries], torch.arange(n_tokens, device=self.device)
        places = (starts[:, None] + tokens[:max_query_tokens]).clamp(max=n_tokens - 1)
        entries = torch.searchsorted(starts, tokens, right=True) - 1
        columns = (tokens - starts[entries]).clamp(max=max_query_tokens - 1)

        keys_at = torch.arange(table.shape[1] * block_tokens, device=self.device)
        mask = (keys_at <= positions[places][..., None])[:, None]
        cos, sin = self.cos[positions], self.sin[positions]

        def rotate(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat((-second, first), -1) * sin

        def add_up(part: Tensor) -> Tensor:
            return part if self.is_whole else communicate(dist.all_reduce, part, group=stage)

        for w, k_pages, v_pages in zip(self.layers, self.kv[::2], self.kv[1::2], strict=True):
            h = rms_norm(x, x.shape[1:], w["input_layernorm"], self.config.rms_norm_eps)
            q, k, v = (linear(h, w[f"{n}_proj"]).view(n_tokens, -1, cos.shape[-1]) for n in "qkv")
            k_pages.flatten(0, 1)[slots], v_pages.flatten(0, 1)[slots] = rotate(k), v
            k, v = (pages[table].flatten(1, 2).transpose(1, 2) for pages in (k_pages, v_pages))
            q = rotate(q)[places].transpose(1, 2)
            h = scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)
            x = x + add_up(linear(h[entries, columns].flatten(1), w["o_proj"]))

            h = rms_norm(x, x.shape[1:], w["post_attention_layernorm"], self.config.rms_norm_eps)
            h = silu(linear(h, w["gate_proj"])) * linear(h, w["up_proj"])
            x = x + add_up(linear(h, w["down_proj"]))
        return x

    def logits(self, sizes: Sizes, x: Tensor) -> Tensor:
        """Return the logits of each entry's next token, from the last layer's hidden states."""
        return self.head(self.norm(x[self.offsets[1 : sizes.n_entries + 1] - 1]))


class Rank:
    """Runs the leader's steps on a shard, and keeps what it must know of each row."""

    def __init__(self, worker: kvshm.AsyncWorker, shard: Shard) -> None:
        self.worker, self.shard = worker, shard
        self.stage: dist.ProcessGroup | None = None
        self.sampling: dict[int, Sampling] = {}
        self.last_sampled: dict[int, int] = {}
        self.stream = torch.cuda.current_stream().cuda_stream if worker.device == "cuda" else 0
        pool = worker.wait_pool(TIMEOUT)
        n_decodes = min(pool.max_seqs, pool.max_step_tokens)
        self.largest_decode = Sizes(n_decodes, n_decodes, 1, pool.max_seq_tokens)
        self.tokens = torch.zeros(pool.max_step_tokens, dtype=torch.int64, device=shard.device)
        self.replay_decode: Work | None = None

    def capture_decode(self, capture: Callable[[Work], Work]) -> None:
        """Capture the largest decode step on a dummy batch. Padding lets it serve smaller ones."""
        sizes = self.largest_decode
        self.worker.upload_inert(
            sizes.n_entries, 1, sizes.max_key_tokens, self.stream, timeout=TIMEOUT
        )
        self.replay_decode = capture(lambda: self.forward(sizes))

    def disconnect(self) -> None:
        """Close the connections, so that the ranks that wait for this one fail too."""
        self.stage = None
        if dist.is_initialized():
            dist.destroy_process_group()

    def connect(self, path: str) -> None:
        """Replace the process group, or without a path close it.

        After a failure here, torch's next group would not match that of a new rank. So the error
        ends this rank, and the launcher replaces it too.
        """
        self.disconnect()
        if path:
            backend = "nccl" if self.worker.device == "cuda" else "gloo"
            size, rank = self.worker.n_ranks, self.worker.rank
            dist.init_process_group(backend, f"file://{path}", PEER_TIMEOUT, size, rank)
            if self.worker.n_stages > 1:
                self.stage, _ = dist.new_subgroups(self.worker.stage_ranks, timeout=PEER_TIMEOUT)

    def forward(self, sizes: Sizes) -> Tensor | None:
        """Take the step through this stage. The last returns logits, and the others pass it on."""
        worker, x = self.worker, self.shard.embed(self.tokens[: sizes.n_tokens])
        if worker.stage > 0:
            communicate(dist.recv, x, src=worker.rank - worker.stage_ranks)
        x = self.shard.forward(sizes, x, self.stage)
        if worker.stage + 1 == worker.n_stages:
            return self.shard.logits(sizes, x)
        communicate(dist.send, x, dst=worker.rank + worker.stage_ranks)
        return None

    def compute(self, step: kvshm.Step, inputs: "array[int]") -> Tensor | None:
        """Like forward(), on these tokens, and from the graph if that covers the step."""
        sizes = Sizes(len(step.entries), step.n_tokens, step.max_query_tokens, step.max_key_tokens)
        self.tokens[: sizes.n_tokens] = torch.tensor(inputs, device=self.shard.device)
        if self.replay_decode and all(map(operator.le, sizes, self.largest_decode)):
            return self.replay_decode()
        return self.forward(sizes)

    def run(self, step: kvshm.Step) -> bytes:
        """Run a step, and return its reply."""
        for event, data in zip(step.started, step.started_data, strict=True):
            self.sampling[event.row] = Sampling(event.request_id, **json.loads(data or "{}"))
        self.worker.upload(self.stream)
        for copy in step.copies:
            for pages in self.shard.kv:
                pages[copy.target] = pages[copy.source]

        inputs, first = array("I", step.payload), 0
        for entry in step.entries:
            # The leader planned this entry while its input token was still being sampled. If that
            # step failed, this one is discarded too, and any token will do.
            if entry.flags & kvshm.EntryFlag.PENDING:
                inputs[first] = self.last_sampled.get(entry.row, 0)
            first += entry.n_tokens
        logits = self.compute(step, inputs) if inputs else None

        tokens, logprobs = [0] * len(step.entries), [None] * len(step.entries)
        for i, entry in enumerate(step.entries):
            if logits is not None and entry.flags & kvshm.EntryFlag.SAMPLES:
                sampling = self.sampling[entry.row]
                tokens[i] = sampling.choose(logits[i], entry.computed_tokens + entry.n_tokens)
                logprobs[i] = sampling.describe(logits[i], tokens[i])
                self.last_sampled[entry.row] = tokens[i]
        return json.dumps({"tokens": tokens, "logprobs": logprobs}).encode()

    async def serve(self) -> None:
        """Follow the leader until it closes the worker group.

        An idle rank wakes once a second in next_async(), but 20 times in next().
        """
        while True:
            try:
                step = await self.worker.next_async(math.inf)
                self.worker.done(self.run(step), timeout=TIMEOUT)
            except kvshm.MessageFirst:
                self.connect(self.worker.recv(TIMEOUT).data.decode())
            except PeerLost as error:
                self.disconnect()
                self.worker.fail(str(error), timeout=TIMEOUT)
            except kvshm.Closed:
                return self.disconnect()


def run_rank(
    model: str,
    kv_mib: float,
    pool: kvshm.Pool,
    on_load: Callable[[], None] = lambda: None,
    on_gpu: bool = HAS_GPU,
    capture: Callable[[Work], Work] | None = cuda_graph if HAS_GPU else None,
) -> None:
    """Load this rank's shard, report its share of `kv_mib`, and run steps until the end."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    torch.set_float32_matmul_precision("highest")  # Some images turn on TF32, which changes tokens.
    tables = kvshm.TablesOptions(dense=True, pad_slot_0=True, id_bytes=8, length_bytes=8)
    commit = resolve_commit(model)  # A branch could move between identifying and loading.
    model_id = weights_id(model, commit)  # The leader takes the id that its ranks state.
    worker = kvshm.AsyncWorker(
        timeout=TIMEOUT, device="cuda" if on_gpu else "host", tables=tables, model_id=model_id
    )
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // worker.n_ranks, 1))
    shard = Shard(model, commit or "main", worker, device)
    if weights_id(model, commit) != model_id:
        raise SystemExit(f"{model} changed while it was loaded")
    on_load()
    free = torch.cuda.mem_get_info()[0] // 2 if on_gpu else math.inf
    room = min(free, kv_mib * 2**20 / worker.n_ranks)
    with worker, torch.inference_mode(), suppress(kvshm.Closed):
        worker.report(int(room // (shard.token_bytes * pool.block_tokens)))
        worker.wait_pool(TIMEOUT)
        kv = shard.allocate(worker)
        if pool.store or pool.host_blocks:
            worker.register([(pages.data_ptr(), pages[0].nbytes) for pages in kv])
        rank = Rank(worker, shard)
        if capture and worker.n_ranks == 1:  # A graph would outlive the process group that it uses.
            rank.capture_decode(capture)
        asyncio.run(rank.serve())
