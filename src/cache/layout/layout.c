/* SPDX-License-Identifier: Apache-2.0 */
/* From a model's layers to cache groups, a pool size and a place for each layer. */
#include <stdlib.h>

#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/base/sha256.h"
#include "src/cache/config/options.h"
#include "src/cache/layout/packing.h"

struct buffer {
    uint64_t stride;
    uint64_t offset;
    uint32_t own_blocks; /* zero if it has the pool's */
};

/* What the ranks of one pipeline stage allocate. */
struct allocation {
    struct buffer *buffers;
    uint32_t n_buffers;
};

/* The public part comes first, so that its address is the allocation's. */
struct sizing {
    struct kvshm_layout layout;
    struct kvshm_layout_opts opts;
    struct kvshm_pool_opts pool;
    struct kvshm_group_opts groups[KVSHM_MAX_GROUPS];
    struct kvs_layers layers;
    struct kvs_packing packing;
    struct allocation stages[KVSHM_MAX_STAGES];
    uint64_t stage_bytes[KVSHM_MAX_STAGES];
    struct buffer buffers[KVSHM_MAX_LAYERS];
    struct kvshm_place places[KVSHM_MAX_LAYERS];
};

static enum kvshm_status read_opts(struct sizing *sizing, const struct kvshm_layout_opts *given)
{
    struct kvshm_layout_opts *opts = &sizing->opts;
    struct kvshm_pool_opts *pool = &sizing->pool;
    enum kvshm_status status = kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_layout_opts");

    if (!status)
        status = kvs_opts_flags(opts->flags, KVSHM_LAYOUT_INTERLEAVE, "kvshm_layout_opts");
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
        {"unused", opts->unused, 0, 0},
        {"n_ranks", opts->n_ranks, 0, KVSHM_MAX_RANKS},
        {"n_blocks", pool->n_blocks, 0, KVSHM_MAX_BLOCKS},
        {"block_tokens", pool->block_tokens, 1, KVSHM_MAX_TOKENS},
        {"max_seqs", pool->max_seqs, 1, KVSHM_MAX_SEQS},
        {"max_seq_tokens", pool->max_seq_tokens, 1, KVSHM_MAX_TOKENS},
        {"draft_tokens", pool->draft_tokens, 0, KVSHM_MAX_DRAFTS},
    };
    status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));
    if (!status)
        status = kvs_layers_read(&sizing->layers, opts, pool);
    if (!status && opts->n_ranks % sizing->layers.n_stages)
        return KVS_FAIL(KVSHM_INVALID, "the layers have %u stages, which does not divide %u ranks",
                        sizing->layers.n_stages, opts->n_ranks);
    return status;
}

static struct buffer *buffer_of(const struct sizing *sizing, const struct kvs_layer *layer)
{
    return &sizing->stages[layer->stage].buffers[sizing->places[layer->number].buffer];
}

/*
 * Place the layers that share the pool's buffers, or else those that each get one after them. The
 * offsets are within a buffer so far.
 */
static void place_layers(struct sizing *sizing, bool compact)
{
    const struct kvs_layers *layers = &sizing->layers;
    struct kvs_dealer dealer;

    kvs_dealer_start(&dealer, layers, &sizing->packing);
    for (const struct kvs_layer *l = layers->layers; l < layers->layers + layers->n_layers; l++) {
        struct allocation *stage = &sizing->stages[l->stage];
        struct kvshm_place *place = &sizing->places[l->number];

        if (layers->families[l->family].is_compact != compact)
            continue;
        *place = kvs_dealer_place(&dealer, l);
        place->buffer = compact ? stage->n_buffers : place->buffer;
        stage->n_buffers = kvs_max(stage->n_buffers, place->buffer + 1);
        sizing->pool.n_groups = kvs_max(sizing->pool.n_groups, place->group + 1);

        struct buffer *buffer = buffer_of(sizing, l);
        buffer->stride = kvs_max64(buffer->stride, place->page_stride);
        if (compact)
            buffer->own_blocks =
                (uint32_t)kvs_compact_blocks(sizing->pool.max_seqs, sizing->pool.draft_tokens);
    }
}

