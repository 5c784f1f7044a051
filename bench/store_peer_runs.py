# SPDX-License-Identifier: Apache-2.0
"""Run the workloads of `kvshm bench store` on one peer, and write its figures as JSON.

bench/store_peers.py runs this with the peer's own Python, in a network namespace that has only
loopback. Where a workload cannot be the same, the difference favours the peer: its keys are made
outside the timing, and it is emptied between passes of puts, so it never has to evict.
"""

import argparse
import csv
import hashlib
import json
import mmap
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

from spread import Figures

LOOKUP_KEYS, N_LOOKUPS, N_PASSES, N_THREADS = 256, 50, 3, 16
HOST, PORT = "127.0.0.1", 17000

# One prepared batch. It returns whether every object was stored or found.
Call = Callable[[], bool]
Prepare = Callable[[Sequence[int]], Call]


@dataclass
class Workload:
    """Object n has the key key_of(n), and lies in row n of the buffer, with n as its first word."""

    folder: Path
    object_bytes: int
    batch_objects: int
    n_objects: int

    def __post_init__(self) -> None:
        self.buffer = mmap.mmap(-1, self.n_objects * self.object_bytes, mmap.MAP_PRIVATE)
        noise = os.urandom(self.object_bytes)
        for _ in range(self.n_objects):
            self.buffer.write(noise)
        self.first_words = memoryview(self.buffer).cast("q")[:: self.object_bytes // 8]

    def batches(self) -> list[range]:
        every, step = range(self.n_objects), self.batch_objects
        return [every[first : first + step] for first in every[::step]]

    def rows(self) -> Any:
        import torch

        return torch.frombuffer(self.buffer, dtype=torch.uint8).view(self.n_objects, -1)


def key_of(number: int) -> bytes:
    return hashlib.sha256(b"%d" % number).digest()


def time_call(call: Call) -> float:
    start = time.perf_counter()
    has_succeeded = call()
    seconds = time.perf_counter() - start
    if not has_succeeded:
        sys.exit("the peer has dropped or missed an object")
    return seconds


def time_pass(work: Workload, prepare: Prepare) -> float:
    """Return the rate of one pass over all objects, in GB/s."""
    return len(work.buffer) / 1e9 / sum(time_call(prepare(batch)) for batch in work.batches())


def time_puts(work: Workload, put: Prepare) -> float:
    for number in range(work.n_objects):
        work.first_words[number] = number
    return time_pass(work, put)


def time_gets(work: Workload, get: Prepare) -> float:
    for number in range(work.n_objects):
        work.first_words[number] = -1
    rate = time_pass(work, get)
    if work.first_words.tolist() != list(range(work.n_objects)):
        sys.exit("the peer has returned the wrong bytes")
    return rate


def time_lookups(work: Workload, look_up: Prepare) -> float:
    def keys(i: int) -> list[int]:
        return [(i * LOOKUP_KEYS + k) % work.n_objects for k in range(LOOKUP_KEYS)]

    return 1e6 * median(time_call(look_up(keys(i))) for i in range(N_LOOKUPS))


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_disk_tier(work: Workload, put: Prepare, get: Prepare, look_up: Prepare) -> Figures:
    time_puts(work, put)
    os.sync()  # only clean pages can be dropped
    rates = []
    for _ in range(N_PASSES):
        drop_from_page_cache(work.folder)
        rates.append(time_gets(work, get))
    return {"disk_get_gb_s": median(rates), "lookup_us": time_lookups(work, look_up)}


def after_warm_up(one_pass: Callable[[], float], before: Callable[[], object] = bool) -> float:
    rates = []
    for _ in range(1 + N_PASSES):
        before()
        rates.append(one_pass())
    return median(rates[1:])


@contextmanager
def serving(*command: object) -> Iterator[None]:
    """Run a server, from the time that it listens on PORT."""
    with subprocess.Popen([str(word) for word in command]) as server:
        try:
            deadline = time.monotonic() + 120
            while not is_listening():
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{command[0]} has not started")
                time.sleep(0.05)
            yield
        finally:
            server.terminate()


def is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, PORT)) == 0


