/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/store/store_link.h"

#include <stdio.h>

#include "shm/stages.h"

void kvs_store_link_carve(struct kvs_store_link *link, struct kvs_arena *arena,
                          const struct kvs_config *config)
{
    if (!config->has_store)
        return;
    kvs_backlog_carve(&link->backlog, arena, config);
    link->parked =
        kvs_arena_take(arena, (uint64_t)config->n_rows * config->n_groups, sizeof(*link->parked));
    link->answered =
        kvs_arena_take(arena, kvs_tickets_scratch_moves(config), sizeof(*link->answered));
    link->ahead = kvs_arena_take(arena, KVS_MAX_QUEUED_AHEAD, sizeof(*link->ahead));
    link->loading = kvs_arena_take(arena, config->n_rows + 1, sizeof(*link->loading));
    link->arenas = kvs_arena_take(arena, KVSHM_MAX_RANKS, sizeof(*link->arenas));
}

static bool is_private(const struct kvs_store_link *link)
{
    return !*link->name.text;
}

static uint32_t end_save(struct kvs_store_link *link, const struct kvs_ticket *ticket,
                         const uint64_t *receipts)
{
    bool is_whole = ticket->valid_tokens == KVSHM_ALL_TOKENS;

    if (link->is_leaving && ticket->published && !is_whole) /* see kvs_store_link_lose_rank() */
        return ticket->valid_tokens;
    for (uint32_t i = 0; i < ticket->transfer.n_moves; i++)
        kvs_channel_settle(&link->channel, receipts[i], is_whole);
    return ticket->valid_tokens;
}

/* Nothing has held the objects. A load is good up to the first that was evicted while it ran. */
static uint32_t end_load(const struct kvs_store_link *link, const struct kvs_ticket *ticket,
                         const struct kvshm_move *moves, const uint64_t *receipts)
{
    uint32_t valid_tokens = ticket->valid_tokens;

    for (uint32_t i = 0; i < ticket->transfer.n_moves; i++)
        if (!kvs_store_index_holds(&link->channel.store.memory, receipts[i]))
            valid_tokens = kvs_min(
                valid_tokens, kvs_round_down(moves[i].end_tokens - 1,
                                             link->config->groups[moves[i].group].block_tokens));
    return valid_tokens;
}

static uint32_t end_ticket(void *context, const struct kvs_ticket *ticket,
                           const struct kvshm_move *moves, const uint64_t *receipts)
{
    struct kvs_store_link *link = context;

    link->n_tickets--;
    return ticket->transfer.type == KVSHM_TRANSFER_SAVE ? end_save(link, ticket, receipts)
                                                        : end_load(link, ticket, moves, receipts);
}

/*
 * An earlier leader's reservations can go: its ranks finish their copies before they join this
 * leader, and nothing is saved until then.
 */
static enum kvshm_status open_private(struct kvs_store_link *link)
{
    struct kvs_store *store = &link->channel.store;
    uint32_t n_blocks = link->config->host_blocks;
    enum kvshm_status status = KVSHM_OK;

    if (!kvs_store_attach_private(store, kvs_anonymous_read_id(&link->use->index)) ||
        store->shape.memory.n_units != n_blocks) {
        kvs_store_close(store);
        status = kvs_store_create_private(store, n_blocks);
    }
    if (status || (status = kvs_tier_open(&link->private_tier, &store->memory,
                                          link->config->eviction, false)))
        return KVS_FAIL(status, "cannot have an index of %u host blocks: %s", n_blocks,
                        kvshm_last_error());
    kvs_anonymous_show_id(&link->use->index, store->segment.id);
    kvs_channel_take_private(&link->channel);
    return KVSHM_OK;
}

