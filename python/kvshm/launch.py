# SPDX-License-Identifier: Apache-2.0
"""Starting, watching and stopping a group's processes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ._library import (
    CData,
    Handle,
    ffi,
    keeping_alive,
    lib,
    make,
    milliseconds,
    read,
    read_text,
    text,
    unsigned,
    wait,
)
from .errors import Error, Invalid, TimedOut, Wait

THE_LEADER: int = lib.KVSHM_THE_LEADER
THE_RELAY: int = lib.KVSHM_THE_RELAY
NOBODY: int = lib.KVSHM_NOBODY

Command = Sequence[str | os.PathLike[str]]


@dataclass(frozen=True, slots=True)
class Exit:
    """struct kvshm_exit: how the first member to fail ended. The status is zero if none did."""

    status: int
    signo: int
    rank: int
    pid: int
    overdue: int
    restarts: int
    has_remains: int
    has_stalled: int


def _argv(command: Command) -> CData:
    if isinstance(command, str):
        raise Invalid("a command is a list of its program and its arguments, not a string")
    words = [text("a command", os.fspath(word)) for word in command]
    return keeping_alive(ffi.new("char *[]", [*words, ffi.NULL]), words)


class Launch(Handle):
    """As by kvshm_launch_start(3). Closing it stops whatever still runs."""

    def __init__(
        self,
        rank_command: Command,
        n_ranks: int = 1,
        *,
        leader_command: Command | None = None,
        name: str | None = None,
        grace_s: float = 0,
        restarts: int = 0,
    ) -> None:
        super().__init__("kvshm_launch")
        self.restarted: list[Exit] = []  # the failures that wait() has seen a restart for
        self.hand_overs = 0  # likewise
        opts = make(
            "kvshm_launch_opts",
            n_ranks=n_ranks,
            name=name,
            rank_argv=_argv(rank_command),
            leader_argv=None if leader_command is None else _argv(leader_command),
            grace_ms=milliseconds(grace_s),
            restarts=restarts,
        )
        lib.kvshm_launch_start(opts, self._cell)
        self.name: str = read_text(lib.kvshm_launch_name(self._open))

    def _destroy(self, pointer: CData) -> None:
        lib.kvshm_launch_close(pointer)

    def signal(self, signo: int) -> None:
        pointer, signo = self._open, unsigned("signo", signo, 31)
        try:
            lib.kvshm_launch_signal(pointer, signo)
        except Error as error:  # the call leaves no message
            raise type(error)(f'cannot send signal {signo} to group "{self.name}"') from None

    def wait(self, timeout: float) -> Exit:
        """Until all members are gone. The timeout may be math.inf."""
        outcome = ffi.new("struct kvshm_exit **")

        def wait_once(timeout_ms: int) -> None:
            try:
                lib.kvshm_launch_wait(self._open, timeout_ms, outcome)
            except Wait as error:
                if outcome[0].status:
                    self.restarted.append(read(Exit, outcome[0]))
                else:
                    self.hand_overs += 1
                raise TimedOut(error) from None

        wait(timeout, wait_once)
        return read(Exit, outcome[0])