def beside_python(program: str) -> Path:
    return Path(sys.executable).with_name(program)


def vllm_fs(work: Workload) -> Figures:
    """vLLM reads a job on one thread, so each batch is split into a job for each of its threads."""
    import numpy as np
    from vllm.v1.kv_offload import base, config
    from vllm.v1.kv_offload.tiering.base import TransferJob
    from vllm.v1.kv_offload.tiering.factory import SecondaryTierFactory

    settings = config.OffloadingConfig(
        groups=(config.OffloadingGroupConfig(16, ("layer",), 0),),
        worker_kv_bytes_per_block=work.object_bytes,
        enable_kv_cache_events=False,
        extra_config={},
        engine_id="bench",
        model=config.OffloadingModelConfig("bench", "float16"),
        cache=config.OffloadingCacheConfig(16, 1),
        parallel=config.OffloadingParallelConfig(0, 1, 1, 1, 1, 1, 0, 1, None, False),
    )
    tier = SecondaryTierFactory.create_secondary_tier(
        {"type": "fs", "root_dir": str(work.folder)},
        memoryview(work.rows().numpy()),
        SimpleNamespace(config=settings, blocks_per_chunk=1),
    )
    ids = count()

    def keys(numbers: Sequence[int]) -> list[bytes]:
        return [base.make_offload_key(key_of(number), 0) for number in numbers]

    def transfer(numbers: Sequence[int], loads: bool) -> Call:
        parts = [part for i in range(N_THREADS) if (part := numbers[i::N_THREADS])]
        request = base.ReqContext("bench")
        jobs = [
            TransferJob(next(ids), keys(part), np.array(part), loads, request) for part in parts
        ]

        def call() -> bool:
            for job in jobs:
                (tier.submit_load if loads else tier.submit_store)(job)
            tier.drain_jobs()
            return sum(result.success for result in tier.get_finished_jobs()) == len(jobs)

        return call

    def look_up(numbers: Sequence[int]) -> Call:
        wanted, request = keys(numbers), base.ReqContext(str(next(ids)))

        def call() -> bool:
            for key in wanted:
                tier.lookup(key, request)
            while tier.lookup(wanted[0], request) is base.LookupResult.RETRY:
                tier.on_schedule_end(base.ScheduleEndContext((), ()))
                time.sleep(0)
            has_all = all(tier.lookup(key, request) is base.LookupResult.HIT for key in wanted)
            tier.on_request_finished(request)
            return has_all

        return call

    with ExitStack() as stack:
        stack.callback(tier.shutdown)
        return time_disk_tier(
            work, lambda batch: transfer(batch, False), lambda batch: transfer(batch, True), look_up
        )


def lmcache_fs(work: Workload) -> Figures:
    """The adapter fs_native with direct I/O, with the helpers of `lmcache bench l2`."""
    from lmcache.cli.commands.bench.l2_adapter_bench import data, runner
    from lmcache.v1.distributed.l2_adapters import create_l2_adapter
    from lmcache.v1.distributed.l2_adapters.fs_native_l2_adapter import FSNativeL2AdapterConfig

    memory = work.rows().view(-1)
    noise = memory[: work.object_bytes].clone()
    objects = data.make_memory_objects(memory, work.n_objects, work.object_bytes, 0)
    work.rows()[:] = noise  # that call has filled the objects with constants
    keys = data.make_object_keys(work.n_objects)
    adapter = create_l2_adapter(
        FSNativeL2AdapterConfig(str(work.folder), N_THREADS, use_odirect=True),
        l1_memory_desc=data.create_l1_memory_desc(memory, align_bytes=4096),
    )

    def put(numbers: Sequence[int]) -> Call:
        batch_keys, batch = [keys[n] for n in numbers], [objects[n] for n in numbers]
        arguments = (1, len(batch), work.object_bytes, 1, lambda _: [batch_keys], lambda _: [batch])
        return lambda: bool(
            runner.bench_store(adapter, *arguments, str).total_success == len(batch)
        )

    def get(numbers: Sequence[int]) -> Call:
        batch_keys, batch = [keys[n] for n in numbers], [objects[n] for n in numbers]

        def call() -> bool:
            task = adapter.submit_load_task(batch_keys, batch)
            found = runner._wait_load_finished(adapter, [task], 120)[task]
            return bool(found.popcount() == len(batch))

        return call

    def look_up(numbers: Sequence[int]) -> Call:
        wanted = [keys[n] for n in numbers]
        arguments = (1, len(wanted), 1, lambda _: [wanted], str)
        return lambda: bool(runner.bench_lookup(adapter, *arguments).total_success == len(wanted))

    with ExitStack() as stack:
        stack.callback(adapter.close)
        return time_disk_tier(work, put, get, look_up)