enum kvshm_status kvs_store_link_start(struct kvs_store_link *link, struct kvs_tickets *tickets,
                                       const struct kvs_model *model)
{
    const struct kvs_config *config = &tickets->seqs->cache->config;
    struct kvs_space_builder builder;

    if (!config->has_store)
        return KVSHM_OK;
    link->tickets = tickets;
    link->seqs = tickets->seqs;
    link->config = config;
    link->model = model;
    link->use = &tickets->ranks->segment->header->store;
    link->backlog.pool = kvs_cache_pool(link->seqs->cache);
    snprintf(link->name.text, sizeof(link->name.text), "%s", config->store ? config->store : "");
    kvs_space_begin(&builder, config->store ? config->kv_format : "");
    link->kv_format = kvs_space_end(&builder);
    kvs_tickets_attach_store(tickets, (struct kvs_store_ender){end_ticket, link});
    return is_private(link) ? open_private(link) : KVSHM_OK;
}

void kvs_store_link_close(struct kvs_store_link *link)
{
    for (uint32_t r = 0; link->tickets && r < link->tickets->ranks->n_ranks; r++)
        kvs_anonymous_detach(&link->arenas[r]);
    kvs_tier_close(&link->private_tier);
    kvs_channel_close(&link->channel);
    *link = (struct kvs_store_link){0};
}

void kvs_store_link_cancel(struct kvs_store_link *link)
{
    if (!link->tickets)
        return;

    KVS_CHANGING(link->tickets->changes);
    kvs_total_add(&link->use->dropped_saves,
                  (uint64_t)kvs_backlog_cancel(&link->backlog, &link->channel) + link->n_parked);
    link->n_parked = 0;
}

void kvs_store_link_lose_rank(struct kvs_store_link *link, uint32_t r, uint32_t old_restarts,
                              uint32_t restarts)
{
    if (link->tickets && !is_private(link) && link->tickets->n_owed[r] &&
        kvs_segment_has_stray_device(link->tickets->ranks->segment, r, old_restarts, restarts))
        link->is_leaving = true;
}

void kvs_store_link_reset(struct kvs_store_link *link)
{
    if (!link->tickets)
        return;
    kvs_store_link_cancel(link);
    atomic_fetch_add(&link->use->n_resets, 1);
    atomic_store(&link->use->was_reset, 1);
    kvs_store_link_expire(link);
    kvs_store_link_refresh(link);
}

void kvs_store_link_resume(struct kvs_store_link *link, struct kvs_header *header)
{
    if (atomic_exchange(&header->store.was_reset, 0))
        kvs_store_link_expire(link);
    kvs_store_link_refresh(link);
}

static bool has_named_weights(const struct kvs_store_use *use, const struct kvs_model *model)
{
    return *model->id && !model->has_bare_epoch && !atomic_load(&use->was_reset);
}

void kvs_store_use_replace_rank(struct kvs_store_use *use, const struct kvs_model *model,
                                uint32_t rank, uint32_t n_ranks)
{
    atomic_store(&use->was_replaced[rank], 1);
    for (uint32_t r = 0; r < n_ranks; r++)
        if (!atomic_load(&use->was_replaced[r]))
            return;
    if (!has_named_weights(use, model))
        atomic_fetch_add(&use->n_resets, 1);
    for (uint32_t r = 0; r < n_ranks; r++)
        atomic_store(&use->was_replaced[r], 0);
}

/* ---- Deciding whether the store is used ---- */

static void show_space(struct kvs_store_use *use, const struct kvs_key *space)
{
    uint64_t odd = atomic_load(&use->space_changes) | 1;

    if (!(atomic_load(&use->space_changes) & 1) && memcmp(use->space, space, sizeof(*space)) == 0)
        return;
    atomic_store(&use->space_changes, odd);
    atomic_thread_fence(memory_order_release);
    memcpy(use->space, space, sizeof(*space));
    atomic_store(&use->space_changes, odd + 1);
}

