/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/adoption.h"

#include <stdio.h>
#include <string.h>

#include <kvshm/pool.h>

#include "shm/liveness.h"
#include "shm/model.h"
#include "src/base/error.h"

/* Collects the text of an error message that lists the options that differ. */
struct differences {
    char text[512];
    char scope[32]; /* goes before each option's name */
};

static void compare_texts(struct differences *all, const char *option, const char *found,
                          const char *wanted)
{
    size_t used = strlen(all->text);

    if (strcmp(found, wanted) != 0)
        snprintf(all->text + used, sizeof(all->text) - used, "%s%s%s is %s, not %s",
                 used ? "; " : "", all->scope, option, found, wanted);
}

static void compare(struct differences *all, const char *option, uint32_t found, uint32_t wanted)
{
    char texts[2][16];

    snprintf(texts[0], sizeof(texts[0]), "%u", found);
    snprintf(texts[1], sizeof(texts[1]), "%u", wanted);
    compare_texts(all, option, texts[0], texts[1]);
}

static void compare_switches(struct differences *all, const char *option, bool found, bool wanted)
{
    compare_texts(all, option, found ? "on" : "off", wanted ? "on" : "off");
}

#define COMPARE(option, field) compare(all, option, found->field, wanted->field)

static void compare_params(struct differences *all, const struct kvs_params *found,
                           const struct kvs_params *wanted)
{
    COMPARE("n_ranks", n_ranks);
    COMPARE("n_beacons", n_beacons);
    COMPARE("n_stages", n_stages);
    COMPARE("steps_in_flight", steps_in_flight);
    COMPARE("payload_bytes", payload_bytes);
    COMPARE("reply_bytes", reply_bytes);
    COMPARE("message_bytes", message_bytes);
    COMPARE("stall_ms", stall_ms);
    COMPARE("recovery_ms", recovery_ms);
}

static void compare_groups(struct differences *all, const struct kvs_group_shape *found,
                           const struct kvs_group_shape *wanted)
{
    compare_texts(all, "kind", found->kind, wanted->kind);
    compare(all, "block_tokens", found->kernel_block_tokens * found->split,
            wanted->kernel_block_tokens * wanted->split);
    if (found->split > 1 || wanted->split > 1)
        COMPARE("kernel_block_tokens", kernel_block_tokens);
    COMPARE("span_tokens", span_tokens);
    COMPARE("checkpoint_align", checkpoint_align);
    COMPARE("mask of stages", stages);
    COMPARE("cp_ranks", cp_ranks);
    COMPARE("cp_interleave", cp_interleave);
    compare_switches(all, "KVSHM_GROUP_COMPACT", found->flags & KVSHM_GROUP_COMPACT,
                     wanted->flags & KVSHM_GROUP_COMPACT);
    compare_switches(all, "KVSHM_GROUP_REPLICATED", found->flags & KVSHM_GROUP_REPLICATED,
                     wanted->flags & KVSHM_GROUP_REPLICATED);
    compare_switches(all, "KVSHM_POOL_DROP_LAST", found->flags & KVSHM_GROUP_DRAFTER,
                     wanted->flags & KVSHM_GROUP_DRAFTER);
}

