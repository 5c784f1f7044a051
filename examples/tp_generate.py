#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""A small tensor-parallel engine on kvshm: greedy decoding of 32 prompts with a real model.

The script launches copies of itself as the leader and as each rank. Generated tokens go to a
journal file, which plays the part of the clients: if the leader dies or hands the worker group
over, the new leader reads the journal and resumes the unfinished requests.
"""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import kvshm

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


def run_rank(args: argparse.Namespace) -> None:
    import llama

    def count_load() -> None:
        write_journal(args.folder, [], Counter(shards_loaded=1))

    llama.run_rank(args.model, args.kv_mib, POOL, count_load)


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


def count_events(batch: kvshm.Batch) -> Counter[str]:
    """Count the step's forks, tokens and partial prefill chunks, for the final summary."""
    counts = Counter(forks=len(batch.copies), computed_tokens=batch.n_tokens)
    counts["prompt_chunks"] = sum(
        e.n_tokens > 0 and not e.flags & kvshm.EntryFlag.SAMPLES for e in batch.entries
    )
    return counts


def run_leader(args: argparse.Namespace) -> None:
    """Schedule the unfinished requests until every output is complete."""
    prompts = json.loads((args.folder / "prompts").read_text())
    outputs, _ = read_journal(args.folder)
    with kvshm.Leader(model_id=args.model) as leader:
        leader.wait_ranks(TIMEOUT)
        leader.reserve(POOL)  # The pool gets as many blocks as fit on every rank.
        leader.send(f"{args.folder}/ranks-{os.getpid()}".encode(), TIMEOUT)
        scheduler, seqs = kvshm.Scheduler(leader), {}

        def submit(request: int, tokens: list[int], **options: Any) -> None:
            n_left = args.tokens - len(outputs[request])
            seqs[request] = scheduler.submit(tokens, n_left, request_id=request, **options)

        # Resumed requests run first, so that new ones cannot evict their cached blocks.
        resumed = {i for i, output in enumerate(outputs) if 0 < len(output) < args.tokens}
        for i, output in enumerate(outputs):
            if len(output) < args.tokens and (i % 2 == 0 or outputs[i - 1]):
                submit(i, prompts[i] + output, priority=-2 * (i in resumed))

        while any(len(output) < args.tokens for output in outputs):
            before = leader.stats()
            preemptions = scheduler.stats().preemptions
            with suppress(kvshm.Wait):
                while True:  # Wait is raised once two steps are in flight, at the latest.
                    scheduler.plan()
                    leader.publish(leader.plan_tokens())
            if leader.stats().published == before.committed:
                leader.wait_transfer(TIMEOUT)
                continue
            counts = count_events(leader.wait(TIMEOUT))
            new = scheduler.commit(json.loads(leader.reply())["tokens"])
            for out in new:
                i = out.request_id
                if not outputs[i]:
                    counts["hit_tokens"] += out.hit_tokens
                if i in resumed:
                    resumed.remove(i)
                    counts.update(resumed_tokens=out.prompt_tokens, reused_tokens=out.hit_tokens)
                outputs[i].append(out.token)
                if i % 2 == 0 and i + 1 not in seqs and len(outputs[i]) == 1:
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

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    padded = torch.tensor([[-1] * (max(map(len, prompts)) - len(p)) + p for p in prompts])
    return model.generate(
        padded.clamp(min=0), attention_mask=padded >= 0, max_new_tokens=n_tokens, do_sample=False
    )[:, -n_tokens:].tolist()


def run_group(args: argparse.Namespace, folder: Path) -> int:
    """Launch the worker group, print its outputs, and return the exit status."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = tokenizer(PROMPTS).input_ids
    (folder / "prompts").write_text(json.dumps(prompts))
    (folder / "journal").touch()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, *sys.argv, "--folder", str(folder), "--role"]
    with kvshm.Launch(
        [*command, "rank"], args.ranks, leader_command=[*command, "leader"], grace_s=30,
        restarts=int(args.kill_leader > 0),
    ) as group:  # fmt: skip
        print(f"To watch: kvshm top {group.name}", file=sys.stderr)
        if status := group.wait(math.inf).status:
            return status

    outputs, counts = read_journal(folder)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        print(f"{prompt[prompt.index('Question') :]!r} -> {tokenizer.decode(output)!r}")
    print(json.dumps({**counts, "restarts": len(group.restarted), "hand_overs": group.hand_overs}))
    if not args.check:
        return 0
    expected = generate_with_transformers(args.model, prompts, args.tokens)
    n_equal = sum(ours == theirs for ours, theirs in zip(outputs, expected, strict=True))
    print(f"{n_equal} of {len(prompts)} outputs equal those of transformers")
    return int(n_equal != len(prompts))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--ranks", type=int, default=1)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16, choices=range(1, 129), metavar="1..128")
    parser.add_argument(
        "--kv-mib", type=int, default=9, help="KV memory of all ranks; small, to force preemptions"
    )
    parser.add_argument("--kill-leader", type=int, default=0, metavar="STEP")
    parser.add_argument("--hand-over", type=int, default=0, metavar="STEP")
    parser.add_argument("--check", action="store_true", help="compare with transformers")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if args.role:
        (run_leader if args.role == "leader" else run_rank)(args)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        return run_group(args, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
