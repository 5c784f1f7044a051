# SPDX-License-Identifier: Apache-2.0
"""Measure the default eviction policy against LRU on every workload, and print Markdown tables.

Each figure is hit tokens over LRU's, with one prompt at a time in blocks of 512. The exit status is
1 if any is below its bound.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import workloads

SIZES = [round(512 * 2 ** (i / 4)) for i in range(25)]  # 512 to 32,768 blocks
SHOWN = [1024, 2048, 4096, 16384]
LEAST_GAIN = 0.98

CHANGE_SIZES = [1024, 4096]
BEFORE_CHANGE, AFTER_CHANGE = 6000, 1000  # requests
LEAST_AFTER_CHANGE = 0.9


def run(kvshm, command, rows, *options):
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as trace:
        trace.writelines(json.dumps(row) + "\n" for row in rows)
        trace.flush()
        arguments = [kvshm, command, trace.name, "--json", "--tokens-per-id", "512", *options]
        return json.loads(subprocess.check_output(arguments))


def gain(hits, lru_hits):
    return (hits + 1) / (lru_hits + 1)


def gains(kvshm, rows, sizes):
    result = run(kvshm, "size", rows, "--blocks", ",".join(map(str, sizes)))
    hits = {size["blocks"]: size["hit_tokens"] for size in result["sizes"]}
    return {n_blocks: gain(of["adaptive"], of["lru"]) for n_blocks, of in hits.items()}


def gain_after_change(kvshm, before, after, n_blocks):
    """A replay's decisions depend only on the past, so this subtracts one that stops early."""
    before = before[:BEFORE_CHANGE]
    after = [{**r, "hash_ids": [i + 2**40 for i in r["hash_ids"]]} for r in after[:AFTER_CHANGE]]
    options = f"--device host --prompts-only --max-seqs 1 --block-size 512 --blocks {n_blocks}"
    options += " --batch-tokens 256k --max-len 256k --eviction"

    def hits(rows, policy):
        return run(kvshm, "replay", rows, *options.split(), policy)["hit_tokens"]

    return gain(*(hits(before + after, p) - hits(before, p) for p in ("adaptive", "lru")))


def show(figure):
    return f"{figure:.2f}" if figure < 10 else "over 10"


def report_sizes(kvshm, traces, sizes):
    print(f"| Workload | {' | '.join(f'{n:,}' for n in SHOWN)} | Least of any size |")
    print("| --- " * (len(SHOWN) + 2) + "|")
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda rows: gains(kvshm, rows, sizes), traces.values()))
    for name, by_size in zip(traces, results, strict=True):
        figures = " | ".join(show(by_size[n]) for n in SHOWN)
        print(f"| {name} | {figures} | {min(by_size.values()):.3f} |")
    print()
    return all(min(by_size.values()) >= LEAST_GAIN for by_size in results)


def report_changes(kvshm, traces):
    """From each workload to the next, and back."""
    pairs = list(itertools.pairwise(traces))
    cases = [(a, b, n) for a, b in pairs + [p[::-1] for p in pairs] for n in CHANGE_SIZES]
    figures = [gain_after_change(kvshm, traces[a], traces[b], n) for a, b, n in cases]
    print("| Change | Blocks | The next 1,000 requests |\n| --- | --- | --- |")
    for figure, (a, b, n) in sorted(zip(figures, cases, strict=True)):
        print(f"| {a} to {b} | {n:,} | {show(figure)} |")
    return min(figures) >= LEAST_AFTER_CHANGE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kvshm", help="the command")
    parser.add_argument("--traces", type=Path, help="a folder with Mooncake's traces")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD", help="and at few sizes")
    args = parser.parse_args()

    traces = {}
    for name in ["conversation", "synthetic"] if args.traces else []:
        lines = (args.traces / f"{name}.jsonl").read_text().splitlines()
        traces[name] = [json.loads(line) for line in lines]
    for name in args.only or workloads.TUNING | workloads.HELD_OUT:
        label = f"{name} (held out)" if name in workloads.HELD_OUT else name
        traces[label] = workloads.generate(name, args.seed)
    is_good = report_sizes(args.kvshm, traces, SHOWN if args.only else SIZES)
    sys.exit(0 if report_changes(args.kvshm, traces) and is_good else 1)


if __name__ == "__main__":
    main()
