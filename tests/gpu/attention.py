#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""Compare PyTorch's paged attention on kvshm's tables with dense attention in float64.

The pool has a full, a sliding-window and a cross-attention group. PagedAttention with
flex_attention runs everywhere. varlen_attn, which is FlashAttention 2, runs too where it takes a
block table: from PyTorch 2.14 on, with a GPU of compute capability 8.0 or more.
"""

import warnings
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kvshm
import stage

HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 64
MAX_SEQS, MAX_SEQ_TOKENS, CHUNK_TOKENS, OUTPUT_TOKENS = 4, 384, 40, 4
WINDOW_TOKENS, ENCODER_TOKENS, VOCABULARY = 40, 1500, 64
GROUPS = (
    kvshm.Group("full"),
    kvshm.Group("window", WINDOW_TOKENS),
    kvshm.Group("cross", ENCODER_TOKENS),
)
TIMEOUT = 60


@dataclass
class Request:
    first_step: int
    tokens: list[int]
    encoder: list[int]


def make_requests():
    """The first runs alone, with 4 tokens beside the encoder's 1,500. The last hits the second."""

    def draw(n_tokens):
        return torch.randint(VOCABULARY, (n_tokens,)).tolist()

    long = Request(1, draw(310), draw(21))
    return [
        Request(0, draw(4), draw(ENCODER_TOKENS)),
        long,
        Request(2, draw(53), draw(270)),
        Request(10, long.tokens + draw(7), long.encoder),
    ]


@dataclass
class Batch:
    """One cache group's arguments for a kernel. The tables are the rank's own, at full size."""

    kind: str
    q: Tensor
    k_pages: Tensor
    v_pages: Tensor
    dense: Tensor
    lengths: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    n_entries: int = 0
    max_query_tokens: int = 0
    max_key_tokens: int = 0


