/* SPDX-License-Identifier: Apache-2.0 */
/*
 * From a model's layers to groups, a pool size and a place for each layer.
 *
 * A block belongs to one cache group at a time, so the groups can share memory: the j-th layer of
 * each group uses buffer j. Little is wasted if the groups have about as many layers, and their
 * pages are about as large. So the layers of each family are dealt into groups of a common size,
 * and each family puts as many tokens into a block as it takes to fill the largest page.
 */
#include <stdlib.h>

#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/cache/config/options.h"
#include "src/cache/kinds/kind.h"

enum {
    BUFFER_ALIGN_BYTES = 256,
    /* Each group costs a set of tables, so beyond this many some padding is the smaller loss. */
    MOST_GROUPS = 16
};

#define MAX_PAGE_BYTES (UINT64_C(1) << 32)

/* A family of layers: those of one kind and span, which can therefore share a cache group. */
struct family {
    const struct kvs_kind *kind;
    bool is_compact;
    uint32_t span_tokens;
    uint32_t most_bytes;
    uint32_t n_layers;
    uint32_t block_tokens;
    uint32_t first_group;
    uint32_t n_groups;
    uint32_t first_buffer; /* zero, unless it is compact and so shares none */
    uint32_t n_placed;
};

struct buffer {
    uint64_t stride;
    uint64_t offset;
    uint32_t own_blocks; /* zero if it has the pool's */
};

/* The public part comes first, so that its address is the allocation's. */
struct sizing {
    struct kvshm_layout layout;
    struct kvshm_layout_opts opts;
    struct kvshm_pool_opts pool;
    struct kvshm_group_opts groups[KVSHM_MAX_GROUPS];
    struct family families[KVSHM_MAX_GROUPS];
    uint32_t n_families;
    struct {
        uint32_t family;
        uint32_t flags;
        uint32_t bytes;
    } layers[KVSHM_MAX_LAYERS];
    struct buffer buffers[KVSHM_MAX_LAYERS];
    struct kvshm_place places[KVSHM_MAX_LAYERS];
};

static bool holds_state(const struct family *family)
{
    return family->kind->is_recurrent;
}

static enum kvshm_status read_layer(struct sizing *sizing, uint32_t index)
{
    struct kvshm_layer_opts layer;
    const struct kvs_kind *kind;
    enum kvshm_status status =
        kvs_opts_copy_item(&layer, sizeof(layer), sizing->opts.layers, index, "kvshm_layer_opts");

    if (!status)
        status = kvs_kind_find(layer.kind, &kind);
    if (status)
        return status;
    if (!layer.bytes)
        return KVS_FAIL(KVSHM_INVALID, "it has no bytes");

    bool is_compact = layer.flags & KVSHM_GROUP_COMPACT;
    struct family *family = sizing->families;
    struct family *end = family + sizing->n_families;
    while (family < end && (family->kind != kind || family->is_compact != is_compact ||
                            family->span_tokens != layer.span_tokens))
        family++;
    if (family == sizing->families + KVSHM_MAX_GROUPS)
        return KVS_FAIL(KVSHM_INVALID, "it would need more than %u groups", KVSHM_MAX_GROUPS);
    if (family == end)
        sizing->families[sizing->n_families++] = (struct family){
            .kind = kind, .is_compact = is_compact, .span_tokens = layer.span_tokens};

    family->most_bytes = kvs_max(family->most_bytes, layer.bytes);
    family->n_layers++;
    sizing->layers[index].family = (uint32_t)(family - sizing->families);
    sizing->layers[index].flags = layer.flags;
    sizing->layers[index].bytes = layer.bytes;
    return KVSHM_OK;
}

static enum kvshm_status read_opts(struct sizing *sizing, const struct kvshm_layout_opts *given)
{
    struct kvshm_layout_opts *opts = &sizing->opts;
    struct kvshm_pool_opts *pool = &sizing->pool;
    enum kvshm_status status = kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_layout_opts");

