# SPDX-License-Identifier: Apache-2.0
"""A paged KV-cache manager for tensor-parallel LLM workers.

A worker group consists of one `Leader`, which owns the block pool and the prefix cache, and one
`Worker` for each tensor-parallel rank. They communicate through shared memory. A cache group, as in
vLLM, is a set of layers that share one block table.

The leader plans a step, publishes it to the ranks, waits for them, and commits the sampled tokens.
A step is in flight from its publication until its commit.

Unless it is described otherwise, an option that is 0 or None selects the library's default. Every
`timeout` is in seconds and may be `math.inf`.

Any call raises `Invalid` for a bad argument or a closed object, and `Stale` for a sequence that was
freed. Any call with a timeout can raise `TimedOut`. A wait for another process can also raise
`PeerDead` or `Stalled`, and a rank's wait can raise `Closed`. Each method lists its other usual
exceptions.
"""

from ._library import lib as _lib
from .aio import AsyncLeader, AsyncWorker
from .arrays import DeviceArray, HostTables, Tables, View
from .connector import Connector, ConnectorError, Match, SeqView
from .errors import (
    Busy,
    Closed,
    Corrupt,
    DeviceError,
    Error,
    Invalid,
    MessageFirst,
    NeverFits,
    NoMemory,
    NoRoom,
    PeerDead,
    RowFull,
    Stale,
    Stalled,
    StepFailed,
    SystemRefused,
    TimedOut,
    TooLarge,
    Wait,
)
from .events import Event, EventReader, EventType
from .inspector import (
    Beacon,
    Beat,
    BlockReport,
    Finding,
    GroupReport,
    Histogram,
    Inspector,
    RankReport,
    Report,
    RowReport,
    hand_over_group,
    list_groups,
    load_report,
    remove_group,
)
from .launch import NOBODY, THE_LEADER, THE_RELAY, Exit, Launch
from .leader import KEY_BYTES, Leader
from .model import Model, read_model
from .options import (
    KEEP_ALL,
    Group,
    Keys,
    Layer,
    Layout,
    Media,
    Pool,
    Retention,
    TablesOptions,
    lay_out,
)
from .records import (
    ALL_TOKENS,
    NO_PLACE,
    Batch,
    Content,
    Copy,
    Entries,
    Entry,
    EntryFlag,
    Finish,
    Hit,
    LoadState,
    Message,
    Move,
    Output,
    Place,
    PoolInfo,
    RowEvent,
    SchedStats,
    Seq,
    SeqInfo,
    SeqState,
    Stats,
    Step,
    Tier,
    Transfer,
    TransferType,
)
from .sched import MAX_SAMPLES, Scheduler
from .store import Store
from .store_server import (
    StoreReport,
    StoreServer,
    TierReport,
    check_store,
    inspect_store,
    list_stores,
    remove_store,
)
from .worker import Worker

NULL_BLOCK: int = _lib.KVSHM_NULL_BLOCK
"""The id of the block that fills unused cells of a block table. It is never allocated."""
NO_TOKEN: int = _lib.KVSHM_NO_TOKEN
"""Stands for a token id that is unknown or absent."""
NO_SLOT: int = _lib.KVSHM_NO_SLOT
"""The value in `View.slots` for a token that this rank does not store."""
NO_NODE: int = _lib.KVSHM_NO_NODE
"""Stands for a NUMA node that is unknown."""
NO_SPIN: int = _lib.KVSHM_NO_SPIN
"""A value for `spin_us` that makes every wait go to sleep at once."""
NO_ROW: int = _lib.KVSHM_NO_ROW
"""Stands for no row in a `RowEvent`, as when a sequence shares no parent's blocks."""

__all__ = [
    "ALL_TOKENS",
    "KEEP_ALL",
    "KEY_BYTES",
    "MAX_SAMPLES",
    "NOBODY",
    "NO_NODE",
    "NO_PLACE",
    "NO_ROW",
    "NO_SLOT",
    "NO_SPIN",
    "NO_TOKEN",
    "NULL_BLOCK",
    "THE_LEADER",
    "THE_RELAY",
    "AsyncLeader",
    "AsyncWorker",
    "Batch",
    "Beacon",
    "Beat",
    "BlockReport",
    "Busy",
    "Closed",
    "Connector",
    "ConnectorError",
    "Content",
    "Copy",
    "Corrupt",
    "DeviceArray",
    "DeviceError",
    "Entries",
    "Entry",
    "EntryFlag",
    "Error",
    "Event",
    "EventReader",
    "EventType",
    "Exit",
    "Finding",
    "Finish",
    "Group",
    "GroupReport",
    "Histogram",
    "Hit",
    "HostTables",
    "Inspector",
    "Invalid",
    "Keys",
    "Launch",
    "Layer",
    "Layout",
    "Leader",
    "LoadState",
    "Match",
    "Media",
    "Message",
    "MessageFirst",
    "Model",
    "Move",
    "NeverFits",
    "NoMemory",
    "NoRoom",
    "Output",
    "PeerDead",
    "Place",
    "Pool",
    "PoolInfo",
    "RankReport",
    "Report",
    "Retention",
    "RowEvent",
    "RowFull",
    "RowReport",
    "SchedStats",
    "Scheduler",
    "Seq",
    "SeqInfo",
    "SeqState",
    "SeqView",
    "Stale",
    "Stalled",
    "Stats",
    "Step",
    "StepFailed",
    "Store",
    "StoreReport",
    "StoreServer",
    "SystemRefused",
    "Tables",
    "TablesOptions",
    "Tier",
    "TierReport",
    "TimedOut",
    "TooLarge",
    "Transfer",
    "TransferType",
    "View",
    "Wait",
    "Worker",
    "check_store",
    "hand_over_group",
    "inspect_store",
    "lay_out",
    "list_groups",
    "list_stores",
    "load_report",
    "read_model",
    "remove_group",
    "remove_store",
]