/* All that a block's bytes depend on, besides its prefix key. See src/store/space.h. */
static struct kvs_key make_space(const struct kvs_store_link *link, const uint64_t *part_digests)
{
    const struct kvs_config *config = link->config;
    struct kvs_space_builder builder;

    kvs_space_begin(&builder, "group");
    kvs_space_add_text(&builder, link->model->id);
    sha256_update(&builder.sha, sizeof(link->kv_format), link->kv_format.bytes);
    kvs_space_add_number(&builder, is_private(link) ? atomic_load(&link->use->n_resets) : 0);
    if (link->model->has_bare_epoch) { /* only a private store is used then */
        kvs_space_add_number(&builder, link->model->epoch);
        kvs_space_add_number(&builder, link->model->epoch_leader);
    }
    kvs_space_add_number(&builder, link->tickets->ranks->n_ranks);
    for (uint32_t r = 0; r < link->tickets->ranks->n_ranks; r++)
        kvs_space_add_number(&builder, part_digests[r]);
    kvs_space_add_number(&builder, link->tickets->ranks->segment->params.n_stages);
    kvs_space_add_number(&builder, config->layout_digest);
    kvs_space_add_number(&builder, config->hash_tokens);
    kvs_space_add_number(&builder, config->peek_tokens);
    kvs_space_add_number(&builder, config->n_groups);
    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++) {
        const uint32_t numbers[] = {
            g->block_tokens,  g->kernel_block_tokens,
            g->span_tokens,   g->cp_ranks,
            g->cp_interleave, g->drops,
            g->is_replicated, link->tickets->ranks->segment->shape.groups[g->id].stages};

        kvs_space_add_text(&builder, g->kind->name);
        for (size_t i = 0; i < KVS_COUNT(numbers); i++)
            kvs_space_add_number(&builder, numbers[i]);
    }
    return kvs_space_end(&builder);
}

/* Read each rank's part, and add them up. False until all have registered their buffers. */
static bool read_parts(struct kvs_store_link *link, uint64_t *digests)
{
    const struct kvs_ranks *ranks = link->tickets->ranks;
    uint64_t sum = 0;

    for (uint32_t r = 0; r < ranks->n_ranks; r++) {
        const struct kvs_rank *rank = kvs_segment_rank(ranks->segment, r);

        if (!(digests[r] = atomic_load(&rank->part_digest)))
            return false;
        sum += kvs_min64(atomic_load(&rank->part_bytes), KVS_STORE_MAX_BYTES);
        if (link->use->part_sums[r + 1] != sum)
            link->use->part_sums[r + 1] = sum;
        kvs_anonymous_hold(&link->arenas[r], kvs_anonymous_read_id(&rank->arena));
    }
    return true;
}

/* The ranks of a stage share one part of a replicated group, so they must agree on its pages. */
static enum kvshm_status check_replicas(const struct kvs_segment *segment, uint32_t g,
                                        const uint64_t *digests)
{
    for (uint32_t r = 0; r < segment->params.n_ranks; r++) {
        const struct kvs_stage stage = kvs_stage_of(&segment->params, r);

        if (kvs_stage_has_group(stage.number, &segment->shape.groups[g]) &&
            digests[r] != digests[stage.first_rank])
            return KVS_FAIL(KVSHM_INVALID,
                            "cache group %u is replicated, but ranks %u and %u have other pages", g,
                            stage.first_rank, r);
    }
    return KVSHM_OK;
}

static enum kvshm_status size_shared_objects(struct kvs_store_link *link, const uint64_t *digests)
{
    const struct kvs_store *store = &link->channel.store;
    const struct kvs_segment *segment = link->tickets->ranks->segment;
    uint64_t largest = 1;

