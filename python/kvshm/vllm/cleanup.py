# SPDX-License-Identifier: Apache-2.0
"""Remove the worker groups of the engines that vLLM stops, from the process that stops them.

With the default --shutdown-timeout of 0, vLLM sends an engine SIGKILL right after SIGTERM, so the
engine cannot do that itself. The group of an engine that has crashed stays, to be inspected.
"""

import contextlib
import functools
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from vllm.v1.engine import utils

from ..errors import Busy, Error
from ..inspector import Inspector, list_groups, remove_group

_EXIT_S = 10
"""How long killed processes get to exit. They can take seconds to unmap a GPU's memory."""


def _groups_led_by(engines: Sequence[BaseProcess]) -> list[str]:
    # vLLM learns of a crash from the sentinel, which can be ready before the leader's lock is free.
    pids = {
        engine.pid for engine in engines if engine.is_alive() and not wait([engine.sentinel], 0)
    }
    groups = []
    for name in list_groups():
        with contextlib.suppress(Error), Inspector(name) as inspector:
            report = inspector.report()
            if report.leader_is_alive and report.leader_pid in pids:
                groups.append(name)
    return groups


def _remove(name: str, deadline: float) -> None:
    """Remove the group once its members are gone. One that lives on is never removed."""
    while time.monotonic() < deadline:
        try:
            return remove_group(name)
        except Busy:
            time.sleep(0.01)


@functools.cache
def install() -> None:
    """Extend the function with which this process stops its engines."""
    stop = utils.shutdown

    def stop_and_remove(engines: Sequence[BaseProcess], *args: Any, **kwargs: Any) -> None:
        groups = []
        with contextlib.suppress(Error):
            groups = _groups_led_by(engines)
        stop(engines, *args, **kwargs)
        deadline = time.monotonic() + _EXIT_S
        for name in groups:
            with contextlib.suppress(Error):
                _remove(name, deadline)

    utils.shutdown = stop_and_remove
