# SPDX-License-Identifier: Apache-2.0
"""Inspect a worker group, live or dead, from any process of the same user."""

import os
from dataclasses import dataclass
from enum import IntEnum

from ._library import (
    CData,
    Handle,
    ffi,
    flags,
    lib,
    list_names,
    read,
    read_list,
    read_records,
    text,
    unsigned,
    wait,
)
from .records import PoolInfo
from .store_server import StoreReport, read_store_report


@dataclass(frozen=True, slots=True)
class RankReport:
    """The state of one rank."""

    phase: str
    """"absent", "starting", "idle", "running", "listening", "detached", or the phase that the rank
    has passed to `Worker.declare`. For a `Beacon` it can also be "busy", or the phase that it has
    entered, with or without "waiting in " before it.
    """
    failure: str
    """The reason that the rank gave for `failed_step`."""
    step: int
    """The last step that the rank has taken."""
    done: int
    """The last step that the rank has finished."""
    failed_step: int
    """The last step that the rank has failed, or 0."""
    age_ms: int
    """Milliseconds since the phase began."""
    pid: int
    """The rank's process id, in its own pid namespace."""
    is_alive: int
    """1 if the rank's process is alive."""
    restarts: int
    """How often this rank was replaced."""
    gpu_node: int
    """The NUMA node of its GPU, or `NO_NODE`."""
    staging_node: int
    """The NUMA node of its upload buffers, or `NO_NODE`."""
    tier_node: int
    """The NUMA node of its host tier, or `NO_NODE`."""
    cpus: str
    """The CPUs that it was allowed to use when it attached, such as "8-15"."""
    warning: str
    """What is wrong with its NUMA placement, or ""."""
    host: str
    """The name of its host, or "" for this host."""


@dataclass(frozen=True, slots=True)
class GroupReport:
    """The configuration of one cache group."""

    kind: str
    """The kind of attention or state, as in `Group.kind`."""
    flags: int
    """The `KVSHM_GROUP_*` bits of the C API, which the boolean fields of `Group` set."""
    span_tokens: int
    """The size of the sliding window or attention chunk, or the longest encoder output."""
    block_tokens: int
    """Tokens in one block, summed over the context-parallel ranks."""
    row_width: int
    """The number of cells in one row of its block table."""


@dataclass(frozen=True, slots=True)
class RowReport:
    """One sequence's block-table row in one cache group."""

    blocks: list[int]
    """The block ids in the row."""
    request_id: int
    """The sequence's `request_id`."""
    step: int
    """The step that admitted the sequence."""
    row: int
    """The row's index."""
    group: int
    """The cache group's index."""
    state: int
    """A `SeqState`."""
    prompt_tokens: int
    """The sequence's length when it was admitted."""
    hit_tokens: int
    """How many of those tokens were cached."""
    request_name: str = ""
    """The sequence's `request_name`, made printable, or ""."""


@dataclass(frozen=True, slots=True)
class BlockReport:
    """The state of one block of the pool."""

    written_step: int
    """If it has a key, the step after whose commit its KV is valid."""
    released_at: int
    """A counter that orders the blocks by their last release. It is not a time."""
    holds: int
    """The block's reference count."""
    pins: int
    """How many of those references come from copies, transfers and a pin rather than rows."""
    group: int
    """If it has a key, the cache group that it belongs to."""
    has_key: int
    """1 if the block is in the prefix cache."""


@dataclass(frozen=True, slots=True)
class Finding:
    """An invariant of the cache that an audit found broken."""

    invariant: str
    """The invariant's one-word name."""
    text: str
    """A description of the first violation."""


@dataclass(frozen=True, slots=True)
class Histogram:
    """The distribution of a time, since the worker group was created."""

    buckets: list[tuple[int, int]]
    """Pairs of a bound in nanoseconds and a count of the times up to that bound, and above the
    previous one. The last bound is `2**64 - 1`. The list is empty if the report has no pool, or is
    from a dump of release 0.1.
    """
    sum_ns: int
    """The sum of all the times, in nanoseconds."""


