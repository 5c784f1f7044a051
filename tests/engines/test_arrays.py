# SPDX-License-Identifier: Apache-2.0
"""A rank's arrays in NumPy and PyTorch. scripts/check-engines runs this on the installed wheel."""

import asyncio
import ctypes
import gc
import unittest
from pathlib import Path

import numpy
import torch
import tvm_ffi

import kvshm

# This pool's block table is so large that malloc gives it a mapping of its own. So a test can see
# in /proc/self/maps when the table is freed.
POOL = kvshm.Pool(n_blocks=1 << 18, max_seqs=8, max_seq_tokens=1 << 22)
FAKE_CUDA = Path(__file__).parents[2] / "build/default/tests/workers/fake/libcuda.so.1"
NON_BLOCKING, NOT_READY = 1, 600  # From cuda.h.


def is_mapped(address):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines)
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


class Arrays(unittest.TestCase):
    def test_tensors_follow_each_upload_and_outlive_their_rank(self):
        options = kvshm.TablesOptions(dense=True, compressed=True, id_bytes=8)
        with kvshm.Leader(POOL) as leader:
            worker = kvshm.Worker(leader.name, 0, timeout=0, tables=options)
            worker.wait_pool(0)
            worker.upload_inert(1, 1, 5, timeout=0)
            lengths = numpy.from_dlpack(worker.tables().lengths[:3])
            dense = torch.from_dlpack(worker.tables().dense)
            self.assertEqual((lengths.tolist(), dense.dtype), ([5, 0, 0], torch.int64))

            leader.admit(leader.create(numpy.arange(20)))
            leader.publish(leader.plan_tokens())
            step = worker.next(0)
            worker.upload()
            self.assertEqual(numpy.asarray(step.entries)["n_tokens"].tolist(), [20])
            worker.close()
        del worker
        gc.collect()
        self.assertEqual((lengths.tolist(), dense[0, :3].tolist()), ([20, 0, 0], [1, 2, 0]))

        address = dense.data_ptr()
        del lengths
        self.assertTrue(is_mapped(address))
        del dense
        gc.collect()
        self.assertFalse(is_mapped(address))

    def test_an_array_on_a_gpu_says_so_in_both_forms_of_capsule(self):
        ctypes.CDLL(str(FAKE_CUDA))
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        pointer_of = get(("PyCapsule_GetPointer", ctypes.pythonapi))
        forms = (None, b"dltensor", 0), ((1, 0), b"dltensor_versioned", 32)
        with kvshm.Leader(POOL, n_ranks=2) as leader:
            try:
                worker = kvshm.Worker(leader.name, 1, timeout=0, device="cuda")
            except kvshm.DeviceError as error:
                self.skipTest(str(error))
            worker.wait_pool(0)
            slots = worker.view().slots
            for version, name, offset in forms:
                capsule = slots.__dlpack__(max_version=version)
                tensor = (ctypes.c_uint32 * 4).from_address(pointer_of(capsule, name) + offset)
                self.assertEqual((tensor[0] | tensor[1] << 32, *tensor[2:]), (slots.address, 2, 1))
            self.assertRaises((RuntimeError, BufferError), numpy.from_dlpack, slots)
            worker.close()

    def test_numpy_cannot_write_to_an_array_and_every_importer_shares_its_memory(self):
        with kvshm.Leader(POOL) as leader, kvshm.Worker(leader.name, 0, timeout=0) as worker:
            worker.wait_pool(0)
            slots = worker.view().slots
            self.assertFalse(numpy.from_dlpack(slots).flags.writeable)
            addresses = {
                numpy.from_dlpack(slots).ctypes.data,
                torch.from_dlpack(slots).data_ptr(),
                torch.from_dlpack(slots.__dlpack__()).data_ptr(),  # As older releases ask.
                torch.from_dlpack(slots.__dlpack__(max_version=(0, 8))).data_ptr(),
                torch.from_dlpack(tvm_ffi.from_dlpack(slots)).data_ptr(),
                torch.from_dlpack(
                    tvm_ffi.from_dlpack(slots.__dlpack__(max_version=(1, 0)))
                ).data_ptr(),
            }
            self.assertEqual(addresses, {slots.address})

    def gpu_rank(self):
        """Return the stand-in driver, two of its streams, and a rank that has taken a step."""
        driver, context = ctypes.CDLL(str(FAKE_CUDA)), ctypes.c_void_p()
        leader = self.enterContext(kvshm.Leader(kvshm.Pool(n_blocks=8, max_seq_tokens=64)))
        options = kvshm.TablesOptions(dense=True)
        try:
            worker = kvshm.Worker(leader.name, 0, timeout=0, device="cuda", tables=options)
        except kvshm.DeviceError as error:
            self.skipTest(str(error))
        self.enterContext(worker)
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        driver.cuCtxPushCurrent_v2(context)
        self.addCleanup(driver.cuDevicePrimaryCtxRelease_v2, 0)
        self.addCleanup(driver.cuCtxPopCurrent_v2, ctypes.byref(context))
        streams = ctypes.c_void_p(), ctypes.c_void_p()
        for stream in streams:
            self.assertEqual(driver.cuStreamCreate(ctypes.byref(stream), NON_BLOCKING), 0)
        leader.admit(leader.create([1, 2, 3]))
        leader.publish()
        worker.next(0)
        return driver, streams, worker

    def test_the_importers_stream_waits_for_the_upload_unless_it_declines(self):
        for stream, waits in ("own", True), (None, True), (0, True), (1, True), (-1, False):
            with self.subTest(stream):
                driver, (uploads, own), worker = self.gpu_rank()
                worker.upload(uploads.value)
                worker.tables().lengths.__dlpack__(stream=own.value if stream == "own" else stream)
                # The stand-in runs only what a query depends on, one operation at a time.
                while driver.cuStreamQuery(own if stream == "own" else None) == NOT_READY:
                    pass
                is_stalled = ctypes.c_bool.in_dll(driver, "fake_cuda")
                is_stalled.value = True
                is_uploaded = driver.cuStreamQuery(uploads) == 0
                is_stalled.value = False
                worker.done(timeout=60)
                self.assertEqual(is_uploaded, waits)
            self.doCleanups()

    def test_an_import_leaves_a_capture_intact_and_host_tables_are_on_the_cpu(self):
        driver, (uploads, captures), worker = self.gpu_rank()
        worker.upload(uploads.value)
        self.assertEqual(driver.cuStreamBeginCapture_v2(captures, 0), 0)
        worker.tables().lengths.__dlpack__(stream=captures.value)
        tvm_ffi.from_dlpack(worker.tables().lengths)
        lengths = torch.from_dlpack(worker.host_tables().lengths[:2])
        self.assertEqual(driver.cuStreamEndCapture(captures, ctypes.byref(ctypes.c_void_p())), 0)
        self.assertEqual(lengths.tolist(), [3, 0])
        self.assertRaises(kvshm.Invalid, worker.tables().lengths.__dlpack__, stream=-2)
        worker.done(timeout=60)

    def test_a_task_awaits_a_busy_gpu(self):
        is_stalled = ctypes.c_bool.in_dll(ctypes.CDLL(str(FAKE_CUDA)), "fake_cuda")
        self.addCleanup(setattr, is_stalled, "value", False)
        with kvshm.Leader(POOL) as leader:
            try:
                worker = kvshm.AsyncWorker(leader.name, 0, timeout=0, device="cuda")
            except kvshm.DeviceError as error:
                self.skipTest(str(error))
            leader.admit(leader.create([1, 2]))
            leader.publish()
            worker.next(0)
            worker.upload()
            is_stalled.value = True
            self.assertRaises(kvshm.TimedOut, asyncio.run, worker.done_async(timeout=0.01))
            is_stalled.value = False
            asyncio.run(worker.done_async(b"done", timeout=60))
            self.assertEqual(leader.reply(), b"done")
            worker.close()
