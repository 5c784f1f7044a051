# SPDX-License-Identifier: Apache-2.0
"""Run `kvshm bench decode` without and with a store in turns, and print a Markdown table.

Each figure is a median over the rounds, and each ratio is taken within a round.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from spread import brief, run

WORKLOADS = ("decode", "decode --pace 5")
FIGURES = {"step_us": "median", "step_mean_us": "mean"}


@contextmanager
def serving(program: str) -> Iterator[str]:
    """Run a store, and give its name once it is ready."""
    name = f"bench-{os.getpid()}"
    command = [program, "store", "serve", name, "--memory", "1G"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        if not server.stdout or not server.stdout.readline():
            sys.exit("the store has not started")
        try:
            yield name
        finally:
            server.terminate()
            server.wait()
            subprocess.run([program, "store", "rm", name], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the kvshm command")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    print("| Workload | Step | Without a store | With one | Ratio (range) |\n" + "| --- " * 5 + "|")
    with serving(args.program) as store:
        for workload in WORKLOADS:
            command = [args.program, "bench", "--json", *workload.split()]
            rounds = [(run(command), run([*command, "--store", store])) for _ in range(args.rounds)]
            for key, title in FIGURES.items():
                times = [brief(median(pair[i][key] for pair in rounds)) for i in range(2)]
                ratios = [stored[key] / alone[key] for alone, stored in rounds]
                ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                print("|", " | ".join([f"`{workload}`", title, *times, ratio]), "|")


if __name__ == "__main__":
    main()
