/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/identity.h"

#include "shm/model.h"
#include "src/leader/seq/keys.h"
#include "src/leader/transfer/connector.h"

#define NO_RANK UINT32_MAX

static void take_up(struct kvshm_leader *leader, const struct kvs_model *model)
{
    leader->identity.model = *model;
    leader->identity.id_bytes = (uint32_t)strlen(model->id);
    kvs_seqs_set_origin(&leader->seqs, model);
    kvs_store_link_expire(&leader->store);
}

void kvs_identity_invalidate(struct kvshm_leader *leader)
{
    kvs_event_writer_clear(&leader->event_writer);
    kvs_cache_invalidate(&leader->cache);
}

/* Invalidate first, so that a death in between never leaves old keys under the new model. */
static void change(struct kvshm_leader *leader, const struct kvs_model *model)
{
    KVS_CHANGING(&leader->changes);
    struct kvs_header *header = leader->segment.header;

    if (kvs_leader_has_pool(leader))
        kvs_identity_invalidate(leader);
    else if (atomic_load(&header->reserved)) /* an earlier leader's pool, not yet mapped here */
        atomic_store(&header->must_drop_cache, 1);
    kvs_model_write(&header->model, model);
    take_up(leader, model);
}

/* An id that is only learnt from the ranks may be older than an epoch that the leader has set. */
static void change_id(struct kvshm_leader *leader, const char *id)
{
    const struct kvs_model *old = &leader->identity.model;
    struct kvs_model model = {
        .epoch = old->epoch,
        .epoch_leader = old->epoch_leader,
        .has_bare_epoch = old->has_bare_epoch && !*old->id && !leader->identity.is_stated,
    };

    memcpy(model.id, id, strlen(id));
    if (strcmp(id, leader->identity.model.id) != 0)
        change(leader, &model);
}

void kvs_identity_start(struct kvshm_leader *leader, const char *id)
{
    struct kvs_model model;

    kvs_model_read(&leader->segment.header->model, &model);
    take_up(leader, &model);
    leader->identity.is_stated = id != NULL;
    if (id)
        change_id(leader, id);
}

enum kvshm_status kvs_identity_agree(struct kvshm_leader *leader)
{
    struct kvs_model agreed = leader->identity.model;
    uint32_t source = NO_RANK; /* the rank that stated it, if the leader has not */

    for (uint32_t r = 0; !leader->identity.ranks_agree && r < leader->segment.params.n_ranks; r++) {
        struct kvs_model stated;

        kvs_model_read(&kvs_segment_rank(&leader->segment, r)->model, &stated);
        if (*stated.id && !leader->identity.is_stated && source == NO_RANK) {
            agreed = stated;
            source = r;
        }
        if (!*stated.id || strcmp(stated.id, agreed.id) == 0)
            continue;
        if (source == NO_RANK)
            kvs_set_error("has model \"%s\", but the leader has \"%s\"", stated.id, agreed.id);
        else
            kvs_set_error("has model \"%s\", but rank %u has \"%s\"", stated.id, source, agreed.id);
        return kvs_ranks_blame(&leader->ranks, r, KVSHM_INVALID);
    }
    change_id(leader, agreed.id);
    leader->identity.ranks_agree = true;
    return KVSHM_OK;
}

enum kvshm_status kvshm_leader_set_model(struct kvshm_leader *leader, const char *model_id)
{
    if (!leader)
        return KVS_FAIL_NULL("leader");
    if (kvs_model_check_id(model_id))
        return KVSHM_INVALID;
    leader->identity.is_stated = true;
    change_id(leader, model_id);
    kvs_store_link_resume(&leader->store, leader->segment.header);
    return KVSHM_OK;
}

/*
 * Each leader counts its own epochs, so a successor may repeat a number for other weights. Its
 * first call therefore always takes effect, and the keys also cover which leader set the epoch.
 */
enum kvshm_status kvshm_leader_set_epoch(struct kvshm_leader *leader, uint64_t epoch)
{
    if (!leader)
        return KVS_FAIL_NULL("leader");

    struct kvs_model model = leader->identity.model;
    bool is_own = model.epoch_leader == leader->recovery.leader_restarts;
    if (is_own && epoch == model.epoch)
        return KVSHM_OK;
    if (is_own && epoch < model.epoch)
        return KVS_FAIL(KVSHM_INVALID,
                        "group \"%s\" is at epoch %" PRIu64 ", so cannot go to %" PRIu64,
                        leader->segment.name.text, model.epoch, epoch);
    model.epoch = epoch;
    model.has_bare_epoch = true;
    model.epoch_leader = leader->recovery.leader_restarts;
    change(leader, &model);
    kvs_store_link_refresh(&leader->store); /* so that readers of events see the new space */
    return KVSHM_OK;
}

/* A row in use can hold no block, for example between two chunks of chunked attention. */
static uint32_t count_rows_with_blocks(const struct kvs_cache *cache)
{
    uint32_t n = 0;

    for (uint32_t row = 0; row < cache->config.n_rows; row++)
        n += kvs_cache_held_blocks(cache, row) > 0;
    return n;
}

enum kvshm_status kvshm_leader_reset(struct kvshm_leader *leader)
{
    KVS_LEADER_CHANGING(leader);
    enum kvshm_status status = kvs_leader_check(leader);

    if (status)
        return status;

    uint32_t n_seqs = count_rows_with_blocks(&leader->cache);
    uint32_t n_transfers = kvs_tickets_count_sent(&leader->tickets);
    if (n_seqs || n_transfers)
        return KVS_FAIL(KVSHM_BUSY,
                        "cannot reset the cache: %u sequences and %u transfers hold blocks", n_seqs,
                        n_transfers);
    kvs_tickets_cancel_unsent(&leader->tickets);
    kvs_store_link_reset(&leader->store);
    kvs_connector_reset(&leader->tickets);
    kvs_identity_invalidate(leader);
    return KVSHM_OK;
}