    if (!status)
        status = kvs_opts_copy(pool, sizeof(*pool), opts->pool, "kvshm_pool_opts");
    if (status)
        return status;
    if (!opts->layers || !opts->pool || pool->groups || pool->n_groups)
        return KVS_FAIL(KVSHM_INVALID, "it takes layers, and a pool without groups");
    if (!opts->free_bytes != !opts->n_ranks || (!opts->n_ranks && !pool->n_blocks))
        return KVS_FAIL(KVSHM_INVALID, "it takes free_bytes and n_ranks, or the pool's n_blocks");

    pool->size = sizeof(*pool);
    pool->block_tokens = kvs_or_default(pool->block_tokens, KVS_DEFAULT_BLOCK_TOKENS);
    pool->max_seqs = kvs_or_default(pool->max_seqs, KVS_DEFAULT_SEQS);

    const struct kvs_range ranges[] = {
        {"n_layers", opts->n_layers, 1, KVSHM_MAX_LAYERS},
        {"n_ranks", opts->n_ranks, 0, KVSHM_MAX_RANKS},
        {"n_blocks", pool->n_blocks, 0, KVSHM_MAX_BLOCKS},
        {"block_tokens", pool->block_tokens, 1, KVSHM_MAX_TOKENS},
        {"max_seqs", pool->max_seqs, 1, KVSHM_MAX_SEQS},
        {"draft_tokens", pool->draft_tokens, 0, KVSHM_MAX_DRAFTS},
    };
    status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));
    for (uint32_t i = 0; !status && i < opts->n_layers; i++)
        if (read_layer(sizing, i))
            return KVS_FAIL(KVSHM_INVALID, "layer %u: %s", i, kvshm_last_error());
    return status;
}

/*
 * Every block size is a multiple of that of the attention layers with the most bytes a token. That
 * keeps the least common multiple of the sizes low, and hits must be multiples of it.
 */
static enum kvshm_status choose_block_sizes(struct sizing *sizing)
{
    struct family *end = sizing->families + sizing->n_families;
    uint32_t token_bytes = 0;
    uint32_t state_bytes = 0;

    for (const struct family *family = sizing->families; family < end; family++) {
        if (!holds_state(family))
            token_bytes = kvs_max(token_bytes, family->most_bytes);
        else if (!family->is_compact)
            state_bytes = kvs_max(state_bytes, family->most_bytes);
    }

    uint64_t tokens = sizing->pool.block_tokens;
    if (token_bytes && state_bytes)
        tokens = kvs_round_up(kvs_ceil_div(state_bytes, token_bytes), tokens);
    for (struct family *family = sizing->families; family < end; family++) {
        uint32_t ratio = token_bytes / kvs_max(family->most_bytes, 1);
        bool scales = !holds_state(family) && ratio * family->most_bytes == token_bytes;
        uint64_t own_tokens = scales ? tokens * ratio : tokens;

        if (tokens > KVSHM_MAX_TOKENS || own_tokens > KVSHM_MAX_TOKENS ||
            tokens * token_bytes > MAX_PAGE_BYTES)
            return KVS_FAIL(KVSHM_INVALID,
                            "a page would have %" PRIu64 " tokens of %u bytes, which is too large",
                            own_tokens, family->most_bytes);
        family->block_tokens = (uint32_t)own_tokens;
    }
    return KVSHM_OK;
}

static uint32_t deal_groups(struct sizing *sizing, uint32_t group_layers)
{
    uint32_t n_groups = 0;

    for (struct family *f = sizing->families; f < sizing->families + sizing->n_families; f++) {
        f->first_group = n_groups;
        f->n_groups = f->is_compact ? 1 : kvs_ceil_div(f->n_layers, group_layers);
        n_groups += f->n_groups;
    }
    return n_groups;
}

