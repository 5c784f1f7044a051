/* SPDX-License-Identifier: Apache-2.0 */
/*
 * kvshm_group_hand_over(): asks a worker group's supervisor to replace the leader. The request is a
 * word in the sync object, which src/launch/watch.c polls.
 */
#include <kvshm/inspect.h>

#include "shm/health.h"
#include "shm/liveness.h"
#include "shm/name_reservation.h"
#include "shm/recovery.h"
#include "src/base/error.h"

static enum kvshm_status request_hand_over(const struct kvs_segment *segment)
{
    const struct kvs_header *header = segment->header;
    uint32_t term = kvs_header_term(header);

    if (atomic_load(&header->closed))
        return KVS_FAIL(KVSHM_CLOSED, "its leader has closed it");
    if (kvs_segment_is_handing_over(segment))
        return KVSHM_OK;
    if (!kvs_liveness_is_held(segment->fd, KVS_LOCK_LEADER))
        return KVS_FAIL(KVSHM_PEER_DEAD, "its leader is dead");
    if (!kvs_name_is_reserved_for_successor(segment->name.text))
        return KVS_FAIL(KVSHM_INVALID,
                        "no launcher would start a successor: that takes kvshm run with --leader, "
                        "on one host");
    if (kvs_recovery_is_running(atomic_load(&header->recovery_generation)))
        return KVS_FAIL(KVSHM_WAIT, "it is in the middle of a restart");

    enum kvshm_status status = kvs_health_check_hand_over(segment);
    if (!status && !atomic_load(&header->reserved))
        status = KVS_FAIL(KVSHM_WAIT, "it has no pool yet");
    if (!status)
        atomic_store(&kvs_segment_requests(segment)->hand_over, term);
    return status;
}

enum kvshm_status kvshm_group_hand_over(const char *name)
{
    struct kvs_segment segment = {.fd = -1, .sync_fd = -1};

    if (!name)
        return KVS_FAIL_NULL("name");

    enum kvshm_status status = kvs_name_choose(name, &segment.name);
    if (!status)
        status = kvs_segment_open(&segment, true);
    if (!status)
        status = request_hand_over(&segment);
    kvs_segment_close(&segment);
    if (status)
        kvs_set_error("cannot hand over group \"%.64s\": %s", name, kvshm_last_error());
    return status;
}
