# SPDX-License-Identifier: Apache-2.0
"""Run `kvshm bench` and the installed vLLM in interleaved rounds, and print Markdown tables.

Each figure is a median over the rounds, and each ratio is taken within a round.
"""

import argparse
import shlex
import sys
from collections.abc import Callable
from functools import partial
from statistics import median

import python_step
import vllm_peer
from spread import Figures, brief, run

Round = dict[str, Figures]

VLLM: dict[str, Callable[[], Figures]] = {
    "decode": vllm_peer.decode,
    "admit": vllm_peer.admit,
    "decode --aged": partial(vllm_peer.decode, aged=True),
    "admit --aged": partial(vllm_peer.admit, aged=True),
    "decode --pace 5": partial(vllm_peer.decode, pace_s=0.005),
}

# Each row names a workload and a figure, and then the workload and figure of its floor, which is
# the time of the hashing or the communication that no implementation can avoid.
ROWS = (
    ("decode", "manager", "decode", "hash_only"),
    ("decode", "step", "handoff", "floor"),
    ("decode", "scheduled", "handoff", "floor"),
    ("decode", "loop", "handoff", "floor"),
    ("admit", "cold", "admit", "hash_only"),
    ("admit", "warm", "admit", "hash_only"),
    ("handoff", "round_trip", "handoff", "floor"),
    ("decode --poll", "step", "handoff", "floor"),
    ("decode --aged", "manager", "decode --aged", "hash_only"),
    ("decode --aged", "step", "handoff", "floor"),
    ("admit --aged", "cold", "admit --aged", "hash_only"),
    ("admit --aged", "warm", "admit --aged", "hash_only"),
    ("decode --pace 5", "step", "handoff --pace 5", "floor"),
    ("decode --pace 5 -n 4", "step", "handoff --pace 5 -n 4", "floor"),
)
# Pairs of workloads that differ in one thing, to show how the step time grows with it.
GROWTH = (
    ("decode --max-len 4k", "decode --max-len 1M"),
    ("decode", "decode --blocks 2560k"),
    ("decode", "decode --seqs 2560"),
    ("decode", "decode --window 1024"),
    ("decode", "decode --drafts 3"),
    ("decode", "decode --connector"),
)


def measure(program: str, peer: str | None) -> Round:
    """Run one round of every workload, on kvshm and on the programs that it is compared with."""
    runs = [name for row in ROWS for name in row[::2]] + [name for pair in GROWTH for name in pair]
    measured = {"python": python_step.time_leader()}
    for name in dict.fromkeys(runs):
        if name in VLLM:
            measured[f"vllm {name}"] = VLLM[name]()
        if peer and name in ("decode", "admit"):
            measured[f"peer {name}"] = run([*shlex.split(peer), name])
        measured[name] = run([program, "bench", "--json", *name.split()])
    return measured


def with_p99(rounds: list[Round], name: str, figure: str) -> str:
    """Format a figure's median, with its 99th percentile in parentheses."""
    middle, p99 = (median(r[name][figure + end] for r in rounds) for end in ("_us", "_p99_us"))
    return f"{brief(middle)} ({brief(p99)})"


def beside(ours: list[float], theirs: list[float]) -> str:
    """Format the median of `theirs`, with its ratio to `ours` in parentheses."""
    ratio = median(b / a for a, b in zip(ours, theirs, strict=True))
    factor = f"x {brief(ratio)}" if ratio >= 1 else f"1/{brief(1 / ratio)}"
    return f"{brief(median(theirs))} ({factor})"


def report(rounds: list[Round]) -> None:
    def column(name: str, figure: str) -> list[float]:
        return [r[name][f"{figure}_us"] for r in rounds]

    print(f"| Workload | Figure | kvshm (p99) | Floor | vLLM {vllm_peer.VERSION} | Peer |")
    print("| --- " * 6 + "|")
    for name, figure, *floor in ROWS:
        ours = column(name, figure)
        cells = [f"`{name}`", figure, with_p99(rounds, name, figure), beside(ours, column(*floor))]
        for other in f"vllm {name.removesuffix(' -n 4')}", f"peer {name}":
            is_measured = f"{figure}_us" in rounds[0].get(other, ())
            cells.append(beside(ours, column(other, figure)) if is_measured else "")
        print("|", " | ".join(cells), "|")

    print("\n| From | Step | To | Step |\n" + "| --- " * 4 + "|")
    for small, large in GROWTH:
        before, after = column(small, "step"), column(large, "step")
        print(f"| `{small}` | {brief(median(before))} | `{large}` | {beside(before, after)} |")
    for figure in "step", "scheduled", "loop":
        print(f"\nThe mean of {figure}:", brief(median(column("decode", f"{figure}_mean"))))
    print("\nA step through the Python package:", with_p99(rounds, "python", "step"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the kvshm command")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--peer", help="a program to compare with; given decode or admit, it prints the same JSON"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    rounds = []
    for i in range(args.rounds):
        print(f"Round {i + 1} of {args.rounds}", file=sys.stderr)
        rounds.append(measure(args.program, args.peer))
    report(rounds)


if __name__ == "__main__":
    main()