@dataclass(frozen=True, slots=True)
class Report:
    """A snapshot of a worker group. It contains no tokens and no cache keys.

    The pool's counters are 0 until the pool is reserved.
    """

    name: str
    """The worker group's name."""
    version: str
    """The version of the library that made the report."""
    trouble: str
    """The message that explains `health`, or ""."""
    eviction: str
    """The eviction policy, or "" before the pool is reserved."""
    warning: str
    """What is wrong with the NUMA placement of the shared memory, or ""."""
    time_ms: int
    """When the report was made, in milliseconds since the Unix epoch."""
    shm_bytes: int
    """The size of the worker group's shared memory."""
    health: int
    """0 if all is well, or else the `status` of `PeerDead`, `Stalled` or `Closed`."""
    node: int
    """The NUMA node that has most of the shared memory, or `NO_NODE`."""
    is_relayed: int
    """1 if the leader and the pool are on another host. `leader_pid` is then the relay's."""
    leader_pid: int
    """The leader's process id."""
    leader_is_alive: int
    """1 if the leader's process is alive."""
    leader_restarts: int
    """How often the leader was replaced."""
    stall_ms: int
    """Milliseconds without progress after which the worker group counts as stalled."""
    recovery_ms: int
    """Milliseconds that ranks wait for a new leader, or 0 if a death ends the worker group."""
    published: int
    """The number of the newest published step."""
    committed: int
    """The number of the newest step that was committed or discarded."""
    epoch: int
    """The current weights epoch. See `Leader.set_epoch`."""
    evictions: int
    """How many cached blocks have been evicted."""
    admissions: int
    """How many sequences have been admitted, each counted once."""
    prompt_tokens: int
    """The total length of their prompts, without those that had `lookup=False`."""
    hit_tokens: int
    """How many of those tokens were cached."""
    readmissions: int
    """How often a sequence was admitted again, as after a preemption."""
    loaded_tokens: int
    """How many tokens finished transfers have loaded into the pool."""
    saved_blocks: int
    """How many blocks finished transfers have saved outside the pool."""
    active_blocks: int
    """Blocks that a sequence, a copy, a transfer or a pin holds."""
    cached_blocks: int
    """Free blocks whose KV can still be hit."""
    empty_blocks: int
    """Free blocks that hold nothing."""
    pinned_blocks: int
    """The active blocks that `Leader.retain` has pinned."""
    min_free_blocks: int
    """The lowest number of free blocks so far."""
    host_blocks: int
    """The size of the host tier in blocks."""
    used_rows: int
    """Block-table rows that are in use."""
    open_transfers: int
    """Loads and saves that have not finished."""
    pool: PoolInfo | None
    """The pool's sizes, or None before it is reserved."""
    ranks: list[RankReport]
    """The state of each rank."""
    groups: list[GroupReport]
    """The configuration of each cache group."""
    rows: list[RowReport]
    """The rows in use, by row and then by cache group. Only a whole report has them."""
    blocks: list[BlockReport]
    """Every block, indexed by its id. Only a whole report has them."""
    findings: list[Finding]
    """The invariants that are broken. Only a whole report has them."""
    model_id: str
    """The model's identity, or "" if neither the leader nor a rank has stated one."""
    awaited: str
    """What a healthy worker group still needs in order to be ready, or ""."""
    is_ready: int
    """1 if the worker group has its leader, its pool and all its ranks, and can run a step."""
    culprit: int
    """The process to blame for `trouble`: a rank, `THE_LEADER` or `NOBODY`."""
    generated_tokens: int
    """How many output tokens have been committed."""
    preemptions: int
    """How often a running sequence was preempted."""
    waiting_seqs: int
    """Sequences that neither run nor have ended: new ones, and preempted ones."""
    waiting_tokens: int
    """The total length of those sequences."""
    step_time: Histogram
    """From a step's publication, or from the previous step's end if that is later, to its end."""
    first_token_time: Histogram
    """From a sequence's creation to its first output token."""
    store_name: str
    """The name of the pool's shared store, or ""."""
    store_trouble: str
    """Why the worker group cannot use that store now, or ""."""
    dropped_saves: int
    """How many blocks were not saved, because the store was slow or gone."""
    fetches: int
    """How often a sequence has waited for the store's disk or remote."""
    late_fetches: int
    """How many of those waits were given up."""
    store: StoreReport | None
    """The store, or None if there is none or it cannot be read. A shared store's figures cover all
    its clients. `host_blocks` has only `memory`, in which an object is a block over all ranks.
    """