static struct kvshm_group_opts describe_family(const struct sizing *sizing, uint32_t f)
{
    const struct kvs_family *family = &sizing->layers.families[f];
    uint32_t block_tokens = sizing->packing.families[f].block_tokens;
    bool can_split = !family->kind->is_recurrent && !family->fixed_tokens &&
                     sizing->pool.block_tokens % family->run_tokens == 0;

    return (struct kvshm_group_opts){
        .size = sizeof(struct kvshm_group_opts),
        .flags = KVSHM_GROUP_REPLICATED,
        .kind = family->kind->name,
        .span_tokens = family->span_tokens,
        .block_tokens = block_tokens,
        .kernel_block_tokens = can_split ? sizing->pool.block_tokens : block_tokens,
        .cp_ranks = family->kind->can_be_sharded ? sizing->opts.cp_ranks : 0,
        .cp_interleave = family->kind->can_be_sharded ? sizing->opts.cp_interleave : 0,
        .checkpoint_align = family->checkpoint_align,
    };
}

static void describe_groups(struct sizing *sizing)
{
    const struct kvs_layers *layers = &sizing->layers;
    uint32_t element_bytes = sizing->opts.int32_element_bytes;

    for (const struct kvs_layer *l = layers->layers; l < layers->layers + layers->n_layers; l++) {
        struct kvshm_group_opts *group = &sizing->groups[sizing->places[l->number].group];
        uint64_t stride = buffer_of(sizing, l)->stride;

        if (!group->size)
            *group = describe_family(sizing, l->family);
        /* It is replicated only if all its layers are. Any one layer gives it the other flags. */
        group->flags &= l->flags | ~KVSHM_GROUP_REPLICATED;
        group->flags |= l->flags & ~KVSHM_GROUP_REPLICATED;
        if (layers->n_stages > 1)
            group->stages |= 1U << l->stage;
        /* Kernel blocks lie at even distances only in pages without padding. */
        if (stride != kvs_layer_page_bytes(layers, l, group->block_tokens))
            group->kernel_block_tokens = group->block_tokens;
        if (element_bytes)
            group->int32_stride =
                kvs_max(group->int32_stride,
                        (uint32_t)kvs_min64((stride - 1) / element_bytes + 1, UINT32_MAX));
    }
    sizing->pool.groups = sizing->groups;
}

/* Returns the bytes of all buffers, or UINT64_MAX if they cannot be counted. */
static uint64_t lay_out(const struct allocation *stage, uint32_t n_blocks)
{
    uint64_t bytes = 0;

    for (struct buffer *b = stage->buffers; b < stage->buffers + stage->n_buffers; b++) {
        b->offset = kvs_round_up(bytes, KVS_PLACE_ALIGN_BYTES);
        bytes = b->offset + b->stride * kvs_or_default(b->own_blocks, n_blocks);
        if (bytes > INT64_MAX)
            return UINT64_MAX;
    }
    return bytes;
}

static uint32_t blocks_within(const struct allocation *stage, uint64_t bytes)
{
    uint32_t fits = 0;

    for (uint32_t bit = KVSHM_MAX_BLOCKS; bit; bit /= 2)
        if (fits + bit <= KVSHM_MAX_BLOCKS && lay_out(stage, fits + bit) <= bytes)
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
        const struct allocation *stage =
            &sizing->stages[rank / (opts->n_ranks / sizing->layers.n_stages)];

        most = kvs_min(most, blocks_within(stage, kvs_min64(opts->free_bytes[rank], INT64_MAX)));
        if (most < needed)
            return KVS_FAIL(KVSHM_NEVER_FITS,
                            "rank %u has %" PRIu64 " bytes free, but %u blocks take %" PRIu64, rank,
                            opts->free_bytes[rank], needed, lay_out(stage, needed));
    }
    /* Where every group is compact, the pool's blocks take no room and are of no use. */
    pool->n_blocks = kvs_or_default(given_blocks, sizing->layout.block_bytes ? most : needed);
    for (uint32_t s = 0; s < sizing->layers.n_stages; s++) {
        sizing->stage_bytes[s] = lay_out(&sizing->stages[s], pool->n_blocks);
        sizing->layout.bytes = kvs_max64(sizing->layout.bytes, sizing->stage_bytes[s]);
    }
    if (sizing->layout.bytes == UINT64_MAX)
        return KVS_FAIL(KVSHM_INVALID, "%u blocks would take over 2^63 bytes", pool->n_blocks);
    return kvs_config_read(&config, pool, 0, 1);
}

