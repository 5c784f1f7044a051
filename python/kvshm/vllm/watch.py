# SPDX-License-Identifier: Apache-2.0
"""Have vLLM's workers show their progress in the worker group, so that a hung one is named."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.v1.engine.core import EngineCore

from ..errors import Error
from ..inspector import Beacon, Beat, Inspector

logger = init_logger("vllm.kvshm")

# The calls that the engine makes on its workers for each step, and gives up on after a timeout.
_PHASES = ("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch")
# The functions that run any call on a worker, in a process of its own and in the engine's.
_DISPATCHERS = {"_execute_worker_rpc", "run_method"}
_COLLECTIVES = (
    "torch.distributed",
    "vllm.distributed.device_communicators",
    "vllm.distributed.parallel_state",
)


class Watch:
    """The engine's side. Construct it within the scheduler's constructor.

    Pass `n_beacons` and `stall_ms` to the leader, and then call `start`.

    Args:
        config: The VllmConfig.
    """

    def __init__(self, config: Any) -> None:
        parallel = config.parallel_config
        # A worker on another host could not reach the group, and need not have kvshm installed.
        is_local = (
            parallel.distributed_executor_backend in ("uni", "mp")
            and parallel.nnodes_within_dp == 1
        )
        self._executor = _find_executor() if is_local else None
        self.n_beacons: int = parallel.world_size if self._executor else 0
        # Half of vLLM's limit leaves probes the time to see a stall before vLLM gives up.
        half_ms = min(envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS * 500, 0xFFFFFFFF)
        self.stall_ms: int = 0 if os.environ.get("KVSHM_STALL_MS") else half_ms

    def start(self, name: str) -> None:
        """Have every worker open its beacon in the worker group of that name."""
        with Inspector(name) as inspector:
            report = inspector.report()
        if self._executor and report.ranks:
            beat_s = min(report.stall_ms / 8000, 1)
            self._executor.collective_rpc(_report_to, args=(name, beat_s))


def _find_executor() -> Any:
    """Return the executor of the engine that is being constructed, which it gives no scheduler."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is EngineCore.__init__.__code__:
            return frame.f_locals["self"].model_executor
    return None


def _report_to(worker: Any, name: str, beat_s: float) -> None:
    """Run in each worker, on the thread that runs its steps."""
    try:
        _Reporter(Beacon(name, worker.global_rank), beat_s).wrap(worker)
    except Error as error:
        logger.warning("kvshm cannot show this worker's progress: %s", error)


class _Reporter:
    """A worker's side. The worker's thread shows its phases, and a second thread beats."""

    def __init__(self, beacon: Beacon, beat_s: float) -> None:
        self._beacon = beacon
        self._step = 0
        self._done = 0
        self._is_in_phase = False
        self._worker_thread = threading.get_ident()
        self._stopping = threading.Event()
        self._beater = threading.Thread(
            target=self._beat, args=(beat_s,), name="kvshm-beacon", daemon=True
        )
        beacon.beat()
        self._beater.start()

    def wrap(self, worker: Any) -> None:
        """Shadow the worker's methods. The second thread must not keep the worker alive."""
        phases = [phase for phase in _PHASES if hasattr(worker, phase)]
        for phase in phases:
            setattr(worker, phase, self._showing(phase, getattr(worker, phase)))

        def shutdown() -> None:
            for method in (*phases, "shutdown"):
                delattr(worker, method)
            self._stopping.set()
            self._beater.join()
            self._beacon.close()
            worker.shutdown()

        worker.shutdown = shutdown

    def _showing(self, phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        begins_step = phase == "execute_model"

        def call(*args: Any, **kwargs: Any) -> Any:
            if begins_step:
                # A worker's own warm-up steps have no number.
                self._done, self._step = self._step, getattr(args[0], "kvshm_step", self._step)
            self._is_in_phase = True
            self._beacon.enter(self._step, phase)
            try:
                output = method(*args, **kwargs)
                # For a step that has tokens, None asks for sample_tokens().
                if not (begins_step and output is None and args[0].total_num_scheduled_tokens):
                    self._done = self._step
                return output
            finally:
                self._beacon.leave(self._done)
                self._is_in_phase = False

        return call

    def _beat(self, beat_s: float) -> None:
        while not self._stopping.wait(beat_s):
            self._beacon.beat(self._observe())

    def _observe(self) -> Beat:
        """Tell from the worker's stack what it is doing, which costs its steps nothing."""
        top = sys._current_frames().get(self._worker_thread)
        frames = [frame for frame, _ in traceback.walk_stack(top)] if top else []
        if self._is_in_phase:
            modules = (frame.f_globals.get("__name__", "") for frame in frames)
            waits = any(module.startswith(_COLLECTIVES) for module in modules)
            return Beat.WAITS if waits else Beat.PLAIN
        # Any other call, as to load weights, has no limit. Waiting for a step's output has one.
        functions = {frame.f_code.co_name for frame in frames}
        is_busy = functions & _DISPATCHERS and not functions & {"handle_output", "get_output"}
        return Beat.BUSY if is_busy else Beat.PLAIN
