#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""A small tensor- and pipeline-parallel engine: greedy decoding of 32 prompts with a real model.

The script launches copies of itself as the leader and as each rank. Generated tokens go to a
journal file, which plays the part of the clients: if the leader dies or hands the worker group
over, the new leader reads the journal and resumes the unfinished requests.

With --prefill-store it launches a second worker group, which computes the prompts: see prefill.py.
The first group gets each request once its KV is in the store, and only decodes.
"""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import kvshm
from kv_format import KV_FORMAT
from prefill import prefill

TIMEOUT = 600
POOL = kvshm.Pool(
    block_tokens=8, max_seqs=8, max_seq_tokens=256, max_step_tokens=48, host_blocks=256,
    overcommit=True,
)  # fmt: skip
NOTES = [
    "The ferry to Skarv leaves at seven and takes two hours. It carries forty cars, and in winter "
    "it often waits for the fog to lift. Its captain, Ingrid, has sailed the route for ten years.",
    "To make flatbread, mix flour, water and salt, and let the dough rest for an hour. Roll it "
    "thin, and bake it in a dry pan until it blisters. It keeps for two days in a cloth.",
    "The observatory stands on a dry mountain, far from any town. Its mirror is four metres wide "
    "and is washed each spring. Most nights it measures the light of stars that have planets.",
    "A beehive has one queen and many thousand workers. In summer a worker lives for six weeks. "
    "She first feeds the young, then guards the door, and only at the end flies out for nectar.",
]
QUESTIONS = ["What is this about?", "Which numbers appear?", "What is a good title?", "Why?"]
# Each note is used again after the pool has evicted it, so it is loaded from the host tier. Each
# odd prompt extends the even prompt before it, and is submitted as a fork of that request.
PROMPTS = [
    f"{note}\nQuestion: {question}\nAnswer:{start}"
    for questions in (QUESTIONS[:2], QUESTIONS[2:])
    for note in NOTES
    for question in questions
    for start in ("", " Well,")
]


def pool_of(args: argparse.Namespace) -> kvshm.Pool:
    if not args.store:
        return POOL
    return replace(POOL, host_blocks=0, store=args.store, kv_format=KV_FORMAT)


def run_rank(args: argparse.Namespace) -> None:
    import llama

    def count_load() -> None:
        write_journal(args.folder, [], Counter(shards_loaded=1))

    llama.run_rank(args.model, args.kv_mib, pool_of(args), count_load)


def write_journal(folder: Path, outputs: list[kvshm.Output], counts: Counter[str]) -> None:
    """Append a step's tokens and counters to the journal."""
    with (folder / "journal").open("a") as journal:
        print(json.dumps([[(o.request_id, o.token) for o in outputs], counts]), file=journal)


def read_journal(folder: Path) -> tuple[list[list[int]], Counter[str]]:
    """Return each request's output so far, and the sum of all counters."""
    outputs: list[list[int]] = [[] for _ in PROMPTS]
    counts: Counter[str] = Counter()
    for line in (folder / "journal").read_text().splitlines():
        tokens, more = json.loads(line)
        counts.update(more)
        for request, token in tokens:
            outputs[request].append(token)
    return outputs, counts


def count_events(batch: kvshm.Batch, requests: list[int], prompts: list[list[int]]) -> Counter[str]:
    """Count the step's forks, tokens and partial prefill chunks, for the final summary."""
    counts = Counter(forks=len(batch.copies), computed_tokens=batch.n_tokens)
    counts["prompt_chunks"] = sum(
        e.n_tokens > 0 and not e.flags & kvshm.EntryFlag.SAMPLES for e in batch.entries
    )
    for i, entry in zip(requests, batch.entries, strict=True):
        if (n_left := len(prompts[i]) - entry.computed_tokens) > 0:
            counts[f"prefilled {i}"] = min(entry.n_tokens, n_left)
    return counts


@contextmanager
def lead(args: argparse.Namespace) -> Iterator[kvshm.Leader]:
    """Lead the launched ranks, once they have a pool and have been told where to meet."""
    with kvshm.Leader(n_stages=args.stages) as leader:
        leader.wait_ranks(TIMEOUT)
        leader.reserve(pool_of(args))  # The pool gets as many blocks as fit on every rank.
        leader.send(f"{args.folder}/ranks-{os.getpid()}".encode(), TIMEOUT)
        yield leader


def run_prefill_leader(args: argparse.Namespace) -> None:
    """Compute the prompts, and hand each over to the decode group by creating a file."""
    prompts = json.loads((args.folder / "prompts").read_text())
    with lead(args) as leader:
        for i, n_stored in enumerate(prefill(leader, prompts, kvshm.Tier[args.tier])):
            write_journal(args.folder, [], Counter(handed_tokens=n_stored))
            (args.folder / f"handed-{i}").touch()