static void compare_shapes(struct differences *all, const struct kvs_shape *found,
                           const struct kvs_shape *wanted)
{
    COMPARE("n_blocks", pool.n_blocks);
    COMPARE("n_groups", pool.n_groups);
    COMPARE("max_seqs", pool.max_seqs);
    COMPARE("max_seq_tokens", model_tokens);
    COMPARE("max_step_tokens", pool.max_step_tokens);
    COMPARE("hash_tokens", pool.hash_tokens);
    COMPARE("draft_tokens", pool.draft_tokens);
    COMPARE("peek_tokens", pool.peek_tokens);
    COMPARE("event_slots", events.n_ring_entries);
    COMPARE("host_blocks", host_blocks);
    compare_texts(all, "eviction", found->eviction, wanted->eviction);
    compare_switches(all, "caching", found->caching, wanted->caching);
    compare_texts(all, "store", *found->store ? found->store : "none",
                  *wanted->store ? wanted->store : "none");
    COMPARE("digest of kv_format", kv_format);
    compare_switches(all, "connector", found->has_connector, wanted->has_connector);
    compare_switches(all, "KVSHM_POOL_CLEAR_BLOCKS", found->max_clears, wanted->max_clears);
    for (uint32_t g = 0; g < kvs_min(found->pool.n_groups, wanted->pool.n_groups); g++) {
        snprintf(all->scope, sizeof(all->scope), "cache group %u's ", g);
        compare_groups(all, &found->groups[g], &wanted->groups[g]);
    }
    *all->scope = '\0';

    /* The rest of a shape follows from the options above, and from max_pinned_blocks. */
    if (!*all->text)
        COMPARE("longest sequence, which max_pinned_blocks limits,", pool.max_seq_tokens);
    if (!*all->text && memcmp(found, wanted, sizeof(*found)) != 0)
        snprintf(all->text, sizeof(all->text), "pool was laid out by other rules");
}

enum kvshm_status kvs_adoption_compare_pools(const struct kvs_shape *found,
                                             const struct kvs_shape *wanted)
{
    struct differences all = {0};

    compare_shapes(&all, found, wanted);
    return *all.text ? KVS_FAIL(KVSHM_INVALID, "its %s", all.text) : KVSHM_OK;
}

static enum kvshm_status compare_options(struct kvs_segment *found,
                                         const struct kvs_segment_spec *wanted)
{
    struct differences all = {0};

    compare_params(&all, &found->params, &wanted->params);
    if (wanted->shape && atomic_load(&found->header->reserved)) {
        if (kvs_segment_read_shape(found))
            return KVSHM_CORRUPT;
        compare_shapes(&all, &found->shape, wanted->shape);
    }
    return *all.text ? KVS_FAIL(KVSHM_INVALID, "its %s", all.text) : KVSHM_OK;
}

/*
 * If the leader died during a change of weights, the header and the ranks may name different
 * models. A new leader may state either one. kvshm_leader_wait_ranks() then checks it against the
 * ranks'.
 */
static enum kvshm_status compare_models(const struct kvs_segment *found, const char *wanted)
{
    struct kvs_model group;
    struct kvs_model rank = {0};

    kvs_model_read(&found->header->model, &group);
    for (uint32_t r = 0; !*rank.id && r < found->params.n_ranks; r++)
        if (kvs_liveness_is_held(found->sync_fd, r))
            kvs_model_read(&kvs_segment_rank(found, r)->model, &rank);

    const char *known = *rank.id ? rank.id : group.id;
    if (!*known || strcmp(wanted, rank.id) == 0 || strcmp(wanted, group.id) == 0)
        return KVSHM_OK;
    return KVS_FAIL(KVSHM_INVALID, "its model is \"%s\", not \"%s\"", known, wanted);
}

enum kvshm_status kvs_adoption_open(struct kvs_segment *found,
                                    const struct kvs_segment_spec *wanted)
{
    if (!kvs_name_has_live_rank(found->name.text))
        return KVSHM_STALE;

    enum kvshm_status status = kvs_segment_open(found, true);
    if (status) /* KVSHM_CORRUPT includes another release's format */
        return status == KVSHM_WAIT ? KVSHM_STALE : status;

    const struct kvs_header *header = found->header;
    if (atomic_load(&header->closed) || !kvs_segment_successor_ms(found))
        return KVSHM_STALE;
    if (atomic_load(&header->published) - atomic_load(&header->committed) >
        found->params.steps_in_flight)
        return KVS_FAIL(KVSHM_CORRUPT, "its segment counts more steps in flight than it has slots");
    status = wanted->model_id ? compare_models(found, wanted->model_id) : KVSHM_OK;
    return status ? status : compare_options(found, wanted);
}