def _read_histogram(histogram: CData) -> Histogram:
    buckets = read_list(histogram.buckets, histogram.n_buckets)
    return Histogram([(bucket.bound_ns, bucket.count) for bucket in buckets], histogram.sum_ns)


def _read_row(report: CData, i: int) -> RowReport:
    row = report.rows[i]
    name = report.request_names[i] if report.n_request_names else ""
    return read(RowReport, row, blocks=read_list(row.blocks, row.n_blocks), request_name=name)


def _take(report: CData) -> Report:
    """Copy a `struct kvshm_report`, and free it."""
    try:
        return read(
            Report,
            report,
            pool=read(PoolInfo, report.pool) if report.pool else None,
            ranks=[read(RankReport, rank) for rank in read_list(report.ranks, report.n_ranks)],
            groups=[read(GroupReport, one) for one in read_list(report.groups, report.n_groups)],
            rows=[_read_row(report, i) for i in range(report.n_rows)],
            blocks=read_records(BlockReport, report.blocks, report.n_blocks),
            findings=[read(Finding, one) for one in read_list(report.findings, report.n_findings)],
            step_time=_read_histogram(report.step_time),
            first_token_time=_read_histogram(report.first_token_time),
            store=read_store_report(report.store) if report.store else None,
        )
    finally:
        lib.kvshm_report_free(report)


class Inspector(Handle):
    """Reads the health and the state of a worker group on this host.

    Args:
        name: The worker group's name.

    Raises:
        Stale: There is no such worker group.
        Wait: Its leader has not finished setting it up.
        Busy: It belongs to another user.
    """

    def __init__(self, name: str) -> None:
        super().__init__("kvshm_inspector")
        lib.kvshm_inspector_open(text("name", name), self._cell)

    def _destroy(self, pointer: CData) -> None:
        lib.kvshm_inspector_close(pointer)

    def health(self) -> None:
        """Return if the worker group is healthy, and raise otherwise. It never waits.

        Raises:
            PeerDead: The leader or a rank has died.
            Stalled: The leader or a rank has stalled.
            Closed: The leader has closed the worker group.
        """
        lib.kvshm_inspector_health(self._open, ffi.NULL)

    def fileno(self) -> int:
        """Return a file descriptor that becomes readable when the health may have changed.

        So the inspector can be passed to `select.select` or an event loop. Call `health` when it is
        readable. The inspector owns the descriptor.
        """
        fd = ffi.new("int *")
        lib.kvshm_inspector_fd(self._open, fd)
        return int(fd[0])

    def _report(self, whole: bool, timeout: float) -> CData:
        """Return a `struct kvshm_report *`, which the caller must free."""
        pointer, bits = ffi.new("struct kvshm_report **"), flags({lib.KVSHM_REPORT_WHOLE: whole})
        wait(timeout, lambda ms: lib.kvshm_inspector_report(self._open, bits, ms, pointer))
        return pointer[0]

    def report(self, *, whole: bool = False, timeout: float = 5) -> Report:
        """Return a snapshot of the worker group.

        Args:
            whole: Also copy the rows and blocks, and audit them. This can pause the leader for up
                to 50 ms.
            timeout: Seconds to wait for a consistent copy, if `whole` is set.
        """
        return _take(self._report(whole, timeout))

    def dump(self, path: str | os.PathLike[str], *, timeout: float = 5) -> None:
        """Write a whole report to a file, for `load_report` or `kvshm inspect`.

        Args:
            path: The file, which is replaced atomically.
            timeout: Seconds to wait for a consistent copy.
        """
        pointer = self._report(True, timeout)
        try:
            lib.kvshm_report_save(pointer, text("path", os.fspath(path)))
        finally:
            lib.kvshm_report_free(pointer)


