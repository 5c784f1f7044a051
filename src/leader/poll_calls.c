/* SPDX-License-Identifier: Apache-2.0 */
/* The public calls for a leader that runs in an event loop. */
#include "src/leader/leader.h"
#include "src/leader/seq/expiry.h"
#include "src/leader/store/progress.h"
#include "src/leader/transfer/reports.h"

enum kvshm_status kvshm_leader_fd(struct kvshm_leader *leader, int *fd)
{
    if (!leader || !fd)
        return KVS_FAIL_NULL("leader or fd");
    return kvs_alarm_open(&leader->ranks.alarm, &leader->segment, KVS_ALARM_LEADER, fd);
}

enum kvshm_status kvshm_leader_poll(struct kvshm_leader *leader)
{
    int fd;
    enum kvshm_status status = kvshm_leader_fd(leader, &fd);

    if (status)
        return status;
    kvs_ranks_arm(&leader->ranks);
    kvs_mail_erase(&leader->mail);
    kvs_expire_retention(&leader->cache, &leader->changes);

    /* The engine knows of the death, and kvshm_leader_wait_ranks() reports any further trouble. */
    if (leader->recovery.is_running)
        return KVSHM_OK;
    status = kvs_reports_collect(&leader->tickets);
    kvs_store_advance(&leader->store);
    return status ? status : kvs_ranks_check_health(&leader->ranks);
}
