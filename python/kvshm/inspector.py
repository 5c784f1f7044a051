# SPDX-License-Identifier: Apache-2.0
"""Looking into a group, live or dead. <kvshm/inspect.h> explains the fields."""

import os
from dataclasses import dataclass

from ._library import (
    CData,
    Handle,
    ffi,
    flags,
    lib,
    read,
    read_list,
    read_records,
    read_text,
    text,
    wait,
)
from .records import PoolInfo


@dataclass(frozen=True, slots=True)
class RankReport:
    phase: str
    failure: str
    step: int
    done: int
    failed_step: int
    age_ms: int
    pid: int
    is_alive: int
    restarts: int
    gpu_node: int
    staging_node: int
    tier_node: int
    cpus: str
    warning: str
    host: str


@dataclass(frozen=True, slots=True)
class GroupReport:
    kind: str
    flags: int
    span_tokens: int
    block_tokens: int
    row_width: int


@dataclass(frozen=True, slots=True)
class RowReport:
    blocks: list[int]
    request_id: int
    step: int
    row: int
    group: int
    state: int
    prompt_tokens: int
    hit_tokens: int


@dataclass(frozen=True, slots=True)
class BlockReport:
    written_step: int
    released_at: int
    holds: int
    pins: int
    group: int
    has_key: int


@dataclass(frozen=True, slots=True)
class Finding:
    invariant: str
    text: str


@dataclass(frozen=True, slots=True)
class Report:
    name: str
    version: str
    trouble: str
    eviction: str
    warning: str
    time_ms: int
    shm_bytes: int
    health: int
    node: int
    is_relayed: int
    leader_pid: int
    leader_is_alive: int
    leader_restarts: int
    stall_ms: int
    recovery_ms: int
    published: int
    committed: int
    epoch: int
    evictions: int
    admissions: int
    prompt_tokens: int
    hit_tokens: int
    readmissions: int
    loaded_tokens: int
    saved_blocks: int
    active_blocks: int
    cached_blocks: int
    empty_blocks: int
    pinned_blocks: int
    min_free_blocks: int
    host_blocks: int
    used_rows: int
    open_transfers: int
    pool: PoolInfo | None
    ranks: list[RankReport]
    groups: list[GroupReport]
    rows: list[RowReport]  # these three only in a whole report
    blocks: list[BlockReport]
    findings: list[Finding]
    model_id: str
    awaited: str
    is_ready: int
    culprit: int


def _take(report: CData) -> Report:
    """Copy a `struct kvshm_report`, and free it."""
    try:
        return read(
            Report,
            report,
            pool=read(PoolInfo, report.pool) if report.pool else None,
            ranks=[read(RankReport, rank) for rank in read_list(report.ranks, report.n_ranks)],
            groups=[read(GroupReport, one) for one in read_list(report.groups, report.n_groups)],
            rows=[
                read(RowReport, row, blocks=read_list(row.blocks, row.n_blocks))
                for row in read_list(report.rows, report.n_rows)
            ],
            blocks=read_records(BlockReport, report.blocks, report.n_blocks),
            findings=[read(Finding, one) for one in read_list(report.findings, report.n_findings)],
        )
    finally:
        lib.kvshm_report_free(report)


class Inspector(Handle):
    """As by kvshm_inspector_open(3). select() takes it, and returns when the health may change."""

    def __init__(self, name: str) -> None:
        super().__init__("kvshm_inspector")
        lib.kvshm_inspector_open(text("name", name), self._cell)

    def _destroy(self, pointer: CData) -> None:
        lib.kvshm_inspector_close(pointer)

    def health(self) -> None:
        """Raises PeerDead, Stalled or Closed unless all is well."""
        lib.kvshm_inspector_health(self._open, ffi.NULL)

    def fileno(self) -> int:
        fd = ffi.new("int *")
        lib.kvshm_inspector_fd(self._open, fd)
        return int(fd[0])

    def _report(self, whole: bool, timeout: float) -> CData:
        pointer, bits = ffi.new("struct kvshm_report **"), flags({lib.KVSHM_REPORT_WHOLE: whole})
        wait(timeout, lambda ms: lib.kvshm_inspector_report(self._open, bits, ms, pointer))
        return pointer[0]

    def report(self, *, whole: bool = False, timeout: float = 5) -> Report:
        return _take(self._report(whole, timeout))

    def dump(self, path: str | os.PathLike[str], *, timeout: float = 5) -> None:
        pointer = self._report(True, timeout)
        try:
            lib.kvshm_report_save(pointer, text("path", os.fspath(path)))
        finally:
            lib.kvshm_report_free(pointer)


def load_report(path: str | os.PathLike[str]) -> Report:
    pointer = ffi.new("struct kvshm_report **")
    lib.kvshm_report_load(text("path", os.fspath(path)), pointer)
    return _take(pointer[0])


def list_groups() -> list[str]:
    names: list[str] = []
    visit = ffi.callback(
        "void(void *, const char *)", lambda _, name: names.append(read_text(name))
    )
    lib.kvshm_group_list(visit, ffi.NULL)
    return sorted(names)


def hand_over_group(name: str) -> None:
    """Ask its launcher to replace its leader. Returns at once."""
    lib.kvshm_group_hand_over(text("name", name))


def remove_group(name: str) -> None:
    lib.kvshm_group_remove(text("name", name))
