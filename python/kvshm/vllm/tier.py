# SPDX-License-Identifier: Apache-2.0
"""A host's store as a secondary tier of vLLM's KV offloading.

An object in the store is one chunk of vLLM's primary tier, which is in host memory. vLLM pins a
job's chunks until the job is reported, so other threads can copy them meanwhile.
"""

import hashlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import compress
from typing import TypeVar

import numpy
from vllm.logger import init_logger
from vllm.v1.kv_offload.base import (
    LookupResult,
    OffloadingSpec,
    OffloadPolicy,
    ReqContext,
    RequestOffloadingContext,
    ScheduleEndContext,
)
from vllm.v1.kv_offload.tiering.backpressure import BackpressureDetector
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager, TransferJob

from ..errors import Error, Invalid
from ..records import Tier
from ..store import Store
from ..store_server import inspect_store

_log = init_logger(f"vllm.{__name__}")  # vLLM shows only the loggers under its own name.
_Result = TypeVar("_Result")

_INSPECTION_SECONDS = 1.0
# vLLM does not say when a prompt's last chunk has been offered. Chunks come in every step of a
# prefill, so a few steps without any mean that it is over.
_QUIET_STEPS = 8
# vLLM can evict a loaded chunk before its request runs. Without a bound, requests that do not fit
# in the primary tier together would load each other out of it for ever.
_LOADS_PER_CHUNK = 2


class _Lane:
    """A client of the store with a thread of its own, since a client serves one at a time."""

    def __init__(self, store: Store, stack: ExitStack) -> None:
        self._store = store
        self._thread = stack.enter_context(futures.ThreadPoolExecutor(1, "kvshm_tier"))

    def submit(
        self, work: Callable[[Store, float], _Result], deadline: float
    ) -> futures.Future[_Result]:
        """Call `work` with the seconds then left, so that waits in a queue do not add up."""
        return self._thread.submit(lambda: work(self._store, max(0, deadline - time.monotonic())))


@dataclass
class _Search:
    """What a waiting request has tried in the store."""

    deadline: float | None = None
    wanted: list[bytes] = field(default_factory=list)
    fetches: dict[bytes, futures.Future[bytes] | None] = field(default_factory=dict)
    loads: Counter[bytes] = field(default_factory=Counter)

    def wait_until(self, timeout: float) -> float:
        """Return the one deadline of all its waits for the disk and the remote."""
        if self.deadline is None:
            self.deadline = time.monotonic() + timeout
        return self.deadline


@dataclass(eq=False)
class _Request:
    search: _Search = field(default_factory=_Search)
    held: list[TransferJob] = field(default_factory=list)  # until its whole prefix can be saved
    quiet_steps: int = 0
    has_saved: bool = False


