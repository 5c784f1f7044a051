# SPDX-License-Identifier: Apache-2.0
"""Measure cached tokens and the time to the first token of `vllm serve`, with and without kvshm.

`vllm bench serve` replays the start of Mooncake's conversation trace against each server in turn.
The servers run on CPUs, through the tests' harness, with a model of two layers and random weights.
So the trace is scaled down: each 512 tokens become one block of 32, and each answer one token.
The shares of cached tokens carry over to a real model. The times do not.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from math import ceil
from pathlib import Path

import kvshm

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/serving"))
harness = importlib.import_module("harness")
fork_server = importlib.import_module("fork_server")

TRACE_BLOCK_TOKENS, BLOCK_TOKENS = 512, 32
BLOCK_BYTES = 32 << 10  # of the harness's model
MAX_TOKENS = 8192
ROWS = {
    "stock": "vLLM",
    "plugin": "with the plug-in",
    "offloading": "vLLM with its CPU offloading",
    "store": "with the plug-in and a store",
}
SERVE_STORE = "import sys, kvshm; kvshm.StoreServer(sys.argv[1], int(sys.argv[2])).run()"


@dataclass
class Result:
    prompt_tokens: int
    cached_tokens: int
    ttft_ms: list[float]  # the mean, the median, p90 and p99
    requests_per_s: float


def write_scaled_trace(source: Path, target: Path, n_requests: int) -> None:
    with source.open() as lines, target.open("w") as scaled:
        for request in map(json.loads, islice(lines, n_requests)):
            n_tokens = ceil(request["input_length"] * BLOCK_TOKENS / TRACE_BLOCK_TOKENS)
            print(json.dumps(request | {"input_length": n_tokens, "output_length": 1}), file=scaled)


@contextmanager
def store_flags(store_blocks: int, staging_blocks: int) -> Iterator[list[str]]:
    """Serve a store, and yield the flags of a server that uses it."""
    name = f"bench-{uuid.uuid4().hex[:12]}"
    command = [sys.executable, "-c", SERVE_STORE, name, str(store_blocks * BLOCK_BYTES)]
    with ExitStack() as stack:
        stack.callback(kvshm.remove_store, name)
        stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        kvshm.Store(name, model_id="any", kv_format="any", object_bytes=1, timeout=60).close()
        yield list(harness.with_store(name, staging_blocks * BLOCK_BYTES))


def replay(url: str, trace: Path, options: argparse.Namespace) -> dict[str, float]:
    """Run vLLM's client, and return its report."""
    report, log = trace.with_name("report.json"), trace.with_name("client.log")
    arguments = [
        *("bench", "serve", "--base-url", url, "--model", "model"),
        *("--tokenizer", harness.model("full"), "--temperature", 0),
        *("--dataset-name", "timed_trace", "--dataset-path", trace, "--no-self-timed"),
        *("--timed-trace-chunk-hash-size", BLOCK_TOKENS, "--num-prompts", options.requests),
        *("--max-concurrency", options.concurrency, "--ready-check-timeout-sec", 0),
        *("--percentile-metrics", "ttft", "--metric-percentiles", "90,99", "--disable-tqdm"),
        *("--save-result", "--result-filename", report),
    ]
    client = fork_server.start("vllm.entrypoints.cli.main", arguments, {}, log)
    harness.eventually(lambda: fork_server.poll(client) is not None, "the client", 86400)
    if fork_server.poll(client):
        sys.exit(log.read_text())
    figures: dict[str, float] = json.loads(report.read_text())
    if figures["failed"]:
        sys.exit(f"{figures['failed']} requests have failed:\n{log.read_text()}")
    return figures


def measure(row: str, trace: Path, options: argparse.Namespace) -> Result:
    flags = [
        *("--kv-cache-memory-bytes", options.pool_blocks * BLOCK_BYTES),
        *("--block-size", BLOCK_TOKENS, "--max-model-len", MAX_TOKENS),
        *("--hf-overrides", json.dumps({"max_position_embeddings": MAX_TOKENS})),
    ]
    with ExitStack() as stack:
        if row in ("plugin", "store"):
            flags += harness.PLUGIN
        if row == "offloading":
            flags += harness.offloading(cpu_bytes=options.host_blocks * BLOCK_BYTES)
        if row == "store":
            # The primary tier must hold the prompts in flight, and counts against the same memory.
            staging = options.concurrency * MAX_TOKENS // BLOCK_TOKENS
            flags += stack.enter_context(store_flags(options.host_blocks - staging, staging))
        server = stack.enter_context(harness.Server(harness.model("full"), *flags))
        report = replay(server.url, trace, options)
        return Result(
            int(server.metric("vllm:prompt_tokens_total")),
            int(server.metric("vllm:prompt_tokens_cached_total")),
            [report[f"{figure}_ttft_ms"] for figure in ("mean", "median", "p90", "p99")],
            report["request_throughput"],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation.jsonl")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--pool-blocks", type=int, default=4096)
    parser.add_argument("--host-blocks", type=int, default=16384, help="for offloading or a store")
    options = parser.parse_args()
    os.environ["PYTHONHASHSEED"] = "0"  # The client draws its tokens by hash().

    print("| Server | Cached tokens | TTFT in ms: mean | median | p90 | p99 | Requests a second |")
    print("| --- " * 7 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.jsonl")
        write_scaled_trace(options.trace, trace, options.requests)
        for row in options.rows:
            result = measure(row, trace, options)
            cells = [
                ROWS[row],
                f"{result.cached_tokens:,} ({result.cached_tokens / result.prompt_tokens:.1%})",
                *(f"{ms:.0f}" for ms in result.ttft_ms),
                f"{result.requests_per_s:.1f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