def time_lmcache_client(work: Workload) -> Figures:
    """An object is one chunk: a block of 16 tokens in one layer. A batch is one request."""
    from lmcache.cli.commands.bench.server_bench.client import ServerBenchClient
    from lmcache.cli.commands.bench.server_bench.config import BenchConfig

    n_blocks = work.n_objects + 3 * work.batch_objects  # its client needs room at both ends
    n_heads = work.object_bytes // (2 * 16 * 128 * 2)
    config = BenchConfig(
        rpc_url=f"tcp://{HOST}:{PORT}",
        http_url="",
        mode="cpu",
        transfer_mode="lmcache_driven",
        tp_size=1,
        use_mla=False,
        num_tokens=16 * work.batch_objects,
        kvcache_shape_spec=f"(2,{n_blocks},16,{n_heads},128):float16:1",
        num_blocks=n_blocks,
        block_size=16,
    )
    client, ids = ServerBenchClient(config, str), count()

    def prepare(numbers: Sequence[int], loads: bool) -> Call:
        sequence = 1 + numbers[0] // work.batch_objects  # sequence 0 has the null block
        request = client.create_request(sequence, str(next(ids)), "bench")
        move = client.retrieve if loads else client.store
        if loads and not client.lookup(request).is_full_hit:  # which locks the chunks
            return bool
        return lambda: bool(move(request, 0, 16 * len(numbers)).succeeded)

    def one_pass(loads: bool) -> float:
        rate = time_pass(work, lambda batch: prepare(batch, loads))
        time.sleep(0.1)  # the server commits a chunk only after it has answered
        return rate

    with ExitStack() as stack:
        stack.callback(client.close)
        client.start()
        put = after_warm_up(
            lambda: one_pass(False), lambda: client._req_client.clear(True).result()
        )
        get = after_warm_up(lambda: one_pass(True))
    return {"put_gb_s": put, "get_gb_s": get}


def lmcache_server(work: Workload) -> Figures:
    """The server copies from and to the client's tensors, as it does for a GPU."""
    with serving(
        beside_python("lmcache"),
        "server",
        *("--host", HOST, "--port", PORT, "--http-host", HOST, "--http-port", PORT + 1),
        *("--l1-size-gb", 2 * len(work.buffer) / 2**30, "--no-l1-use-lazy"),
        *("--eviction-policy", "LRU", "--chunk-size", 16, "--disable-observability"),
        *("--supported-transfer-mode", "auto"),
    ):
        return time_lmcache_client(work)