/* As in vLLM: the size of the smallest family, or of the largest if all are about as large. */
static uint32_t choose_group_layers(struct sizing *sizing)
{
    uint32_t least = UINT32_MAX;
    uint32_t most = 0;

    for (struct family *f = sizing->families; f < sizing->families + sizing->n_families; f++) {
        least = f->is_compact ? least : kvs_min(least, f->n_layers);
        most = f->is_compact ? most : kvs_max(most, f->n_layers);
    }

    uint32_t group_layers = 2 * (uint64_t)most < 3 * (uint64_t)least ? most : least;
    while ((sizing->pool.n_groups = deal_groups(sizing, group_layers)) >
           kvs_max(MOST_GROUPS, sizing->n_families))
        group_layers++;
    return group_layers;
}

static uint64_t page_bytes(const struct family *family, uint32_t bytes)
{
    return holds_state(family) ? bytes : (uint64_t)family->block_tokens * bytes;
}

/* A family's layers go to its groups in turn, so that a run of layers is spread over all. */
static void place_layers(struct sizing *sizing)
{
    uint32_t n_buffers = choose_group_layers(sizing);

    for (uint32_t i = 0; i < sizing->opts.n_layers; i++) {
        struct family *family = &sizing->families[sizing->layers[i].family];
        uint32_t turn = family->n_placed++;

        if (family->is_compact && !turn) {
            family->first_buffer = n_buffers;
            n_buffers += family->n_layers;
        }
        sizing->places[i] = (struct kvshm_place){
            .group = family->first_group + turn % family->n_groups,
            .buffer = family->first_buffer + turn / family->n_groups,
            .block_tokens = family->block_tokens,
        };

        struct buffer *buffer = &sizing->buffers[sizing->places[i].buffer];
        buffer->stride = kvs_max64(buffer->stride, page_bytes(family, sizing->layers[i].bytes));
        if (family->is_compact)
            buffer->own_blocks =
                (uint32_t)kvs_compact_blocks(sizing->pool.max_seqs, sizing->pool.draft_tokens);
    }
    sizing->layout.n_buffers = n_buffers;
}

static void describe_groups(struct sizing *sizing)
{
    const struct kvshm_layout_opts *opts = &sizing->opts;

    for (uint32_t i = 0; i < opts->n_layers; i++) {
        const struct family *family = &sizing->families[sizing->layers[i].family];
        struct kvshm_group_opts *group = &sizing->groups[sizing->places[i].group];
        uint64_t stride = sizing->buffers[sizing->places[i].buffer].stride;
        bool is_shared_out = family->kind->can_be_sharded;

        if (!group->size)
            *group = (struct kvshm_group_opts){
                .size = sizeof(*group),
                .flags = KVSHM_GROUP_REPLICATED,
                .kind = family->kind->name,
                .span_tokens = family->span_tokens,
                .block_tokens = family->block_tokens,
                .kernel_block_tokens = sizing->pool.block_tokens,
                .cp_ranks = is_shared_out ? opts->cp_ranks : 0,
                .cp_interleave = is_shared_out ? opts->cp_interleave : 0,
            };
        /* It is replicated only if all its layers are. Any one layer gives it the other flags. */
        group->flags &= sizing->layers[i].flags | ~KVSHM_GROUP_REPLICATED;
        group->flags |= sizing->layers[i].flags & ~KVSHM_GROUP_REPLICATED;
        /* Kernel blocks lie at even distances only in pages without padding. */
        if (holds_state(family) || stride != page_bytes(family, sizing->layers[i].bytes))
            group->kernel_block_tokens = family->block_tokens;
        if (opts->int32_element_bytes)
            group->int32_stride = kvs_max(
                group->int32_stride,
                (uint32_t)kvs_min64((stride - 1) / opts->int32_element_bytes + 1, UINT32_MAX));
    }
    sizing->pool.groups = sizing->groups;
}

/* Returns the bytes of all buffers, or UINT64_MAX if they cannot be counted. */
static uint64_t lay_out(struct sizing *sizing, uint32_t n_blocks)
{
    uint64_t bytes = 0;

    for (struct buffer *b = sizing->buffers; b < sizing->buffers + sizing->layout.n_buffers; b++) {
        b->offset = kvs_round_up(bytes, BUFFER_ALIGN_BYTES);
        bytes = b->offset + b->stride * kvs_or_default(b->own_blocks, n_blocks);
        if (bytes > INT64_MAX)
            return UINT64_MAX;
    }
    return bytes;
}

