# SPDX-License-Identifier: Apache-2.0
"""The PyTorch stages of scripts/check-gpu, on CPU tensors."""

import contextlib
import dataclasses
import io
import sys
import unittest
from pathlib import Path
from unittest import mock

import numpy
import torch
from torch.nn.functional import scaled_dot_product_attention

import kvshm

sys.path.insert(0, str(Path(__file__).parents[1] / "gpu"))
import attention
import engine
import replayed
import stage
from engine import llama


def naming_its_device(kind, method):
    """Patch a method so that a tensor made without a device is on the wrong one, as on a GPU."""
    real = getattr(kind, method)

    def call(*arguments):
        with torch.device("meta"):
            return real(*arguments)

    return mock.patch.object(kind, method, call)


def flash_attention_2(
    q, k_pages, v_pages, cu_seq_q, cu_seq_k, max_q, max_k, dropout, is_causal, return_debug_mask, *,
    seqused_k, block_table, window_size_left, window_size_right, **_,
):  # fmt: skip
    """What PyTorch's CUDA operator demands of a paged call, and what it computes."""
    n = len(cu_seq_q) - 1
    assert {t.dtype for t in (cu_seq_q, cu_seq_k, seqused_k, block_table)} == {torch.int32}
    assert (len(cu_seq_k) - 1, len(seqused_k), len(block_table)) == (n, n, n)
    assert q.dtype == k_pages.dtype == v_pages.dtype == torch.float16
    assert k_pages.shape[1] % 256 == 0 and cu_seq_q.diff().max() <= max_q
    assert max_q > 1 or len(q) == n
    parts = []
    for own, blocks, length in zip(
        q.split(cu_seq_q.diff().tolist()), block_table, seqused_k.tolist(), strict=True
    ):
        k, v = (pages[blocks].flatten(0, 1)[: min(length, max_k)] for pages in (k_pages, v_pages))
        ages = torch.arange(length - len(own), length)[:, None] - torch.arange(len(k))
        mask = (window_size_left < 0) | (ages <= window_size_left)
        mask &= (window_size_right < 0) | (ages >= -window_size_right)
        heads = (x.float().transpose(0, 1) for x in (own, k, v))
        parts.append(scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(0, 1))
    return torch.cat(parts).half(), *(q.new_empty(0) for _ in range(4))


class Engine(unittest.TestCase):
    def test_the_example_gives_the_logits_of_transformers_eagerly_and_from_a_graph(self):
        with naming_its_device(llama.Rank, "run"), naming_its_device(llama.Rank, "capture_decode"):
            self.assertRegex(engine.check("cpu"), r"logits within .* \d+ replays")

    def test_a_value_that_is_frozen_at_the_capture_fails_the_graph_alone(self):
        forward = llama.Shard.forward

        def through_the_host(shard, *arguments):
            positions = torch.from_dlpack(numpy.from_dlpack(shard.positions).copy())
            with mock.patch.object(shard, "positions", positions):
                return forward(shard, *arguments)

        with mock.patch.object(llama.Shard, "forward", through_the_host):
            self.assertRaisesRegex(stage.Failure, "graph: logits differ", engine.check, "cpu")

    def test_a_capture_refuses_what_needs_the_host(self):
        x = torch.arange(4)
        for work in (
            lambda: x[x > 1],
            lambda: x[: int(x.max())],
            lambda: x.nonzero(),
            lambda: x + torch.tensor([1, 2, 3, 4]),
        ):
            for mode in torch.inference_mode, torch.no_grad:
                with mode():
                    self.assertRaisesRegex(RuntimeError, "needs the host", replayed.capture, work)


class Attention(unittest.TestCase):
    def setUp(self):
        operators = torch.library.Library("aten", "IMPL")
        operators.impl("_flash_attention_forward", flash_attention_2, "CPU")
        self.addCleanup(operators._destroy)

    def test_flex_attention_on_the_tables_equals_dense_attention(self):
        with naming_its_device(attention.Flex, "__call__"):
            self.assertRegex(attention.check("cpu"), "flex_attention within")

    def test_varlen_attn_gets_the_arguments_that_its_operator_needs(self):
        with naming_its_device(attention.Layer, "write"):
            attention.compare(attention.Varlen(), "cpu")

    def test_the_decoders_length_as_the_encoders_maximum_fails(self):
        host_tables = kvshm.Worker.host_tables

        def cut_short(worker, group):
            longest = host_tables(worker, 0).max_key_tokens
            return dataclasses.replace(host_tables(worker, group), max_key_tokens=longest)

        with mock.patch.object(kvshm.Worker, "host_tables", cut_short):
            for kernel in attention.Flex(), attention.Varlen():
                with self.assertRaisesRegex(stage.Failure, "step 1, in the cross group"):
                    attention.compare(kernel, "cpu")

    def test_a_window_whose_blocks_are_freed_too_early_ends_the_stage_with_one_line(self):
        full, _, cross = attention.GROUPS
        with (
            mock.patch.object(attention, "GROUPS", (full, kvshm.Group("window", 24), cross)),
            mock.patch.object(sys, "argv", ["attention.py", "--device", "cpu"]),
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.redirect_stderr(io.StringIO()),
            self.assertRaisesRegex(SystemExit, "1"),
        ):
            stage.main("", attention.check)
        self.assertRegex(output.getvalue(), r"\AFailure: flex_attention .* window group\n\Z")
