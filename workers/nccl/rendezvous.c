/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/nccl/rendezvous.h"

#include <stdlib.h>
#include <string.h>

#include "shm/health.h"
#include "shm/liveness.h"
#include "shm/recovery.h"
#include "src/base/error.h"

static uint32_t n_ranks(const struct kvs_rendezvous *rendezvous)
{
    return rendezvous->segment->params.n_ranks;
}

static struct kvs_rank *own_part(const struct kvs_rendezvous *rendezvous)
{
    return kvs_segment_rank(rendezvous->segment, 0);
}

static const struct kvs_rank *peer(const struct kvs_rendezvous *rendezvous, uint32_t r)
{
    return kvs_segment_rank(rendezvous->peers, r);
}

static const struct kvs_rank *first_peer(const struct kvs_rendezvous *rendezvous)
{
    return peer(rendezvous, rendezvous->stage.first_rank);
}

enum kvshm_status kvs_rendezvous_map(struct kvs_rendezvous *rendezvous)
{
    if (rendezvous->peers)
        return KVSHM_OK;

    struct kvs_segment *peers = malloc(sizeof(*peers));
    if (!peers)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    *peers = *rendezvous->segment;

    enum kvshm_status status = kvs_segment_map_peers(peers);
    if (status)
        free(peers);
    else
        rendezvous->peers = peers;
    return status;
}

void kvs_rendezvous_close(struct kvs_rendezvous *rendezvous)
{
    if (rendezvous->peers)
        kvs_object_unmap(&rendezvous->peers->sync);
    free(rendezvous->peers);
}

void kvs_rendezvous_set_failure(struct kvs_rendezvous *rendezvous, enum kvshm_status status)
{
    atomic_store(&own_part(rendezvous)->comm_failure, status);
}

void kvs_rendezvous_request(struct kvs_rendezvous *rendezvous)
{
    uint32_t next_round = atomic_load(&first_peer(rendezvous)->comm_round) + 1;

    rendezvous->round = kvs_max(rendezvous->round, next_round);
    atomic_store(&own_part(rendezvous)->comm_request, rendezvous->round);
}

void kvs_rendezvous_abandon(struct kvs_rendezvous *rendezvous)
{
    atomic_store(&own_part(rendezvous)->comm_request, rendezvous->round + 1);
}

/* The first rank of the stage that has not requested our round, or the stage's end. */
static uint32_t first_late_rank(const struct kvs_rendezvous *rendezvous)
{
    uint32_t r = rendezvous->stage.first_rank;

    while (r < rendezvous->stage.end_rank &&
           atomic_load(&peer(rendezvous, r)->comm_request) == rendezvous->round)
        r++;
    return r;
}

bool kvs_rendezvous_needs_id(const struct kvs_rendezvous *rendezvous)
{
    return kvs_rendezvous_rank(rendezvous) == 0 &&
           first_late_rank(rendezvous) == rendezvous->stage.end_rank;
}

void kvs_rendezvous_publish_id(struct kvs_rendezvous *rendezvous, const struct kvs_nccl_id *id)
{
    memcpy(own_part(rendezvous)->comm_id, id, sizeof(*id));
    atomic_store(&own_part(rendezvous)->comm_round, rendezvous->round);
}

/* The id cannot change during the copy: rank 0 makes no other until we request a later round. */
bool kvs_rendezvous_get_id(const struct kvs_rendezvous *rendezvous, struct kvs_nccl_id *id)
{
    if (atomic_load(&first_peer(rendezvous)->comm_round) != rendezvous->round)
        return false;
    memcpy(id, first_peer(rendezvous)->comm_id, sizeof(*id));
    return true;
}

enum kvshm_status kvs_rendezvous_check_failures(const struct kvs_rendezvous *rendezvous)
{
    for (uint32_t r = 0; r < n_ranks(rendezvous); r++) {
        uint32_t failure = atomic_load(&peer(rendezvous, r)->comm_failure);

        if (failure) {
            kvs_set_error("has failed to make its own");
            kvs_health_blame(rendezvous->peers, r);
            return failure == KVSHM_INVALID ? KVSHM_INVALID : KVSHM_DEVICE;
        }
    }
    return KVSHM_OK;
}

void kvs_rendezvous_blame_late_rank(const struct kvs_rendezvous *rendezvous)
{
    uint32_t r = first_late_rank(rendezvous);

    kvs_set_error("has not joined the communicator");
    kvs_health_blame(rendezvous->peers,
                     r < rendezvous->stage.end_rank ? r : rendezvous->stage.first_rank);
}

bool kvs_rendezvous_all_live(const struct kvs_rendezvous *rendezvous)
{
    return kvs_health_first_dead(rendezvous->peers, true) == n_ranks(rendezvous);
}

bool kvs_rendezvous_find_dead(const struct kvs_rendezvous *rendezvous,
                              const struct kvs_step_cursor *cursor, bool has_id)
{
    for (uint32_t r = 0; r < n_ranks(rendezvous); r++) {
        const struct kvs_rank *rank = peer(rendezvous, r);
        uint32_t phase = atomic_load(&rank->phase);

        if (phase == KVS_PHASE_ABSENT || kvs_liveness_is_held(rendezvous->peers->sync_fd, r))
            continue;
        if (phase == KVS_PHASE_DETACHED && atomic_load(&rank->done) >= cursor->taken &&
            (r < rendezvous->stage.first_rank || r >= rendezvous->stage.end_rank ||
             (has_id && atomic_load(&rank->comm_request) == rendezvous->round)))
            continue;
        kvs_health_report_dead(rendezvous->peers, r);
        return true;
    }
    return false;
}

bool kvs_rendezvous_find_dropout(const struct kvs_rendezvous *rendezvous,
                                 const struct kvs_step_cursor *cursor)
{
    const struct kvs_segment *peers = rendezvous->peers;

    if (!kvs_cursor_is_in_step(cursor))
        return false;
    for (uint32_t r = 0; r < n_ranks(rendezvous); r++) {
        const struct kvs_rank *rank = peer(rendezvous, r);
        uint64_t failed_step = atomic_load(&rank->failed_step);

        if (kvs_recovery_is_replacement(peers->header, rank, r)) {
            kvs_health_report_dead(peers, r);
            return true;
        }
        if (failed_step > cursor->done) {
            kvs_set_error("failed step %" PRIu64, failed_step);
            kvs_health_blame(peers, r);
            return true;
        }
    }
    return false;
}

bool kvs_rendezvous_find_later_request(const struct kvs_rendezvous *rendezvous,
                                       const struct kvs_step_cursor *cursor)
{
    for (uint32_t r = rendezvous->stage.first_rank; r < rendezvous->stage.end_rank; r++) {
        if (atomic_load(&peer(rendezvous, r)->comm_request) <= rendezvous->round)
            continue;
        /* The cause of the request makes a better message, if it can be found. */
        if (!kvs_rendezvous_find_dropout(rendezvous, cursor)) {
            kvs_set_error("wants a new communicator");
            kvs_health_blame(rendezvous->peers, r);
        }
        return true;
    }
    return false;
}
