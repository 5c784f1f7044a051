/* SPDX-License-Identifier: Apache-2.0 */
/* The calls for a rank that runs in an event loop. */
#include "workers/worker.h"

enum kvshm_status kvshm_worker_fd(struct kvshm_worker *worker, int *fd)
{
    if (!worker || !fd)
        return KVS_FAIL_NULL("worker or fd");
    return kvs_worker_explain(
        worker, kvs_alarm_open(&worker->alarm, &worker->link.segment, KVS_ALARM_RANK, fd));
}

enum kvshm_status kvshm_worker_poll(struct kvshm_worker *worker)
{
    int fd;
    enum kvshm_status status = kvshm_worker_fd(worker, &fd);

    if (status)
        return status;

    if (kvs_alarm_renew(&worker->alarm))
        kvs_link_restart_leader_timeout(&worker->link);
    kvs_link_arm(&worker->link);
    return kvs_worker_explain(worker, kvs_link_check_leader(&worker->link));
}
