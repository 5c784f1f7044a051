# SPDX-License-Identifier: Apache-2.0
"""Subclasses of vLLM's synchronous and asynchronous schedulers that use kvshm's manager."""

from typing import Any
from unittest.mock import patch

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched import scheduler as stock
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import RequestStatus

from .config import check_options, name_of, pool_of, refuse
from .manager import Manager

logger = init_logger("vllm.kvshm")


class SyncScheduler(stock.Scheduler):
    """vLLM's synchronous scheduler, with a Manager in place of its KVCacheManager."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        def make_manager(kv_cache_config: Any, **options: Any) -> Manager:
            if self.prefix_replay_tokens:
                raise refuse("models that replay part of each hit")
            return Manager(
                pool_of(vllm_config, kv_cache_config, options["hash_block_size"]),
                name_of(vllm_config),
                vllm_config.max_concurrent_batches,
                [group.kv_cache_spec for group in kv_cache_config.kv_cache_groups],
                options["scheduler_block_size"],
                options["log_stats"],
            )

        check_options(vllm_config)
        # vLLM has no setting for its manager class, so replace the name during construction.
        with patch.object(stock, "KVCacheManager", make_manager):
            super().__init__(vllm_config, *args, **kwargs)
        logger.info("The KV cache is kvshm's; see: kvshm top %s", self.kv_cache_manager.leader.name)

    def add_request(self, request: Any) -> None:
        """Queue a request as vLLM does, and let the leader know of it."""
        is_new = request.request_id not in self.requests
        super().add_request(request)
        if is_new:
            self.kv_cache_manager.arrive(request)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        """Tell the leader that a step has run, and take its output as vLLM does."""
        if scheduler_output.total_num_scheduled_tokens:
            self.kv_cache_manager.leader.step_ran()
        return super().update_from_output(scheduler_output, model_runner_output)

    def _update_request_as_session(self, session: Any, update: Any) -> None:
        """Append a streaming session's next input, which replaces its last sampled token."""
        n_kept = session.num_tokens - 1
        n_tokens = n_kept + len(update.prompt_token_ids or ())
        if n_tokens < self.max_model_len:
            super()._update_request_as_session(session, update)
            self.kv_cache_manager.rewrite(session, n_kept)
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
        self.kv_cache_manager.leader.close()


class Scheduler(SyncScheduler, AsyncScheduler):
    """The class to name in `--scheduler-cls`. It takes the arguments of vLLM's scheduler.

    vLLM uses a custom class whether or not asynchronous scheduling is on. So this class reads that
    setting itself, and constructs a SyncScheduler when it is off.

    Raises:
        Invalid: The configuration uses a feature that the plug-in does not support.
    """

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        if vllm_config.scheduler_config.async_scheduling:
            return super().__new__(cls)
        return SyncScheduler(vllm_config, *args, **kwargs)