static uint32_t blocks_within(struct sizing *sizing, uint64_t bytes)
{
    uint32_t fits = 0;

    for (uint32_t bit = KVSHM_MAX_BLOCKS; bit; bit /= 2)
        if (fits + bit <= KVSHM_MAX_BLOCKS && lay_out(sizing, fits + bit) <= bytes)
            fits += bit;
    return fits;
}

static enum kvshm_status size_pool(struct sizing *sizing)
{
    const struct kvshm_layout_opts *opts = &sizing->opts;
    struct kvshm_pool_opts *pool = &sizing->pool;
    uint32_t given_blocks = pool->n_blocks;
    struct kvs_config config;

    pool->n_blocks = 0;
    enum kvshm_status status = kvs_config_read_rules(&config, pool, 2, 1);
    if (status)
        return status;

    /* Enough for one token. How long a sequence can be shows in the pool's max_seq_tokens. */
    uint32_t least = (uint32_t)kvs_min64(1 + kvs_config_footprint(&config, 1), KVSHM_MAX_BLOCKS);
    uint32_t needed = kvs_or_default(given_blocks, kvs_max(least, 2));
    uint32_t most = KVSHM_MAX_BLOCKS;
    for (uint32_t rank = 0; rank < opts->n_ranks; rank++) {
        most = kvs_min(most, blocks_within(sizing, kvs_min64(opts->free_bytes[rank], INT64_MAX)));
        if (most < needed)
            return KVS_FAIL(KVSHM_NEVER_FITS,
                            "rank %u has %" PRIu64 " bytes free, but %u blocks take %" PRIu64, rank,
                            opts->free_bytes[rank], needed, lay_out(sizing, needed));
    }
    /* Where every group is compact, the pool's blocks take no room and are of no use. */
    pool->n_blocks = kvs_or_default(given_blocks, sizing->layout.block_bytes ? most : needed);
    sizing->layout.bytes = lay_out(sizing, pool->n_blocks);
    if (sizing->layout.bytes == UINT64_MAX)
        return KVS_FAIL(KVSHM_INVALID, "%u blocks would take over 2^63 bytes", pool->n_blocks);
    return kvs_config_read(&config, pool, 0, 1);
}

static enum kvshm_status make_layout(struct sizing *sizing, const struct kvshm_layout_opts *opts)
{
    enum kvshm_status status = read_opts(sizing, opts);

    if (!status)
        status = choose_block_sizes(sizing);
    if (status)
        return status;
    place_layers(sizing);
    describe_groups(sizing);
    for (uint32_t b = 0; b < sizing->layout.n_buffers; b++)
        sizing->layout.block_bytes += sizing->buffers[b].own_blocks ? 0 : sizing->buffers[b].stride;
    status = size_pool(sizing);
    if (status)
        return status;

    for (struct kvshm_place *p = sizing->places; p < sizing->places + sizing->opts.n_layers; p++) {
        p->offset = sizing->buffers[p->buffer].offset;
        p->page_stride = sizing->buffers[p->buffer].stride;
        p->n_blocks = kvs_or_default(sizing->buffers[p->buffer].own_blocks, sizing->pool.n_blocks);
    }
    sizing->layout.pool = &sizing->pool;
    sizing->layout.places = sizing->places;
    return KVSHM_OK;
}

enum kvshm_status kvshm_layout_create(const struct kvshm_layout_opts *opts,
                                      const struct kvshm_layout **layout)
{
    if (!layout)
        return KVS_FAIL_NULL("layout");
    *layout = NULL;

    struct sizing *sizing = calloc(1, sizeof(*sizing));
    if (!sizing)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a layout");

    enum kvshm_status status = make_layout(sizing, opts);
    if (status) {
        free(sizing);
        return KVS_FAIL(status, "cannot lay out the cache: %s", kvshm_last_error());
    }
    *layout = &sizing->layout;
    return KVSHM_OK;
}

void kvshm_layout_free(const struct kvshm_layout *layout)
{
    free((void *)layout);
}