class Flex:
    """Every call has the same shapes, padding included, so flex_attention is traced only once."""

    name, dtype, tolerance = "flex_attention", torch.float32, 1e-3
    page_tokens, n_blocks = 16, 200

    def __call__(self, batch):
        device, page_tokens = batch.q.device, self.page_tokens
        starts, ends = batch.query_offsets[:-1, None], batch.query_offsets[1:, None]
        places = starts + torch.arange(CHUNK_TOKENS, device=device)
        lengths = batch.lengths[:, None].expand_as(places)
        # A query sees the keys from `first` to just before `end`.
        end = lengths.clone() if batch.kind == "cross" else lengths - (ends - places) + 1
        first = end - WINDOW_TOKENS if batch.kind == "window" else torch.zeros_like(end)

        table = batch.dense[:, : -(-batch.max_key_tokens // page_tokens)].long()
        cells = torch.arange(table.shape[1], device=device).expand_as(table)
        pages = PagedAttention(self.n_blocks, page_tokens, MAX_SEQS, device)
        pages.page_table[:, : table.shape[1]] = table
        pages.physical_to_logical.scatter_(1, table, cells)
        pages.physical_to_logical[:, kvshm.NULL_BLOCK] = -1

        def is_visible(entry, head, query, key):
            return (first[entry, query] <= key) & (key < end[entry, query])

        mask = create_block_mask(
            is_visible, MAX_SEQS, None, CHUNK_TOKENS, table.shape[1] * page_tokens, device,
            BLOCK_SIZE=page_tokens,
        )  # fmt: skip
        q = batch.q[places.clamp(max=len(batch.q) - 1)].transpose(1, 2)
        k, v = (x.flatten(0, 1).transpose(0, 1)[None] for x in (batch.k_pages, batch.v_pages))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
            out = flex_attention(
                q, k, v, block_mask=pages.convert_logical_block_mask(mask), enable_gqa=True
            )
        return out.transpose(1, 2)[places < ends]


class Varlen:
    name, dtype, tolerance = "varlen_attn", torch.float16, 1e-2
    page_tokens, n_blocks = 256, 32

    def __call__(self, batch):
        from torch.nn.attention.varlen import varlen_attn

        n = batch.n_entries
        sides = {"full": (-1, 0), "window": (WINDOW_TOKENS - 1, 0), "cross": (-1, -1)}
        return varlen_attn(
            batch.q, batch.k_pages, batch.v_pages,
            batch.query_offsets[: n + 1], batch.key_offsets[: n + 1],
            batch.max_query_tokens, batch.max_key_tokens,
            window_size=sides[batch.kind], enable_gqa=True,
            seqused_k=batch.lengths[:n], block_table=batch.dense[:n],
        )  # fmt: skip


class Layer:
    """One cache group's attention layer. A token's KV depends on its id and its position."""

    def __init__(self, worker, group, kernel, device):
        self.worker, self.group, self.kernel, self.device = worker, group, kernel, device
        self.kind = GROUPS[group].kind
        self.by_id, self.by_position = (
            torch.randn(2, n, KV_HEADS, HEAD_SIZE) * 0.7 for n in (VOCABULARY, ENCODER_TOKENS)
        )
        # Reading a slot that was never written gives a large error.
        shape = (2, kernel.n_blocks, kernel.page_tokens, KV_HEADS, HEAD_SIZE)
        self.pages = torch.full(shape, 30, dtype=kernel.dtype, device=device)
        tables = worker.tables(group)
        self.slots = torch.from_dlpack(worker.view(group).slots)
        self.tables = {
            name: torch.from_dlpack(getattr(tables, name))
            for name in ("dense", "lengths", "query_offsets", "key_offsets")
        }

    def kv_of(self, request):
        tokens = request.encoder if self.kind == "cross" else request.tokens
        return (self.by_id[:, tokens] + self.by_position[:, : len(tokens)]).to(self.kernel.dtype)

    def write(self, step, requests):
        """Store the step's KV. An encoder's has no slots, and goes in through the block table."""
        cache, page_tokens = self.pages.flatten(1, 2), self.kernel.page_tokens
        started, first = {event.row for event in step.started}, 0
        for i, (entry, request) in enumerate(zip(step.entries, requests, strict=True)):
            kv = self.kv_of(request).to(self.device)
            if self.kind != "cross":
                slots = self.slots[first : first + entry.n_tokens]
                cache[:, slots] = kv[:, entry.computed_tokens :][:, : entry.n_tokens]
            elif entry.row in started:
                at = torch.arange(kv.shape[1], device=self.device)
                blocks = self.tables["dense"][i, at // page_tokens]
                cache[:, blocks * page_tokens + at % page_tokens] = kv
            first += entry.n_tokens

    def attend_densely(self, q, entry, request):
        k, v = self.kv_of(request).double().repeat_interleave(HEADS // KV_HEADS, 2)
        scores = torch.einsum("qhd,khd->hqk", q.double(), k) / HEAD_SIZE**0.5
        if self.kind != "cross":
            ages = entry.computed_tokens + torch.arange(len(q))[:, None] - torch.arange(len(k))
            span = WINDOW_TOKENS if self.kind == "window" else MAX_SEQ_TOKENS
            scores.masked_fill_((ages < 0) | (ages >= span), -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    def error(self, step, requests):
        """Run the step, and return the largest difference from dense attention."""
        self.write(step, requests)
        q = (torch.randn(step.n_tokens, HEADS, HEAD_SIZE) * 2).to(self.kernel.dtype)
        batch = Batch(
            self.kind, q.to(self.device), *self.pages, **self.tables,
            n_entries=len(step.entries), max_query_tokens=step.max_query_tokens,
            max_key_tokens=self.worker.host_tables(self.group).max_key_tokens,
        )  # fmt: skip
        parts = q.split([entry.n_tokens for entry in step.entries])
        expected = torch.cat(list(map(self.attend_densely, parts, step.entries, requests)))
        return (self.kernel(batch).cpu() - expected).abs().max().item()


def compare(kernel, device):
    """Serve the requests with that kernel, and return its largest error."""
    torch.manual_seed(0)
    requests, by_row, counts, worst = make_requests(), {}, Counter(), 0
    pool = kvshm.Pool(
        n_blocks=kernel.n_blocks, block_tokens=kernel.page_tokens, groups=GROUPS, max_seqs=MAX_SEQS,
        max_seq_tokens=MAX_SEQ_TOKENS, keep_every_tokens=kvshm.KEEP_ALL,
    )  # fmt: skip
    stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else 0
    with (
        kvshm.Leader(pool, n_ranks=1) as leader,
        kvshm.Worker(
            leader.name, 0, timeout=TIMEOUT, device="cuda" if device == "cuda" else "host",
            tables=kvshm.TablesOptions(dense=True),
        ) as worker,
    ):  # fmt: skip
        worker.wait_pool(TIMEOUT)
        layers = [Layer(worker, group, kernel, device) for group in range(len(GROUPS))]
        scheduler = kvshm.Scheduler(leader, chunk_tokens=CHUNK_TOKENS)
        while counts["outputs"] < len(requests) * OUTPUT_TOKENS:
            for i, request in enumerate(requests):
                if request.first_step == leader.stats().published:
                    scheduler.submit(
                        request.tokens, OUTPUT_TOKENS, request_id=i,
                        encoder_tokens=len(request.encoder),
                        keys=kvshm.Keys(encoder_id=f"input {len(request.encoder)}"),
                    )  # fmt: skip
            scheduler.plan()
            leader.publish()
            step = worker.next(TIMEOUT)
            worker.upload(stream)
            by_row.update((event.row, requests[event.request_id]) for event in step.started)
            for layer in layers:
                error = layer.error(step, [by_row[entry.row] for entry in step.entries])
                if not error <= kernel.tolerance:
                    raise stage.Failure(
                        f"{kernel.name} differs from dense attention by {error:.1e} "
                        f"in step {step.number}, in the {layer.kind} group"
                    )
                worst = max(worst, error)
            worker.done(timeout=TIMEOUT)
            leader.wait(TIMEOUT)
            for output in scheduler.commit(
                torch.randint(VOCABULARY, (len(step.entries),)).tolist()
            ):
                requests[output.request_id].tokens.append(output.token)
                counts.update(outputs=1, hit_tokens=output.hit_tokens)
    if not counts["hit_tokens"]:
        raise stage.Failure("no request had a prefix hit")
    return worst


def check(device):
    """Return a line about the result."""
    torch.set_float32_matmul_precision("highest")
    kernels = [Flex()]
    if (
        device == "cuda"
        and torch.__version__ >= "2.14"
        and torch.cuda.get_device_capability()[0] >= 8
    ):
        kernels.append(Varlen())
    results = [f"{kernel.name} within {compare(kernel, device):.0e}" for kernel in kernels]
    return f"{' and '.join(results)} of dense attention"


if __name__ == "__main__":
    stage.main(__doc__, check)