    for (uint32_t g = 0; g < link->config->n_groups; g++) {
        uint64_t bytes = kvs_stage_part_offset(&segment->params, link->use,
                                               &segment->shape.groups[g], segment->params.n_stages);

        if (!link->config->groups[g].is_cached)
            continue;
        if (link->config->groups[g].is_replicated && check_replicas(segment, g, digests))
            return KVSHM_INVALID;
        link->object_bytes[g] = (uint32_t)bytes;
        largest = kvs_max64(largest, bytes);
    }
    if (largest > kvs_store_max_object_bytes(store))
        return KVS_FAIL(KVSHM_TOO_LARGE,
                        "a block has %" PRIu64 " bytes, and store \"%s\" takes up to %" PRIu64
                        ", an eighth of its memory",
                        largest, link->name.text, kvs_store_max_object_bytes(store));
    link->backlog.max_unsettled = (uint32_t)kvs_min64(
        kvs_store_quota_bytes(store) / kvs_store_span(store, (uint32_t)largest), UINT32_MAX);
    return KVSHM_OK;
}

static enum kvshm_status size_objects(struct kvs_store_link *link, const uint64_t *digests)
{
    if (is_private(link)) {
        for (uint32_t g = 0; g < link->config->n_groups; g++)
            link->object_bytes[g] = 1;
        link->backlog.max_unsettled = UINT32_MAX;
        return KVSHM_OK;
    }
    if (!has_named_weights(link->use, link->model))
        return KVS_FAIL(KVSHM_INVALID,
                        "the weights may have changed at %s: name them with kvshm_leader_set_model",
                        link->model->has_bare_epoch ? "a new epoch" : "a reset");
    return size_shared_objects(link, digests);
}

static void show_trouble(const struct kvs_store_link *link, const char *text)
{
    snprintf(link->use->trouble, sizeof(link->use->trouble), "%s", text);
}

/* The store is open. Sets is_usable. */
static void settle(struct kvs_store_link *link)
{
    uint64_t digests[KVSHM_MAX_RANKS];
    struct kvs_key space = {0};

    if (!read_parts(link, digests)) {
        if (!link->lacks_ranks)
            show_trouble(link, "a rank has not registered its buffers");
        link->lacks_ranks = true;
        return;
    }
    link->lacks_ranks = false;
    link->is_settled = true;
    link->is_usable = size_objects(link, digests) == KVSHM_OK;
    show_trouble(link, link->is_usable ? "" : kvshm_last_error());
    if (link->is_usable)
        space = make_space(link, digests);
    for (uint32_t g = 0; link->is_usable && g < link->config->n_groups; g++) {
        link->masks[g] = kvs_space_mask(&space, g);
        link->labels[g] = kvs_space_label(&space, g);
    }
    show_space(link->use, &space);
}

/* A transfer's places are of the store that it began in, so that stays until they have all ended.
 */
static void reopen(struct kvs_store_link *link)
{
    link->is_leaving = link->n_tickets;
    kvs_store_link_cancel(link);
    kvs_store_link_expire(link);
    if (link->is_leaving)
        return;
    kvs_channel_close(&link->channel);
    link->lacks_ranks = false;
    if (kvs_channel_open(&link->channel, &link->name, KVS_STORE_LEADER))
        show_trouble(link, kvshm_last_error());
}

void kvs_store_link_refresh(struct kvs_store_link *link)
{
    if (!link->tickets)
        return;
    link->now_ns = kvs_now_ns();
    if (link->is_leaving || kvs_channel_is_due_to_reopen(&link->channel, link->now_ns))
        reopen(link);
    if (link->is_leaving || !kvs_channel_is_open(&link->channel))
        return;

    bool was_served = link->is_served || !link->is_settled;
    bool is_served = kvs_channel_is_served(&link->channel, link->now_ns);
    if (!link->is_settled)
        settle(link);
    link->is_served = link->is_usable && is_served;
    if (!is_served && (link->backlog.n_pinned || link->backlog.n_waiting))
        kvs_store_link_cancel(link);
    if (link->is_usable && is_served != was_served)
        show_trouble(link, is_served ? "" : "the store's server is not running");
}
