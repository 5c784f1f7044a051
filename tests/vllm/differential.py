# SPDX-License-Identifier: Apache-2.0
"""Compare kvshm with vLLM's KV-cache manager, in lockstep. scripts/check-engines runs this."""

import argparse
import sys
from collections import Counter
from itertools import count
from multiprocessing import get_context
from random import Random

from faults import run_fault
from lockstep import Lockstep, Mismatch
from real_pools import MODELS, draw_real_pool
from reference import DIFFERENCES, VERSION
from workload import COMBINATIONS, Workload, draw_pool

OPERATIONS = ("create", "lookup", "admit", "extend", "step", "preempt", "free", "reset")
SHOWN = ("hits", "refusals", "preempt", "evictions", "copies", "checkpoints", "rejected drafts")
DRAWN = [(name, drafts) for name in COMBINATIONS for drafts in (False, True)]
# A model that was recorded with its own drafter runs with that. The others get a drawn one.
CASES = DRAWN + [
    (name + "+drafts" if drafts and name + "+drafts" in MODELS else name, drafts)
    for name in MODELS
    if not MODELS[name]["drafts"]
    for drafts in (False, True)
]
OPERATIONS_PER_POOL = 1500


def count_operations(counts):
    return sum(counts[name] for name in OPERATIONS)


def run_pool(case, seed, n_operations, differences=DIFFERENCES, own_keys=None):
    """Run random operations on one random pool. Raise Mismatch if vLLM and kvshm disagree."""
    random = Random(f"{case} {seed}")
    if case[0] in MODELS:
        pool, specs = draw_real_pool(random, *case)
    else:
        pool, specs = draw_pool(random, COMBINATIONS[case[0]], case[1]), None
    both = Lockstep(pool, seed % 4 == 3 if own_keys is None else own_keys, differences, specs)
    workload = Workload(random, both)
    try:
        while count_operations(both.counts) < n_operations:
            workload.step()
    except Exception as error:
        recent = "\n".join(both.log[-8:])
        raise Mismatch(f"{case}, seed {seed}: {error!r}\n{pool}\nafter:\n{recent}") from error
    finally:
        both.close()
    return both


def run_case(case, n_operations, first_seed):
    """Run pools for one combination of cache groups until `n_operations` are done."""
    counts = Counter()
    for seed in count(first_seed):
        if count_operations(counts) >= n_operations:
            return counts
        counts += run_pool(case, seed, min(n_operations, OPERATIONS_PER_POOL)).counts
        counts["pools"] += 1


def compare(n_operations, first_seed):
    with get_context("fork").Pool() as processes:
        share = n_operations / len(CASES)
        results = processes.starmap(run_case, [(case, share, first_seed) for case in CASES], 1)

    total = sum(results, Counter())
    print(f"{'':30}{'operations':>11}" + "".join(f"{name[:9]:>10}" for name in SHOWN))
    for (name, drafts), counts in (*zip(CASES, results, strict=True), (("total", False), total)):
        label = name.removesuffix("+drafts") + ", drafts" * drafts
        figures = "".join(f"{counts[key]:10}" for key in SHOWN)
        print(f"{label:30}{count_operations(counts):11}{figures}")
    print(f"kvshm agrees with vLLM {VERSION} on {total['pools']} pools. The differences applied:")
    print(", ".join(f"{name} {total[name]} times" for name in DIFFERENCES))
    if not all(total[name] for name in SHOWN):
        sys.exit("the workload is too small to show anything")


def show_needed(name):
    """Check that vLLM still has the named fault, so that no needless patch stays in the list."""
    run_fault(name)
    try:
        run_fault(name, set(DIFFERENCES) - {name})
    except (Mismatch, ValueError, IndexError) as error:
        return print(f"without {name}: {error!r}")
    raise Mismatch(f"vLLM does not differ in {name}")


def record(path):
    """Write the runs that recorded_test.c replays: for each case, the most varied of 24."""

    def variety(both):
        return sum(min(both.counts[name], 3) for name in SHOWN + DIFFERENCES), both.counts["hits"]

    with open(path, "w") as file:
        print(f"# Calls and vLLM {VERSION}'s answers, by: differential.py --record FILE", file=file)
        for name in DIFFERENCES:
            print(f"# {name}", *run_fault(name).log, sep="\n", file=file)
        for case in DRAWN:
            runs = [run_pool(case, seed, 250, own_keys=False) for seed in range(24)]
            for both in sorted(runs, key=variety)[
                -2 if case[0] in ("mamba", "full+mamba") else -1 :
            ]:
                print(f"# {case[0]}{', with drafts' * case[1]}", *both.log, sep="\n", file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0, help="of each case's first pool")
    parser.add_argument("--record", metavar="FILE", help="write runs for recorded_test.c instead")
    args = parser.parse_args()
    try:
        if args.record:
            return record(args.record)
        for name in DIFFERENCES:
            show_needed(name)
        compare(args.operations, args.seed)
    except Mismatch as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