def run_leader(args: argparse.Namespace) -> None:
    """Schedule the unfinished requests until every output is complete."""
    prompts = json.loads((args.folder / "prompts").read_text())
    outputs, _ = read_journal(args.folder)
    with lead(args) as leader:
        scheduler, seqs, requests = kvshm.Scheduler(leader), {}, {}

        def submit(request: int, tokens: list[int], **options: Any) -> None:
            n_left = args.tokens - len(outputs[request])
            seqs[request] = scheduler.submit(tokens, n_left, request_id=request, **options)
            requests[seqs[request]] = request

        def has_arrived(i: int) -> bool:
            if args.prefill_store:
                return bool((args.folder / f"handed-{i}").exists())
            return i % 2 == 0 or bool(outputs[i - 1])

        # Resumed requests run first, so that new ones cannot evict their cached blocks.
        resumed = {i for i, output in enumerate(outputs) if 0 < len(output) < args.tokens}
        while unfinished := [i for i, output in enumerate(outputs) if len(output) < args.tokens]:
            for i in unfinished:
                if i not in seqs and has_arrived(i):
                    submit(i, prompts[i] + outputs[i], priority=-2 * (i in resumed))
            if seqs.keys().isdisjoint(unfinished):
                time.sleep(0.01)  # The prefill group has yet to hand the next request over.
                continue

            before = leader.stats()
            preemptions = scheduler.stats().preemptions
            with suppress(kvshm.Wait):
                while True:  # Wait is raised once the pipeline is full, at the latest.
                    scheduler.plan()
                    leader.publish(leader.plan_tokens())
            if leader.stats().published == before.committed:
                leader.wait_transfer(TIMEOUT)
                continue
            batch = leader.wait(TIMEOUT)
            counts = count_events(batch, [requests[seq] for seq in batch.seqs], prompts)
            new = scheduler.commit(json.loads(leader.reply())["tokens"])
            for out in new:
                i = out.request_id
                if not outputs[i]:
                    counts["hit_tokens"] += out.hit_tokens
                if i in resumed:
                    resumed.remove(i)
                    counts.update(resumed_tokens=out.prompt_tokens, reused_tokens=out.hit_tokens)
                outputs[i].append(out.token)
                if i % 2 == 0 and len(outputs[i]) == 1 and not args.prefill_store:
                    n_shared = len(prompts[i])
                    submit(
                        i + 1,
                        prompts[i + 1][n_shared:],
                        parent=seqs[i],
                        parent_tokens=n_shared,
                        priority=-1,
                    )
            counts["preemptions"] = scheduler.stats().preemptions - preemptions
            counts["loaded_tokens"] = leader.stats().loaded_tokens - before.loaded_tokens
            write_journal(args.folder, new, counts)
            if leader.stats().committed == args.kill_leader:
                os.kill(os.getpid(), signal.SIGKILL)
            if leader.stats().committed == args.hand_over:
                leader.hand_over()  # The launcher starts a new leader when this one exits.
                return


def generate_with_transformers(name: str, prompts: list[list[int]], n_tokens: int) -> Any:
    """Return the reference outputs for --check."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name).float()
    model.generation_config.eos_token_id = None
    padded = torch.tensor([[-1] * (max(map(len, prompts)) - len(p)) + p for p in prompts])
    return model.generate(
        padded.clamp(min=0), attention_mask=padded >= 0, max_new_tokens=n_tokens, do_sample=False
    )[:, -n_tokens:].tolist()


def launch(args: argparse.Namespace, folder: Path, role: str, *options: str) -> kvshm.Launch:
    """Launch a worker group whose leader has that role."""
    command = [sys.executable, *sys.argv, *options, "--folder", str(folder), "--role"]
    return kvshm.Launch(
        [*command, "rank"], args.ranks, leader_command=[*command, role], grace_s=30,
        restarts=int(args.kill_leader > 0),
    )  # fmt: skip


def run_prefill_group(args: argparse.Namespace, folder: Path) -> int:
    """Run the prefill group to its end, and return its exit status."""
    tier = kvshm.Tier.MEMORY if args.prefill_store == args.store else kvshm.Tier.REMOTE
    options = "--store", args.prefill_store, "--tier", tier.name
    with launch(args, folder, "prefill", *options) as group:
        return group.wait(math.inf).status


def run_group(args: argparse.Namespace, folder: Path) -> int:
    """Launch the worker group, print its outputs, and return the exit status."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = tokenizer(PROMPTS).input_ids
    (folder / "prompts").write_text(json.dumps(prompts))
    (folder / "journal").touch()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with launch(args, folder, "leader") as group:
        print(f"To watch: kvshm top {group.name}", file=sys.stderr)
        if args.prefill_store and (status := run_prefill_group(args, folder)):
            return status
        if status := group.wait(math.inf).status:
            return status

    outputs, counts = read_journal(folder)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        print(f"{prompt[prompt.index('Question') :]!r} -> {tokenizer.decode(output)!r}")
    prefilled = [counts.pop(f"prefilled {i}") for i in range(len(prompts))]
    counts.update(restarts=len(group.restarted), hand_overs=group.hand_overs)
    print(json.dumps({**counts, "prefilled_tokens": prefilled}))
    if not args.check:
        return 0
    expected = generate_with_transformers(args.model, prompts, args.tokens)
    n_equal = sum(ours == theirs for ours, theirs in zip(outputs, expected, strict=True))
    print(f"{n_equal} of {len(prompts)} outputs equal those of transformers")
    return int(n_equal != len(prompts))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--ranks", type=int, default=1)
    parser.add_argument("--stages", type=int, default=1, help="divide the ranks into a pipeline")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16, choices=range(1, 129), metavar="1..128")
    parser.add_argument(
        "--kv-mib", type=int, default=9, help="KV memory of all ranks; small, to force preemptions"
    )
    parser.add_argument("--store", metavar="NAME", help="keep KV in `kvshm store serve NAME`")
    parser.add_argument(
        "--prefill-store",
        metavar="NAME",
        help="compute the prompts in a second worker group on this store, which is that of --store "
        "or shares its remote",
    )
    parser.add_argument("--kill-leader", type=int, default=0, metavar="STEP")
    parser.add_argument("--hand-over", type=int, default=0, metavar="STEP")
    parser.add_argument("--check", action="store_true", help="compare with transformers")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--tier", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.prefill_store and not args.store:
        parser.error("--prefill-store needs --store, from which the decode group loads")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if args.role:
        {"leader": run_leader, "prefill": run_prefill_leader, "rank": run_rank}[args.role](args)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        return run_group(args, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