def mooncake(work: Workload) -> Figures:
    """The client owns the only segment, so it copies with memcpy and not over TCP."""
    os.environ["MC_STORE_MEMCPY"] = "1"
    import mooncake.store

    store, size = mooncake.store.MooncakeDistributedStore(), work.object_bytes
    start = work.rows().data_ptr()

    def prepare(move: Any, numbers: Sequence[int], success: int) -> Call:
        keys = [key_of(number).hex() for number in numbers]
        places = [start + number * size for number in numbers], [size] * len(numbers)
        arguments = (keys,) if move == store.batch_is_exist else (keys, *places)
        return lambda: set(move(*arguments)) == {success}

    # The command of that name is a wrapper, which would not pass a signal on.
    master = Path(mooncake.store.__file__).with_name("mooncake_master")
    with serving(master, f"--rpc_address={HOST}", f"--rpc_port={PORT}"), ExitStack() as stack:
        if store.setup(
            HOST, "P2PHANDSHAKE", 2 * len(work.buffer), 1 << 24, "tcp", "", f"{HOST}:{PORT}"
        ):
            sys.exit("Mooncake's client has not started")
        stack.callback(store.close)
        store.register_buffer(start, len(work.buffer))
        return {
            "put_gb_s": after_warm_up(
                lambda: time_puts(work, lambda batch: prepare(store.batch_put_from, batch, 0)),
                lambda: store.remove_all(True),
            ),
            "get_gb_s": after_warm_up(
                lambda: time_gets(work, lambda batch: prepare(store.batch_get_into, batch, size))
            ),
            "lookup_us": time_lookups(work, lambda batch: prepare(store.batch_is_exist, batch, 1)),
        }


def sglang_file(work: Workload) -> Figures:
    """It has no direct I/O, so its reads fill the page cache."""
    from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig

    config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, "bench")
    tier, rows = HiCacheFile(config, str(work.folder)), work.rows()

    def prepare(call: Callable[[list[str], list[Any]], bool]) -> Prepare:
        def with_arguments(numbers: Sequence[int]) -> Call:
            keys, pages = [key_of(n).hex() for n in numbers], [rows[n] for n in numbers]
            return lambda: call(keys, pages)

        return with_arguments

    return time_disk_tier(
        work,
        prepare(tier.batch_set),
        prepare(lambda keys, pages: all(page is not None for page in tier.batch_get(keys, pages))),
        prepare(lambda keys, _: bool(tier.batch_exists(keys) == len(keys))),
    )


def valkey(work: Workload) -> Figures:
    """Through valkey-benchmark, whose client is in C, and reuses one buffer."""

    def per_s(n_requests: int, pipeline: int, *command: object) -> float:
        words = ("valkey-benchmark", "-h", HOST, "-p", PORT, "--csv", "-c", 1, "-P", pipeline)
        keys = ("-n", n_requests, "-r", work.n_objects, "--sequential")
        output = subprocess.check_output(
            [str(word) for word in (*words, *keys, *command)], text=True
        )
        return float(next(csv.DictReader(output.splitlines()))["rps"])

    def rate(test: str) -> float:
        size = work.object_bytes
        return per_s(work.n_objects, max(1, 2**20 // size), "-d", size, "-t", test) * size / 1e9

    with serving(
        "valkey-server", "--bind", HOST, "--port", PORT, "--save", "", "--dir", work.folder
    ):
        put, get = after_warm_up(lambda: rate("set")), after_warm_up(lambda: rate("get"))
        # A pipeline, since EXISTS with many keys gives only their count.
        lookups = per_s(2000 * LOOKUP_KEYS, LOOKUP_KEYS, "EXISTS", "key:__rand_int__")
    return {"put_gb_s": put, "get_gb_s": get, "lookup_us": LOOKUP_KEYS / lookups * 1e6}


PEERS = {
    run.__name__: run
    for run in (vllm_fs, lmcache_fs, lmcache_server, mooncake, sglang_file, valkey)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("folder", type=Path, help="for the peer's files, and for figures.json")
    parser.add_argument("bench", type=json.loads, help="the JSON of kvshm bench store")
    args = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("some peers listen on all addresses, so this needs a host with only loopback")

    figures = []
    for size in args.bench["sizes"]:
        object_bytes = size["object_bytes"]
        folder = args.folder / str(object_bytes)
        folder.mkdir()
        n_objects = args.bench["data_bytes"] // object_bytes
        work = Workload(folder, object_bytes, size["batch_objects"], n_objects)
        figures.append(PEERS[args.peer](work))
    (args.folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
