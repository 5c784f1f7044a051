# SPDX-License-Identifier: Apache-2.0
"""Starting, watching and stopping a group's processes."""

import os
from collections.abc import Sequence
from ctypes import POINTER, Array, byref, c_char_p, c_void_p
from dataclasses import dataclass

from . import _structs as c
from ._library import Handle, lib, make, milliseconds, read, text, unsigned, wait
from .errors import Error, Invalid, TimedOut, Wait

THE_LEADER = -1
THE_RELAY = -2
NOBODY = -3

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


def _argv(command: Command) -> "Array[c_char_p]":
    if isinstance(command, str):
        raise Invalid("a command is a list of its program and its arguments, not a string")
    return (c_char_p * (len(command) + 1))(*(text("a command", os.fspath(w)) for w in command))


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
        super().__init__()
        self.restarted: list[Exit] = []  # the failures that wait() has seen a restart for
        self.hand_overs = 0  # likewise
        opts = make(
            c.LaunchOpts,
            n_ranks=n_ranks,
            name=name,
            rank_argv=_argv(rank_command),
            leader_argv=None if leader_command is None else _argv(leader_command),
            grace_ms=milliseconds(grace_s),
            restarts=restarts,
        )
        lib.kvshm_launch_start(byref(opts), byref(self._pointer))
        self.name: str = lib.kvshm_launch_name(self._pointer).decode()

    def _destroy(self, pointer: c_void_p) -> None:
        lib.kvshm_launch_close(pointer)

    def signal(self, signo: int) -> None:
        pointer, signo = self._open, unsigned("signo", signo, 31)
        try:
            lib.kvshm_launch_signal(pointer, signo)
        except Error as error:  # the call leaves no message
            raise type(error)(f'cannot send signal {signo} to group "{self.name}"') from None

    def wait(self, timeout: float) -> Exit:
        """Until all members are gone. The timeout may be math.inf."""
        outcome = POINTER(c.Exit)()

        def wait_once(timeout_ms: int) -> None:
            try:
                lib.kvshm_launch_wait(self._open, timeout_ms, byref(outcome))
            except Wait as error:
                if outcome.contents.status:
                    self.restarted.append(read(Exit, outcome.contents))
                else:
                    self.hand_overs += 1
                raise TimedOut(error) from None

        wait(timeout, wait_once)
        return read(Exit, outcome.contents)
