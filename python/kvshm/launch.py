# SPDX-License-Identifier: Apache-2.0
"""Start, supervise and stop the processes of a worker group."""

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
"""Stands for the leader where a rank number is expected."""
THE_RELAY: int = lib.KVSHM_THE_RELAY
"""Stands for the relay between hosts where a rank number is expected."""
NOBODY: int = lib.KVSHM_NOBODY
"""The value of `Report.culprit` when no process is to blame."""

Command = Sequence[str | os.PathLike[str]]


@dataclass(frozen=True, slots=True)
class Exit:
    """How a launched worker group ended, or how one of its processes failed."""

    status: int
    """The first failed process's exit code, or 128 plus its signal. It is 0 if none failed."""
    signo: int
    """The signal that killed that process, or 0."""
    rank: int
    """That process's rank, or `THE_LEADER` or `THE_RELAY`."""
    pid: int
    """That process's id."""
    overdue: int
    """1 if any process outlasted a grace period, even if none failed."""
    restarts: int
    """The number of restarts so far. A failure that led to one does not count as the first."""
    has_remains: int
    """1 if the worker group crashed and its shared memory was left for inspection."""
    has_stalled: int
    """1 if the launcher killed the process because the worker group had stalled."""


def _argv(command: Command) -> CData:
    """Return the command as a NULL-terminated `char *[]` that keeps its strings alive."""
    if isinstance(command, str):
        raise Invalid("a command is a list of its program and its arguments, not a string")
    words = [text("a command", os.fspath(word)) for word in command]
    return keeping_alive(ffi.new("char *[]", [*words, ffi.NULL]), words)


class Launch(Handle):
    """Starts and supervises the processes of a worker group, as `kvshm run` does.

    It forks a supervisor, so create it before loading a model or initialising CUDA. Closing it
    stops any process that still runs.

    Args:
        rank_command: The program and arguments of each rank, as a list.
        n_ranks: The number of ranks to start.
        leader_command: The program and arguments of the leader. Without it, rank 0 or the calling
            process must lead.
        name: The worker group's name. The default is a new, unique name.
        grace_s: Seconds that processes get in each stage of stopping. The default is 2.
        restarts: How many times a failed process is started again.

    Raises:
        Invalid: A program cannot be run.
        Busy: Another launcher or a live worker group has the name.
    """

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
        self.restarted: list[Exit] = []
        """The failures that led to a restart, as far as `wait` has seen them."""
        self.hand_overs: int = 0
        """The number of leader hand-overs that `wait` has seen."""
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
        """The worker group's name."""

    def _destroy(self, pointer: CData) -> None:
        lib.kvshm_launch_close(pointer)

    def signal(self, signo: int) -> None:
        """Send a signal to the worker group.

        SIGHUP, SIGINT, SIGQUIT and SIGTERM stop the worker group, beginning with the leader. Any
        other signal goes to all of its processes at once.

        Args:
            signo: The signal's number.

        Raises:
            Closed: The worker group has already ended.
        """
        pointer, signo = self._open, unsigned("signo", signo, 31)
        try:
            lib.kvshm_launch_signal(pointer, signo)
        except Error as error:  # The C function is signal-safe, so it sets no message.
            raise type(error)(f'cannot send signal {signo} to group "{self.name}"') from None

    def wait(self, timeout: float) -> Exit:
        """Wait until all processes and their descendants have exited, and return the outcome.

        Args:
            timeout: Seconds to wait.
        """
        outcome = ffi.new("struct kvshm_exit **")

        def wait_once(timeout_ms: int) -> None:
            try:
                lib.kvshm_launch_wait(self._open, timeout_ms, outcome)
            except Wait as error:  # A process is being restarted, or the leader has handed over.
                if outcome[0].status:
                    self.restarted.append(read(Exit, outcome[0]))
                else:
                    self.hand_overs += 1
                raise TimedOut(error) from None

        wait(timeout, wait_once)
        return read(Exit, outcome[0])
