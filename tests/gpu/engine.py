#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""Compare the example engine's logits with those of transformers, on a model of random weights.

The leader of examples/tp_generate.py runs in a thread, beside one rank of examples/llama.py. They
serve the example's prompts twice: eagerly, and with decode steps from a graph that was captured
before the first step. The reference runs on the CPU, without a cache.
"""

import argparse
import json
import os
import secrets
import sys
import tempfile
import threading
import zlib
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

import replayed
import stage

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
import llama
import tp_generate

VOCABULARY = 512
OUTPUT_TOKENS = 12
KV_MIB = 0.16  # This little forces preemptions and loads from the host tier.
TOLERANCE = 1e-3  # Rounding moves a logit by about 1e-5.
EVENTS = "hit_tokens", "prompt_chunks", "mixed_steps", "forks", "preemptions", "loaded_tokens"
PROMPTS = [
    [zlib.crc32(word.encode()) % VOCABULARY for word in prompt.split()]
    for prompt in tp_generate.PROMPTS
]


def make_model(folder):
    """Save and return a Llama whose weights are large enough for attention to matter."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, head_dim=32, initializer_range=0.1,
    )  # fmt: skip
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model


def generate(model_folder, folder, on_gpu, capture):
    """Return the outputs, the logits by request and position, and how often each event occurred."""
    logits, counts = [], Counter()
    choose, run = llama.Sampling.choose, llama.Rank.run

    def keep_logits(sampling, row, position):
        logits.append((sampling.request_id, position, row.to("cpu", copy=True)))
        return choose(sampling, row, position)

    def count_step(rank, step):
        has_decode = any(entry.n_tokens == 1 for entry in step.entries)
        counts["mixed_steps"] += has_decode and step.max_query_tokens > 1
        return run(rank, step)

    def count_replays(work):
        replay = capture(work)

        def counted():
            counts["replays"] += 1
            return replay()

        return counted

    folder.mkdir()
    (folder / "prompts").write_text(json.dumps(PROMPTS))
    (folder / "journal").touch()
    args = argparse.Namespace(
        folder=folder, tokens=OUTPUT_TOKENS, stages=1, store=None, prefill_store=None,
        kill_leader=0, hand_over=0,
    )  # fmt: skip
    variables = {
        "KVSHM_NAME": f"check-engine-{secrets.token_hex(6)}",
        "KVSHM_RANK": "0",
        "KVSHM_RANKS": "1",
        "LOCAL_RANK": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "XDG_CACHE_HOME": str(folder),  # For the digest of the weights.
    }
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(llama.Sampling, "choose", keep_logits),
        mock.patch.object(llama.Rank, "run", count_step),
    ):
        leader = threading.Thread(target=tp_generate.run_leader, args=[args], daemon=True)
        leader.start()
        llama.run_rank(
            str(model_folder), KV_MIB, tp_generate.POOL, on_gpu=on_gpu,
            capture=capture and count_replays,
        )  # fmt: skip
        leader.join()
    outputs, events = tp_generate.read_journal(folder)
    return outputs, logits, counts + events


def largest_error(model, outputs, logits):
    """Return by how much any logit differs from that of transformers for the same tokens."""
    wanted = {(i, len(p) + n) for i, p in enumerate(PROMPTS) for n in range(OUTPUT_TOKENS)}
    if missing := wanted - {(i, position) for i, position, _ in logits}:
        raise stage.Failure(f"{len(missing)} of {len(wanted)} tokens were not sampled")
    with torch.inference_mode():
        expected = [
            model(torch.tensor([prompt + output]), use_cache=False).logits[0]
            for prompt, output in zip(PROMPTS, outputs, strict=True)
        ]
        errors = [row - expected[i][position - 1] for i, position, row in logits]
        return torch.stack(errors).abs().max().item()


def check(device):
    """Return a line about the result."""
    on_gpu, worst = device == "cuda", 0
    modes = {"eager": None, "graph": llama.cuda_graph if on_gpu else replayed.capture}
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(model_folder := Path(folder, "model"))
        for mode, capture in modes.items():
            outputs, logits, counts = generate(model_folder, Path(folder, mode), on_gpu, capture)
            if not (error := largest_error(model, outputs, logits)) <= TOLERANCE:
                raise stage.Failure(f"{mode}: logits differ from transformers' by {error:.1e}")
            for event in EVENTS + ("replays",) * bool(capture):
                if not counts[event]:
                    raise stage.Failure(f"{mode}: the run had no {event}")
            worst = max(worst, error)
    return f"logits within {worst:.0e} of transformers, eagerly and in {counts['replays']} replays"


if __name__ == "__main__":
    stage.main(__doc__, check)