class StoreTier(SecondaryTierManager):
    """Shares KV between vLLM servers through a store. `StoreConnector` sets it up.

    The keyword arguments are keys of its entry in `secondary_tiers`.

    Args:
        store: The store's name. It need not exist yet.
        timeout_ms: How long a request waits for the disk or the remote, and a save for room.
        fixed_weights: Keep sharing after a reset, because a reset never means new weights.
        identity: Names all that the KV depends on. `StoreConnector` supplies it.

    Raises:
        Invalid: The connector is not `StoreConnector`.
        TooLarge: A chunk is over an eighth of the store's memory.
    """

    def __init__(
        self,
        offloading_spec: OffloadingSpec,
        primary_kv_view: memoryview,
        tier_type: str,
        backpressure_detector: BackpressureDetector | None = None,
        *,
        store: str,
        timeout_ms: int = 5000,
        fixed_weights: bool = False,
        identity: str | None = None,
    ) -> None:
        if identity is None:
            raise Invalid(
                "vLLM's own connector tells a tier nothing of the weights: in --kv-transfer-config,"
                ' set "kv_connector": "StoreConnector"'
                ' and "kv_connector_module_path": "kvshm.vllm.tier_connector"'
            )
        if not isinstance(fixed_weights, bool):
            raise Invalid(f"fixed_weights must be true or false, not {fixed_weights!r}")
        if not timeout_ms > 0:
            raise Invalid(f"timeout_ms must be above 0, not {timeout_ms}")
        super().__init__(offloading_spec, primary_kv_view, tier_type, backpressure_detector)
        self._name, self._timeout, self._fixed_weights = store, timeout_ms / 1000, fixed_weights
        self._start = numpy.asarray(primary_kv_view).ctypes.data
        self._n_chunks = len(primary_kv_view)
        self._salt = b""  # part of every key, and random once the identity is retired
        self._requests: dict[str, _Request] = {}
        self._left_out: set[str] = set()
        self._searching: set[_Request] = set()
        self._holding: set[_Request] = set()
        self._running: set[futures.Future[list[JobResult]]] = set()
        self._finished: list[JobResult] = []
        self._is_served, self._has_remote, self._next_inspection = True, False, 0.0

        with ExitStack() as stack:

            def connect(whole_prefixes: bool = False) -> Store:
                client = Store(
                    store,
                    model_id=identity,
                    kv_format="a chunk of vLLM's primary tier",
                    object_bytes=self.block_size_bytes,
                    optional=True,
                    whole_prefixes=whole_prefixes,
                )
                return stack.enter_context(client)

            self._index = connect()
            self._fast = _Lane(connect(), stack)  # loads from memory, which never wait
            self._prefixes = _Lane(connect(whole_prefixes=True), stack)
            self._slow = _Lane(connect(), stack)  # all else
            self._resources = stack.pop_all()
        _log.info('kvshm: sharing KV in store "%s" as %s', store, identity)
        self._inspect()

    def leave_out(self, request_id: str) -> None:
        """Neither load nor save the KV of a request that is about to be added."""
        self._left_out.add(request_id)

    def on_reset(self) -> None:
        """Retire the identity, since the weights may have changed."""
        if not self._fixed_weights:
            self.retire()

    def retire(self) -> None:
        """From now on use keys that no other server has, and that this one has never had."""
        if not self._salt:
            _log.warning(
                'kvshm: the weights may change, so the KV in store "%s" is no longer shared with'
                " other servers, until this one restarts",
                self._name,
            )
        self._save_all()
        self._salt, self._fixed_weights = secrets.token_bytes(16), False

    def _key(self, key: bytes) -> bytes:
        return hashlib.sha256(self._salt + key).digest()

    def _addresses(self, chunk_ids: Iterable[int]) -> list[int]:
        return [self._start + int(chunk) * self.block_size_bytes for chunk in chunk_ids]

    def _inspect(self) -> None:
        """Learn whether a remote is worth waiting for, and log when the store goes or returns."""
        if time.monotonic() < self._next_inspection:
            return
        self._next_inspection = time.monotonic() + _INSPECTION_SECONDS
        try:
            report = inspect_store(self._name)
            is_served, remote_is_up = bool(report.is_serving), bool(report.remote_is_up)
        except Error:
            is_served = remote_is_up = False
        if is_served != self._is_served:
            state = "is served" if is_served else "is not served, so no KV is saved until it is"
            _log.warning('kvshm: store "%s" %s', self._name, state)
        self._is_served, self._has_remote = is_served, is_served and remote_is_up

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        if req_context.req_id in self._left_out:
            self._left_out.remove(req_context.req_id)
            return RequestOffloadingContext()
        self._inspect()
        self._requests[req_context.req_id] = _Request()
        # Ask for the chunks that were hits too. Otherwise the store would never see a popular
        # prefix used, and would evict it before the tails that need it.
        return RequestOffloadingContext(OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        request = self._requests.get(req_context.req_id)
        if request is None:
            return LookupResult.MISS
        search = request.search
        # One chunk more than the primary tier holds would evict the request's first.
        is_too_long = key not in search.loads and len(search.loads) >= self._n_chunks
        if is_too_long or search.loads[key] >= _LOADS_PER_CHUNK:
            return LookupResult.MISS

        (tier,) = self._index.lookup(self._key(key))
        if tier == Tier.MEMORY:
            return LookupResult.HIT
        is_in_reach = self._is_served if tier == Tier.DISK else self._has_remote
        if not is_in_reach or search.wait_until(self._timeout) <= time.monotonic():
            return LookupResult.MISS
        if tier == Tier.DISK:
            return LookupResult.HIT

        # The remote has no index here. What it has is fetched, and then found in memory.
        if key not in search.fetches:
            search.fetches[key] = None
            search.wanted.append(key)
            self._searching.add(request)
        fetch = search.fetches[key]
        if fetch is None or not fetch.done():
            return LookupResult.RETRY
        # The fetch may have ended since the lookup above.
        return LookupResult.HIT if self._index.lookup(self._key(key))[0] else LookupResult.MISS

    def _fetch(self, search: _Search) -> None:
        keys = [self._key(key) for key in search.wanted]
        fetch = self._slow.submit(
            lambda store, timeout: store.fetch(keys, timeout), search.wait_until(self._timeout)
        )
        search.fetches.update(dict.fromkeys(search.wanted, fetch))
        search.wanted.clear()

    def submit_load(self, job_metadata: TransferJob) -> None:
        job = job_metadata
        search = self._requests.get(job.req_context.req_id, _Request()).search
        search.loads.update(job.keys)
        keys, addresses = [self._key(key) for key in job.keys], self._addresses(job.chunk_ids)

        def load(store: Store, timeout: float) -> list[JobResult]:
            found = store.get_at(keys, addresses, timeout)
            loaded = list(compress(job.keys, found))
            n_bytes = len(loaded) * store.object_bytes
            return [JobResult(job.job_id, all(found), loaded, transfer_bytes=n_bytes)]

        if Tier.DISK in self._index.lookup(keys):
            self._running.add(self._slow.submit(load, search.wait_until(self._timeout)))
        else:
            self._running.add(self._fast.submit(load, deadline=0))

    def submit_store(self, job_metadata: TransferJob) -> None:
        request = self._requests.get(job_metadata.req_context.req_id)
        if request is None:
            self._finished.append(JobResult(job_metadata.job_id, True, transfer_bytes=0))
            return
        request.held.append(job_metadata)
        request.quiet_steps = 0
        self._holding.add(request)

    def _save(self, request: _Request) -> None:
        """Put the held chunks in the order of their tokens, so that the last are evicted first."""
        jobs, request.held = request.held, []
        self._holding.remove(request)
        chunks = {
            k: chunk for job in jobs for k, chunk in zip(job.keys, job.chunk_ids, strict=True)
        }
        position = jobs[0].req_context.get_offload_key_position
        ordered = sorted(chunks, key=lambda key: (position(key) or 0, key))
        keys = [self._key(key) for key in ordered]
        addresses = self._addresses(chunks[key] for key in ordered)

        def save(store: Store, timeout: float) -> list[JobResult]:
            stored = set(compress(ordered, store.put_at(keys, addresses, timeout)))
            return [JobResult(job.job_id, stored.issuperset(job.keys)) for job in jobs]

        # The store's policy must not take a later piece for a sequence of its own.
        lane = self._slow if request.has_saved else self._prefixes
        request.has_saved = True
        self._running.add(lane.submit(save, time.monotonic() + self._timeout))

    def _save_all(self) -> None:
        for request in list(self._holding):
            self._save(request)

    def on_schedule_end(self, context: ScheduleEndContext) -> None:
        while self._searching:
            self._fetch(self._searching.pop().search)
        for request_id in context.preempted_req_ids:
            if request := self._requests.get(request_id):
                request.search = _Search()
        for request in list(self._holding):
            request.quiet_steps += 1
            if request.quiet_steps > _QUIET_STEPS:
                self._save(request)

    def on_request_finished(self, req_context: ReqContext) -> None:
        request = self._requests.pop(req_context.req_id, None)
        if request and request.held:
            self._save(request)

    def get_finished_jobs(self) -> list[JobResult]:
        done, self._running = futures.wait(self._running, timeout=0)
        finished, self._finished = self._finished, []
        return finished + [result for future in done for result in future.result()]

    def drain_jobs(self) -> None:
        self._save_all()
        futures.wait(self._running)

    def shutdown(self) -> None:
        self._save_all()
        self._resources.close()
