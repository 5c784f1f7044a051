# SPDX-License-Identifier: Apache-2.0
"""A scheduler with a fault, which shows that the tests would notice wrong KV."""

from vllm.v1.core.sched.async_scheduler import AsyncScheduler


class Scheduler(AsyncScheduler):
    """In the cache group that a request names, its oldest block is that of the request before."""

    def schedule(self, *args, **kwargs):
        step = super().schedule(*args, **kwargs)
        for request in step.scheduled_new_reqs:
            if options := request.sampling_params.extra_args:
                group = options["wrong_group"]
                row = request.block_ids[group]
                cell = next(cell for cell, block in enumerate(row) if block)
                row[cell] = self.previous_rows[group][cell]
            self.previous_rows = request.block_ids
        return step