class Beat(IntEnum):
    """What a worker is doing, for `Beacon.beat`."""

    PLAIN = lib.KVSHM_BEAT_PLAIN
    """Nothing that excuses a delay."""
    WAITS = lib.KVSHM_BEAT_WAITS
    """It waits for other workers, so those in the same phase are to blame for a stall."""
    BUSY = lib.KVSHM_BEAT_BUSY
    """It is busy with work outside the steps, which may take any time."""


class Beacon(Handle):
    """Shows inspectors the progress of a worker that takes its steps from the engine, as a rank.

    Args:
        name: The name of a worker group whose leader has `commits_early`.
        rank: A number below the leader's `n_beacons`.

    Raises:
        Wait: The worker group has no live leader.
        Busy: A process is or was that rank.
    """

    def __init__(self, name: str, rank: int) -> None:
        super().__init__("kvshm_beacon")
        lib.kvshm_beacon_open(text("name", name), unsigned("rank", rank), self._cell)

    def _destroy(self, pointer: CData) -> None:
        lib.kvshm_beacon_close(pointer)

    def enter(self, step: int, phase: str) -> None:
        """Begin a phase. A stall is blamed on the worker that has gone through the fewest.

        Args:
            step: The step that the phase belongs to.
            phase: Its name, of up to 31 bytes.
        """
        lib.kvshm_beacon_enter(self._open, unsigned("step", step, 64), text("phase", phase))

    def leave(self, done: int) -> None:
        """Become idle.

        Args:
            done: The last step that the worker has finished.
        """
        lib.kvshm_beacon_leave(self._open, unsigned("done", done, 64))

    def beat(self, beat: Beat = Beat.PLAIN) -> None:
        """Show that the process runs. A second thread may call this while the beacon is open.

        After the first call, the rank stalls unless it is repeated within the leader's `stall_ms`.

        Args:
            beat: What the worker is doing.
        """
        lib.kvshm_beacon_beat(self._open, unsigned("beat", beat))


def load_report(path: str | os.PathLike[str]) -> Report:
    """Read the report in a dump of this release or an earlier one.

    Args:
        path: A file that `Inspector.dump` or `kvshm dump` has written.

    Raises:
        Corrupt: The file is not a dump, is damaged, or has a later format.
    """
    pointer = ffi.new("struct kvshm_report **")
    lib.kvshm_report_load(text("path", os.fspath(path)), pointer)
    return _take(pointer[0])


def list_groups() -> list[str]:
    """Return the sorted names of all worker groups on this host, live or dead."""
    return list_names(lib.kvshm_group_list)


def hand_over_group(name: str) -> None:
    """Ask a worker group's launcher to replace its leader, keeping the ranks and the cache.

    It returns without waiting for the new leader.

    Args:
        name: The worker group's name.

    Raises:
        Invalid: The worker group has no launcher that could start a new leader.
        Wait: The worker group is still starting, or is in a restart.
    """
    lib.kvshm_group_hand_over(text("name", name))


def remove_group(name: str) -> None:
    """Remove the shared memory of a dead worker group.

    Args:
        name: The worker group's name.

    Raises:
        Busy: One of its processes is alive.
        Stale: There is no such worker group.
    """
    lib.kvshm_group_remove(text("name", name))
