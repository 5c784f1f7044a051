/* SPDX-License-Identifier: Apache-2.0 */
/* Lets a replay's stages take each step in turn, with a futex for each rank. */
#include "src/cli/replay/pipeline.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum kvshm_status replay_await_input(const struct replay_job *job, struct kvshm_worker *worker,
                                     uint64_t step)
{
    const struct kvshm_worker_info *info = kvshm_worker_get(worker);
    const struct timespec between_checks = {.tv_nsec = 10000000};
    enum kvshm_status status = KVSHM_OK;

    if (info->rank % job->host_ranks < info->stage_ranks)
        return KVSHM_OK;

    _Atomic uint32_t *passed = &job->progress->passed[info->rank - info->stage_ranks];
    for (uint32_t seen; !status && (int32_t)((seen = *passed) - (uint32_t)step) < 0;)
        if (syscall(SYS_futex, passed, FUTEX_WAIT, seen, &between_checks) != 0)
            status = kvshm_worker_check_step(worker);
    return status;
}

void replay_pass_output(const struct replay_job *job, const struct kvshm_worker *worker,
                        uint64_t step)
{
    const struct kvshm_worker_info *info = kvshm_worker_get(worker);

    if (info->stage + 1 == info->n_stages)
        return;
    job->progress->passed[info->rank] = (uint32_t)step;
    syscall(SYS_futex, &job->progress->passed[info->rank], FUTEX_WAKE, 1);
}
