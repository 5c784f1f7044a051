/* SPDX-License-Identifier: Apache-2.0 */
/* Which weights the cache is of, and invalidating it when they change or on request. */
#include "shm/model.h"

#include "src/leader/peers/ranks.h"

static void derive_origin(struct kvshm_leader *leader)
{
    const struct kvs_model *model = &leader->model.now;

    kvs_key_origin_init(&leader->model.origin, model->id, model->epoch, model->epoch_leader);
    leader->model.id_bytes = (uint32_t)strlen(model->id);
    leader->model.generation++;
}

void kvs_leader_invalidate(struct kvshm_leader *leader)
{
    kvs_event_writer_clear(leader);
    kvs_cache_invalidate(&leader->cache);
}

/* The keys go first, so that a successor never finds old keys under a new model. */
static void change(struct kvshm_leader *leader, const struct kvs_model *model)
{
    KVS_CHANGING(leader);
    struct kvs_header *header = leader->segment.header;

    if (leader->plan)
        kvs_leader_invalidate(leader);
    else if (atomic_load(&header->reserved)) /* a predecessor's pool, which we have yet to map */
        atomic_store(&header->is_void, 1);
    kvs_model_write(&header->model, model);
    leader->model.now = *model;
    derive_origin(leader);
}

static void change_id(struct kvshm_leader *leader, const char *id)
{
    struct kvs_model model = {leader->model.now.epoch, leader->model.now.epoch_leader, ""};

    memcpy(model.id, id, strlen(id));
    if (strcmp(id, leader->model.now.id) != 0)
        change(leader, &model);
}

void kvs_leader_start_model(struct kvshm_leader *leader, const char *id)
{
    kvs_model_read(&leader->segment.header->model, &leader->model.now);
    derive_origin(leader);
    leader->model.is_stated = id != NULL;
    if (id)
        change_id(leader, id);
}

enum kvshm_status kvs_leader_agree_on_model(struct kvshm_leader *leader)
{
    struct kvs_model agreed = leader->model.now;
    uint32_t source = KVS_NO_INDEX; /* the rank that stated it, if the leader has not */

    for (uint32_t r = 0; !leader->model.ranks_agree && r < leader->segment.params.n_ranks; r++) {
        struct kvs_model stated;

        kvs_model_read(&kvs_segment_rank(&leader->segment, r)->model, &stated);
        if (*stated.id && !leader->model.is_stated && source == KVS_NO_INDEX) {
            agreed = stated;
            source = r;
        }
        if (!*stated.id || strcmp(stated.id, agreed.id) == 0)
            continue;
        if (source == KVS_NO_INDEX)
            kvs_set_error("has model \"%s\", but the leader has \"%s\"", stated.id, agreed.id);
        else
            kvs_set_error("has model \"%s\", but rank %u has \"%s\"", stated.id, source, agreed.id);
        return kvs_ranks_blame(leader, r, KVSHM_INVALID);
    }
    change_id(leader, agreed.id);
    leader->model.ranks_agree = true;
    return KVSHM_OK;
}

enum kvshm_status kvshm_leader_set_model(struct kvshm_leader *leader, const char *model_id)
{
    if (!leader)
        return KVS_FAIL_NULL("leader");
    if (kvs_model_check_id(model_id))
        return KVSHM_INVALID;
    leader->model.is_stated = true;
    change_id(leader, model_id);
    return KVSHM_OK;
}

/*
 * An epoch is one leader's count. A successor counts anew and may repeat a number for other
 * weights, so its first call always takes effect, and the keys tell which leader made it.
 */
enum kvshm_status kvshm_leader_set_epoch(struct kvshm_leader *leader, uint64_t epoch)
{
    if (!leader)
        return KVS_FAIL_NULL("leader");

    struct kvs_model model = leader->model.now;
    bool is_own = model.epoch_leader == leader->stats.leader_restarts;
    if (is_own && epoch == model.epoch)
        return KVSHM_OK;
    if (is_own && epoch < model.epoch)
        return KVS_FAIL(KVSHM_INVALID,
                        "group \"%s\" is at epoch %" PRIu64 ", so cannot go to %" PRIu64,
                        leader->segment.name.text, model.epoch, epoch);
    model.epoch = epoch;
    model.epoch_leader = leader->stats.leader_restarts;
    change(leader, &model);
    return KVSHM_OK;
}

/* A row can be in use and hold none, as between two chunks of chunked attention. */
static uint32_t count_rows_with_blocks(const struct kvs_cache *cache)
{
    uint32_t n = 0;

    for (uint32_t row = 0; row < cache->config.n_rows; row++)
        n += kvs_cache_held_blocks(cache, row) > 0;
    return n;
}

enum kvshm_status kvshm_leader_reset(struct kvshm_leader *leader)
{
    KVS_CHANGING(leader);
    enum kvshm_status status = kvs_leader_check(leader);

    if (status)
        return status;

    uint32_t n_seqs = count_rows_with_blocks(&leader->cache);
    uint32_t n_transfers = kvs_tickets_count(&leader->tickets) - leader->plan->view.n_transfers;
    if (n_seqs || n_transfers)
        return KVS_FAIL(KVSHM_BUSY,
                        "cannot reset the cache: %u sequences and %u transfers hold blocks", n_seqs,
                        n_transfers);
    kvs_tickets_cancel_unsent(leader);
    if (leader->tickets.connector.reset)
        leader->tickets.connector.reset(leader->tickets.connector.context);
    kvs_leader_invalidate(leader);
    return KVSHM_OK;
}
