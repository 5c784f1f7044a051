# SPDX-License-Identifier: Apache-2.0
"""A whole SGLang engine with a small random Llama, on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from harness import Case
from transformers import LlamaConfig, LlamaForCausalLM

ENGINE = Path(__file__).with_name("cpu_engine.py")


class Engine(Case):
    def write_llama(self, seed: int) -> Path:
        torch.manual_seed(seed)
        config = LlamaConfig(
            vocab_size=128, hidden_size=128, intermediate_size=128, num_hidden_layers=2,
            num_attention_heads=2, initializer_range=0.2,
        )  # fmt: skip
        LlamaForCausalLM(config).bfloat16().save_pretrained(folder := self.folder / f"llama-{seed}")
        return folder

    def run_engine(self, model: Path, *steps: object) -> list[Any]:
        """Return each reply's tokens, and where its cached tokens came from."""
        meeting = self.folder / f"meeting-{len(steps)}"
        variables = {
            "HF_HUB_OFFLINE": "1",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": meeting.as_uri(),
            "TORCHDYNAMO_DISABLE": "1",
        }
        command = [sys.executable, ENGINE, model, self.store, *steps]
        output = subprocess.check_output(command, env=os.environ | variables, text=True)
        replies = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        return [
            (each["output_ids"], each["meta_info"]["cached_tokens_details"]) for each in replies
        ]

    def test_a_second_engine_hits_the_first_ones_kv_until_its_weights_are_updated(self) -> None:
        model, other = self.write_llama(1), self.write_llama(2)
        ((expected, cached),) = self.run_engine(model, "generate", "flush")
        self.assertIsNone(cached)

        before, after = self.run_engine(model, "generate", "flush", other, "generate")
        self.assertEqual((before[0], before[1]["storage"]), (expected, 96))
        self.assertNotEqual(after[0], expected)
        self.assertIsNone(after[1])
