# SPDX-License-Identifier: Apache-2.0
"""Subclasses of vLLM's synchronous and asynchronous schedulers that use kvshm's manager."""

import time
from typing import Any
from weakref import WeakSet

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched import scheduler as stock
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import RequestStatus

from .config import check_options
from .manager import Manager
from .watch import Watch

logger = init_logger("vllm.kvshm")


class SyncScheduler(stock.Scheduler):
    """vLLM's synchronous scheduler, with a Manager in place of its KVCacheManager."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        check_options(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)
        # vLLM holds freed blocks back only for a consumer, but a producer can load too.
        self.defer_block_free = bool(self.connector) and vllm_config.max_concurrent_batches > 1
        # kvshm caches a shared prefix's state only at a block's end, so a step need not end sooner.
        self.mamba_shared_prefix_checkpoint = False
        self._failed_loads: set[str] = set()
        self._restarted: WeakSet[Any] = WeakSet()  # Sessions that have lost their blocks.
        self.watch = Watch(vllm_config)
        # vLLM has no setting for its manager's class, so its own is made first, and then dropped.
        self.kv_cache_manager = Manager(self)
        if self.connector:
            self.connector.bind_kv_cache_manager(self.kv_cache_manager)
        self.watch.start(self.kv_cache_manager.leader.name)
        logger.info("The KV cache is kvshm's; see: kvshm top %s", self.kv_cache_manager.leader.name)

    def add_request(self, request: Any) -> None:
        """Queue a request as vLLM does, and let the leader know of it."""
        is_new = request.request_id not in self.requests
        super().add_request(request)
        if is_new:
            self.kv_cache_manager.arrive(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """Schedule as vLLM does, and add the leader's number of the step for the workers."""
        output = super().schedule(*args, **kwargs)
        output.kvshm_step = self.kv_cache_manager.step
        # The V1 runner forgets where a request's Mamba state was only on this signal.
        for new in output.scheduled_new_reqs if self._restarted else ():
            if (session := self.requests[new.req_id]) in self._restarted:
                self._restarted.remove(session)
                output.preempted_req_ids.add(new.req_id)
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        """Tell the leader that a step has run, and take its output as vLLM does."""
        transfers = model_runner_output.kv_connector_output
        invalid_blocks = transfers.invalid_block_ids if transfers else set()
        self._failed_loads = self.kv_cache_manager.step_ran(invalid_blocks)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _inflight_prefill_reserved_blocks(self) -> int:
        """Return 0, because the leader itself keeps the blocks that admitted prompts will need."""
        return 0

    def _handle_invalid_blocks(self, *args: Any) -> set[str]:
        """Preempt the running requests whose load has failed, and have them load nothing more.

        vLLM would compute them again in place, but a step in flight may have gone on from there.
        """
        # vLLM looks in the tables, from which the commit may have taken a window's blocks.
        failed: set[str] = super()._handle_invalid_blocks(*args) | self._failed_loads
        if self.recompute_kv_load_failures:
            for request in [request for request in self.running if request.request_id in failed]:
                request.skip_reading_prefix_cache = True
                self.running.remove(request)
                self.prev_step_scheduled_req_ids.discard(request.request_id)
                self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        return failed

    def _update_request_as_session(self, session: Any, update: Any) -> None:
        """Append a streaming session's next input, which replaces its last sampled token."""
        n_kept = session.num_tokens - 1
        n_tokens = n_kept + len(update.prompt_token_ids or ())
        if n_tokens < self.max_model_len:
            self.kv_cache_manager.tell_output(session)
            super()._update_request_as_session(session, update)
            # With a drafter, the last hashes that vLLM keeps also cover the replaced token.
            n_hashed = max(n_kept - self.num_hash_lookahead_tokens, 0)
            del session.block_hashes[n_hashed // self.hash_block_size :]
            session.update_block_hashes()
            self.kv_cache_manager.rewrite(session, n_kept)
            if not session.num_computed_tokens:
                self._restarted.add(session)
                self.reset_preempted_req_ids.add(session.request_id)  # A connector ends its saves.
        else:  # vLLM checks the length of each input, but not their sum.
            self._fail(
                session,
                f"The session has {n_tokens} tokens, which leaves no room for output within the "
                f"maximum model length of {self.max_model_len}.",
            )

    def _fail(self, request: Any, message: str) -> None:
        """End a waiting request with an error, through vLLM's path for an invalid grammar."""
        if request.status == RequestStatus.WAITING_FOR_STREAMING_REQ:
            self.num_waiting_for_streaming_input -= 1
        request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        request.structured_output_request = None
        self.grammar_compile_error_reqs[request.request_id] = RequestError(
            code="validation_error", message=message
        )

    def shutdown(self) -> None:
        """Shut down as vLLM does, and then remove the pool's shared memory."""
        super().shutdown()
        self.kv_cache_manager.close()


class Scheduler(SyncScheduler, AsyncScheduler):
    """The class to name in `--scheduler-cls`. It takes the arguments of vLLM's scheduler.

    vLLM uses a custom class whether or not asynchronous scheduling is on. So this class reads that
    setting itself, and constructs a SyncScheduler when it is off. For a model without a KV cache,
    it constructs vLLM's own scheduler.

    Raises:
        Invalid: The configuration uses a feature that the plug-in does not support.
    """

    def __new__(cls, vllm_config: Any, kv_cache_config: Any, *args: Any, **kwargs: Any) -> Any:
        overlaps = vllm_config.scheduler_config.async_scheduling
        if not kv_cache_config.kv_cache_groups:
            other = AsyncScheduler if overlaps else stock.Scheduler
        elif overlaps:
            return super().__new__(cls)
        else:
            other = SyncScheduler
        return other(vllm_config, kv_cache_config, *args, **kwargs)
