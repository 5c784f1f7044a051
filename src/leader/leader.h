/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A leader is a set of parts. Each has its own struct and its own folder, and calls only the
 * parts below it:
 *
 *   step/      the open plan and the steps in flight
 *   store/     loading from the store and saving to it
 *   transfer/  the open transfers, and the engine's own connector
 *   seq/       the sequences and their rows
 *   peers/     the ranks, the message ring and the inspectors
 *
 * Only the files of this folder see the whole. They create and close it, recover it, and hold the
 * public calls, which check their arguments and pass them on to a part.
 */
#ifndef KVS_LEADER_LEADER_H
#define KVS_LEADER_LEADER_H

#include <kvshm/leader.h>

#include "src/leader/event_writer.h"
#include "src/leader/step/steps.h"
#include "src/leader/tape_writer.h"

/* Which weights the cache is for. Only identity.c changes it. */
struct kvs_identity {
    struct kvs_model model;
    uint32_t id_bytes;
    bool is_stated;   /* by this leader, which otherwise takes the id that its ranks state */
    bool ranks_agree; /* that was checked after the last recovery, or after the start */
};

/* Only recover.c changes it. */
struct kvs_recovery {
    bool is_running;
    bool has_adopted; /* and has yet to clear away what the earlier leader left in the ring */
    uint32_t leader_restarts;
    uint32_t rank_restarts;
};

struct kvshm_leader {
    struct kvs_changes changes;
    struct kvs_recovery recovery;
    struct kvs_seqs seqs;
    struct kvs_steps steps;
    struct kvs_ranks ranks;
    struct kvs_mail mail;
    struct kvs_identity identity;
    struct kvs_tickets tickets;
    struct kvs_store_link store;
    struct kvs_event_writer event_writer;
    struct kvs_tape_writer tape_writer;
    struct kvs_segment segment;
    struct kvs_cache cache;
    struct kvshm_stats stats; /* the last snapshot */
    void *arrays;             /* one allocation, for all of the parts' arrays of a fixed size */
};

static inline bool kvs_leader_has_pool(const struct kvshm_leader *leader)
{
    return leader->steps.plan;
}

/* Most public calls start with this check, or with the next. */
static inline enum kvshm_status kvs_leader_check(const struct kvshm_leader *leader)
{
    if (!leader)
        return KVS_FAIL(KVSHM_INVALID, "the leader is NULL");
    if (!kvs_leader_has_pool(leader))
        return KVS_FAIL(KVSHM_INVALID, "group \"%s\" has no pool yet: call kvshm_leader_reserve",
                        leader->segment.name.text);
    return KVSHM_OK;
}

static inline enum kvshm_status kvs_leader_find(const struct kvshm_leader *leader, kvshm_seq handle,
                                                struct kvs_seq **seq)
{
    enum kvshm_status status = kvs_leader_check(leader);

    return status ? status : kvs_seq_find(&leader->seqs, handle, seq);
}

/* KVS_CHANGING for a public call, whose leader may be NULL. */
#define KVS_LEADER_CHANGING(leader) KVS_CHANGING((leader) ? &(leader)->changes : NULL)

#endif
