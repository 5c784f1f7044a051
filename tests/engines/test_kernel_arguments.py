# SPDX-License-Identifier: Apache-2.0
"""The arguments in docs/gpu.md, through the Python of vLLM's FlashAttention and of FlashInfer.

Only the compiled operators are replaced. PyTorch's meta device plays the GPU: its tensors have no
contents, so any copy from it to the host raises.
"""

import importlib.util
import itertools
import runpy
import unittest
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import flashinfer
import torch
from torch.overrides import TorchFunctionMode

import kvshm

MAX_SEQS, PAGE_TOKENS = 4, 16
POOL = kvshm.Pool(n_blocks=16, block_tokens=PAGE_TOKENS, max_seqs=MAX_SEQS, max_seq_tokens=64)
LENGTHS = [37, 16]
SHAPE = 4, 2, 64, PAGE_TOKENS  # Query heads, KV heads, head size and page size.


def tensors(record, device="cpu"):
    """Return the record's arrays as tensors. On the CPU they share its memory."""
    arrays = {name: getattr(record, name) for name in record.__match_args__}
    return SimpleNamespace(**{
        name: torch.from_dlpack(array).to(device)
        for name, array in arrays.items()
        if isinstance(array, kvshm.DeviceArray)
    })  # fmt: skip


class Unpinned(TorchFunctionMode):
    """FlashInfer pins a buffer of its own, which needs a driver."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        return function(
            *arguments, **{k: v for k, v in (options or {}).items() if k != "pin_memory"}
        )


class WithRank(unittest.TestCase):
    def upload(self, pad_length=0):
        """Return a rank that has uploaded the prompts of LENGTHS, and their step."""
        options = kvshm.TablesOptions(dense=True, compressed=True, pad_length=pad_length)
        leader = self.enterContext(kvshm.Leader(POOL))
        worker = self.enterContext(kvshm.Worker(leader.name, 0, timeout=0, tables=options))
        for length in LENGTHS:
            leader.admit(leader.create([length] * length))
        leader.publish()
        step = worker.next(0)
        worker.upload()
        return worker, step


class FlashAttention(WithRank):
    def setUp(self):
        # The package refuses to load without a driver, but this file does not.
        vllm = Path(importlib.util.find_spec("vllm").origin).parent
        names = runpy.run_path(vllm / "vllm_flash_attn/flash_attn_interface.py")
        self.attend = names["flash_attn_varlen_func"]
        self.operators = {2: mock.Mock(return_value=[0] * 2), 3: mock.Mock(return_value=[0] * 4)}
        for library, name, version in ("_vllm_fa2_C", "varlen_fwd", 2), ("_vllm_fa3_C", "fwd", 3):
            library = getattr(torch.ops, library)
            self.enterContext(
                mock.patch.object(library, name, self.operators[version], create=True)
            )

        worker, step = self.upload()
        self.tables, n = tensors(worker.tables()), len(step.entries)
        pages = torch.empty(POOL.n_blocks, PAGE_TOKENS, 2, 64)
        self.arguments = {
            "q": torch.empty(step.n_tokens, 4, 64), "k": pages, "v": pages,
            "cu_seqlens_q": self.tables.query_offsets[: n + 1],
            "seqused_k": self.tables.lengths[:n],
            "block_table": self.tables.dense[:n],
            "max_seqlen_q": step.max_query_tokens,
            "max_seqlen_k": worker.host_tables().max_key_tokens,
        }  # fmt: skip

    def test_the_tables_reach_both_operators_in_place_as_contiguous_int32(self):
        for version, operator in self.operators.items():
            self.attend(**self.arguments, fa_version=version)
            passed = {x.data_ptr(): x for x in operator.call_args.args if torch.is_tensor(x)}
            for name, n_rows in ("query_offsets", 3), ("lengths", 2), ("dense", 2):
                table = passed[getattr(self.tables, name).data_ptr()]
                self.assertEqual(
                    (table.dtype, len(table), table.is_contiguous()), (torch.int32, n_rows, True)
                )

    def test_key_offsets_are_refused_with_a_block_table(self):
        offsets = {"cu_seqlens_k": self.tables.key_offsets[:3]}
        for version, more in itertools.product(self.operators, ({}, {"seqused_k": None})):
            with self.assertRaisesRegex(AssertionError, "seqused_k"):
                self.attend(**{**self.arguments, **offsets, **more}, fa_version=version)


class FlashInfer(WithRank):
    KINDS = "decode", "tensor cores", "fa2", "fa3"  # The last two are prefill's.

    def setUp(self):
        self.planner = mock.Mock()
        for module, name in (
            (flashinfer.decode, "get_batch_decode_module"),
            (flashinfer.decode, "get_batch_prefill_module"),
            (flashinfer.prefill, "get_batch_prefill_module"),
        ):
            compiled = SimpleNamespace(plan=self.planner)
            self.enterContext(mock.patch.object(module, name, return_value=compiled))
        self.enterContext(Unpinned())

    def plan(self, kind, device, lengths, n, for_graph):
        """Plan n rows, with the offsets and lengths of `lengths` and the indices of `device`."""
        workspace = device.indices.new_empty(256, dtype=torch.uint8)

        def arguments(tables):
            paged = tables.indptr[: n + 1], device.indices, tables.last_lengths[:n]
            return (tables.query_offsets[: n + 1], *paged) if kind.startswith("fa") else paged

        buffers = arguments(device) if for_graph else ()
        if kind.startswith("fa"):
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                workspace, "NHD", for_graph, *buffers, backend=kind
            )
        else:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                workspace, "NHD", for_graph, kind == "tensor cores", *buffers, backend="fa2"
            )
        wrapper.plan(*arguments(lengths), *SHAPE)

    def test_a_plan_from_the_host_tables_reads_nothing_back_from_the_device(self):
        for pad_length in 0, 1:
            worker, _ = self.upload(pad_length)
            device, host = tensors(worker.tables(), "meta"), tensors(worker.host_tables())
            for kind, (n, for_graph) in itertools.product(self.KINDS, ((2, False), (4, True))):
                with self.subTest(kind=kind, pad_length=pad_length, for_graph=for_graph):
                    self.plan(kind, device, host, n, for_graph)
                    passed = [
                        x.tolist()
                        for x in self.planner.call_args.args
                        if torch.is_tensor(x) and x.dtype == torch.int32
                    ]
                    self.assertIn([0, 3, 4, 4 + pad_length, 4 + 2 * pad_length][: n + 1], passed)
                    if kind != "decode":  # FlashInfer derives these from indptr and last_lengths.
                        self.assertIn([*LENGTHS, pad_length, pad_length][:n], passed)

    def test_a_plan_from_the_devices_tables_does(self):
        worker, _ = self.upload()
        device = tensors(worker.tables(), "meta")
        for kind, for_graph in itertools.product(self.KINDS, (False, True)):
            with self.assertRaisesRegex(NotImplementedError, "Cannot copy out of meta"):
                self.plan(kind, device, device, MAX_SEQS, for_graph)

    def test_a_plan_for_a_graph_leaves_the_ranks_arrays_as_they_were(self):
        worker, _ = self.upload(pad_length=1)
        device, host = tensors(worker.tables()), tensors(worker.host_tables())
        before = [table.tolist() for table in vars(device).values()]
        for kind in self.KINDS:
            self.plan(kind, device, host, MAX_SEQS, for_graph=True)
            self.assertEqual([table.tolist() for table in vars(device).values()], before)
