# SPDX-License-Identifier: Apache-2.0
"""Ranks under the real torchrun --virtual-local-rank, which gives each of them LOCAL_RANK=0."""

import os
import socket
import subprocess
import sys
import unittest

from torch.distributed import TCPStore

# The process with a node's first GPU also leads that node's group.
RANK = """
import os, kvshm

gpu = os.environ["CUDA_VISIBLE_DEVICES"]
is_first = gpu == "0"
if is_first:
    leader = kvshm.Leader()
with kvshm.Worker(timeout=60) as worker:
    os.write(1, f"{gpu}:{worker.rank}/{worker.n_ranks} ".encode())
    worker.report(8)
    if is_first:
        leader.wait_ranks(timeout=60)
        leader.close()
    else:
        try:
            worker.wait_pool(timeout=60)
        except kvshm.Closed:
            pass
"""


class VirtualLocalRank(unittest.TestCase):
    def start_node(self, node, n_nodes, n_ranks, port, *options):
        env = dict(os.environ, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
        env["KVSHM_NAME"] = f"torchrun-{os.getpid()}-{node}"  # these nodes share a host
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        env.pop("CUDA_VISIBLE_DEVICES", None)
        command = [sys.executable, "-m", "torch.distributed.run", "--virtual-local-rank", *options]
        command += [f"--nnodes={n_nodes}", f"--nproc-per-node={n_ranks}", "--local-addr=127.0.0.1"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
        command += ["--rdzv-id=test", "--rdzv-conf=is_host=0"]
        command += ["--no-python", sys.executable, "-c", RANK]
        process = self.enterContext(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
        self.addCleanup(process.terminate)
        return process

    def check_nodes(self, sizes, *options):
        # torchrun's own store would listen on every interface.
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self.store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        nodes = [self.start_node(i, len(sizes), n, port, *options) for i, n in enumerate(sizes)]
        for node, n in zip(nodes, sizes, strict=True):
            places = sorted(node.communicate(timeout=300)[0].decode().split())
            self.assertEqual((places, node.returncode), ([f"{i}:{i}/{n}" for i in range(n)], 0))

    def test_each_node_numbers_its_ranks_from_zero_whatever_its_size(self):
        self.check_nodes([3, 2])

    @unittest.skipIf(os.environ.get("KVSHM_TEST_QUICK"), "it starts PyTorch twice more")
    def test_equal_nodes_need_no_error_files(self):
        self.check_nodes([2, 2], "--log-dir=/dev/null")
