# SPDX-License-Identifier: Apache-2.0
"""NumPy arrays and PyTorch tensors as the keys and objects of a store."""

import numpy
import torch

import kvshm
from test_store import PATIENCE, Stores


class Objects(Stores):
    def setUp(self):
        super().setUp()
        self.store = kvshm.Store(self.serve(), model_id="tiny", kv_format="bf16", object_bytes=128)
        self.addCleanup(self.store.close)
        self.keys = numpy.arange(12, dtype=numpy.uint64).reshape(3, 4)

    def test_what_a_tensor_puts_comes_back_into_arrays_and_tensors(self):
        kv = torch.randn(3, 8, 8, dtype=torch.bfloat16)
        self.assertEqual(self.store.put(self.keys, kv, PATIENCE), b"\1\1\1")

        array, pool = numpy.zeros((3, 8, 8), numpy.int16), torch.zeros(2, 3, 8, 8, dtype=kv.dtype)
        self.store.get(list(self.keys), array, PATIENCE)
        self.store.get(self.keys[::-1], list(pool[0]), PATIENCE)
        self.store.get_at(self.keys, pool[1].data_ptr() + 128 * numpy.arange(3), PATIENCE)
        self.assertTrue(torch.from_numpy(array).view(kv.dtype).equal(kv))
        self.assertTrue(pool.equal(torch.stack([kv.flip(0), kv])))

    def test_memory_that_cannot_take_the_bytes_is_refused(self):
        frozen = numpy.zeros(384, numpy.uint8)
        frozen.flags.writeable = False
        for objects, pattern in (
            (frozen, "is read-only"),
            (numpy.zeros((3, 128), numpy.uint8, order="F"), "is not contiguous"),
            (numpy.zeros(48, object), "holds Python objects"),
            (torch.zeros(32, 3).T, "is not contiguous"),
            (torch.zeros(3, 33), "has 396 bytes, but must have 384"),
            (torch.zeros(3, 32, device="meta"), "is on meta, but must be on the CPU"),
        ):
            with self.subTest(pattern), self.assertRaisesRegex(kvshm.Invalid, pattern):
                self.store.get(self.keys, objects, 0)