static void describe_stages(struct sizing *sizing)
{
    struct kvshm_layout *layout = &sizing->layout;

    layout->n_stages = sizing->layers.n_stages;
    layout->stage_bytes = sizing->stage_bytes;
    for (const struct allocation *s = sizing->stages; s < sizing->stages + layout->n_stages; s++) {
        uint64_t block_bytes = 0;

        for (const struct buffer *b = s->buffers; b < s->buffers + s->n_buffers; b++)
            block_bytes += b->own_blocks ? 0 : b->stride;
        layout->block_bytes = kvs_max64(layout->block_bytes, block_bytes);
        layout->n_buffers = kvs_max(layout->n_buffers, s->n_buffers);
    }
}

/*
 * Moving the border between two stages can leave every page's size as it was, and yet put another
 * layer into it. This covers nothing that depends on the pool's size.
 */
static uint64_t digest_places(const struct sizing *sizing)
{
    const struct kvs_layers *layers = &sizing->layers;
    struct sha256_ctx sha;

    sha256_init(&sha);
    for (const struct kvs_layer *l = layers->layers; l < layers->layers + layers->n_layers; l++) {
        const struct kvshm_place *place = &sizing->places[l->number];
        const uint64_t numbers[] = {l->number,    l->stage,      l->bytes,     l->tokens_per_slot,
                                    place->group, place->buffer, place->offset};

        sha256_update(&sha, sizeof(numbers), (const uint8_t *)numbers);
    }
    return kvs_sha256_finish_short(&sha);
}

static void finish_places(struct sizing *sizing)
{
    const struct kvs_layers *layers = &sizing->layers;

    for (const struct kvs_layer *l = layers->layers; l < layers->layers + layers->n_layers; l++) {
        struct kvshm_place *place = &sizing->places[l->number];

        place->offset += buffer_of(sizing, l)->offset;
        place->page_stride = buffer_of(sizing, l)->stride;
        place->n_blocks = kvs_or_default(buffer_of(sizing, l)->own_blocks, sizing->pool.n_blocks);
    }
    for (uint32_t i = 0; i < sizing->opts.n_layers; i++)
        sizing->places[i] = sizing->places[layers->sources[i]];
    sizing->layout.places = sizing->places;
}

static enum kvshm_status make_layout(struct sizing *sizing, const struct kvshm_layout_opts *opts)
{
    enum kvshm_status status = read_opts(sizing, opts);

    if (!status)
        status =
            kvs_packing_choose(&sizing->packing, &sizing->layers, &sizing->opts, &sizing->pool);
    if (status)
        return status;
    for (uint32_t s = 0; s < sizing->layers.n_stages; s++)
        sizing->stages[s].buffers = sizing->buffers + sizing->layers.stage_starts[s];
    place_layers(sizing, false);
    place_layers(sizing, true);
    sizing->pool.layout_digest = digest_places(sizing);
    describe_groups(sizing);
    describe_stages(sizing);
    status = size_pool(sizing);
    if (status)
        return status;

    finish_places(sizing);
    sizing->layout.pool = &sizing->pool;
    sizing->layout.waste = sizing->packing.waste;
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
