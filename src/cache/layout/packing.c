/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/layout/packing.h"

#include <math.h>
#include <string.h>

#include "src/base/error.h"
#include "src/base/opts.h"

enum {
    /* Each group costs a set of tables, so beyond this many some padding is the smaller loss. */
    MOST_GROUPS = 16,
    MOST_SCALE = 4,       /* a move scales a block by a fraction of numbers up to this */
    SHORT_TOKENS = 4096,  /* windows and states weigh more in a sequence of this length */
    MOST_VISITS = 1 << 23 /* of a layer, which ends the search in a fraction of a second */
};

#define MAX_PAGE_BYTES (UINT64_C(1) << 32)
#define GOOD_WASTE     1.1
#define GROUP_COST     0.002

struct search {
    const struct kvs_layers *layers;
    const struct kvshm_layout_opts *opts;
    const struct kvshm_pool_opts *pool;
    uint64_t n_visits;
};

static bool follows_tokens(const struct kvs_family *family)
{
    return !family->kind->is_recurrent && !family->is_compact;
}

void kvs_dealer_start(struct kvs_dealer *dealer, const struct kvs_layers *layers,
                      const struct kvs_packing *packing)
{
    *dealer = (struct kvs_dealer){.layers = layers, .packing = packing};
    for (uint32_t f = 1; f < layers->n_families; f++)
        dealer->first_groups[f] = dealer->first_groups[f - 1] + packing->families[f - 1].n_groups;
}

struct kvshm_place kvs_dealer_place(struct kvs_dealer *dealer, const struct kvs_layer *layer)
{
    uint32_t n_groups = dealer->packing->families[layer->family].n_groups;
    uint32_t block_tokens = dealer->packing->families[layer->family].block_tokens;
    struct kvshm_place place = {
        .page_stride = kvs_layer_page_bytes(dealer->layers, layer, block_tokens),
        .group = dealer->first_groups[layer->family] + layer->turn % n_groups,
        .buffer = layer->turn / n_groups,
        .block_tokens = block_tokens,
    };

    if (!dealer->packing->is_interleaved || dealer->layers->families[layer->family].is_compact)
        return place;
    place.offset = place.buffer ? dealer->ends[place.group] : 0;
    place.page_stride = kvs_round_up(place.offset + place.page_stride, KVS_PLACE_ALIGN_BYTES);
    place.buffer = 0;
    dealer->ends[place.group] = place.page_stride;
    return place;
}

/* ---- Judging a packing ---- */

/* Add up what each family's layers fill of their pages, and return the size of a pool's block. */
static double measure_pages(struct search *search, const struct kvs_packing *packing,
                            double *filled)
{
    const struct kvs_layers *layers = search->layers;
    uint64_t strides[KVSHM_MAX_LAYERS];
    uint64_t block_bytes = 0;
    struct kvs_dealer dealer;

    kvs_dealer_start(&dealer, layers, packing);
    memset(strides, 0, layers->n_layers * sizeof(*strides));
    for (const struct kvs_layer *l = layers->layers; l < layers->layers + layers->n_layers; l++) {
        const struct kvshm_place place = kvs_dealer_place(&dealer, l);
        uint64_t *stride = &strides[layers->stage_starts[l->stage] + place.buffer];

        if (layers->families[l->family].is_compact)
            continue;
        if (place.page_stride > MAX_PAGE_BYTES)
            return INFINITY;
        filled[l->family] += (double)kvs_layer_page_bytes(layers, l, place.block_tokens);
        block_bytes += kvs_max64(place.page_stride, *stride) - *stride;
        *stride = kvs_max64(place.page_stride, *stride);
    }
    search->n_visits += layers->n_layers;
    return (double)block_bytes;
}

/* How many blocks' worth of KV a sequence of n_tokens needs in one of the family's groups. */
static double needed_blocks(const struct kvs_family *family, uint32_t block_tokens,
                            uint32_t n_tokens)
{
    if (!follows_tokens(family))
        return !family->is_compact;
    if (!family->kind->is_paged)
        n_tokens = family->span_tokens;
    else if (!family->kind->keeps_all)
        n_tokens = kvs_min(n_tokens, family->span_tokens);
    return (double)n_tokens / block_tokens;
}

/* Returns the least common multiple of the block sizes, or more than KVSHM_MAX_TOKENS. */
static uint64_t common_tokens(const struct kvs_layers *layers, const struct kvs_packing *packing)
{
    uint64_t common = 1;

    for (uint32_t f = 0; f < layers->n_families && common <= KVSHM_MAX_TOKENS; f++)
        common = kvs_lcm((uint32_t)common, packing->families[f].block_tokens);
    return common;
}

/* Whether the pool's other options would accept these block sizes. */
static bool suits_options(const struct search *search, const struct kvs_packing *packing)
{
    uint32_t every = search->pool->keep_every_tokens;

    for (uint32_t f = 0; f < search->layers->n_families; f++) {
        const struct kvs_family *family = &search->layers->families[f];
        bool is_sharded = family->kind->can_be_sharded;
        uint32_t rank_tokens = packing->families[f].block_tokens;
        uint64_t tokens =
            (uint64_t)rank_tokens * (is_sharded ? kvs_max(search->opts->cp_ranks, 1) : 1);

        if (family->kind->is_paged &&
            ((every != KVSHM_KEEP_ALL && every % tokens) ||
             tokens % kvs_max(search->pool->hash_tokens, 1) ||
             (is_sharded && rank_tokens % kvs_max(search->opts->cp_interleave, 1))))
            return false;
    }
    return true;
}

static uint32_t count_groups(const struct kvs_layers *layers, const struct kvs_packing *packing)
{
    uint32_t n_groups = 0;

    for (uint32_t f = 0; f < layers->n_families; f++)
        n_groups += packing->families[f].n_groups;
    return n_groups;
}

static bool has_too_many_groups(const struct kvs_layers *layers, const struct kvs_packing *packing)
{
    return count_groups(layers, packing) > kvs_max(MOST_GROUPS, layers->n_families);
}

/*
 * Besides padding, the cost counts the half block that is empty at each end of what a row holds,
 * and the half of a common multiple that each hit loses.
 */
static void judge(struct search *search, struct kvs_packing *packing)
{
    const struct kvs_layers *layers = search->layers;
    const uint32_t lengths[] = {kvs_min(SHORT_TOKENS, search->pool->max_seq_tokens),
                                search->pool->max_seq_tokens};
    double filled[KVSHM_MAX_GROUPS] = {0};
    double block_bytes = measure_pages(search, packing, filled);

    packing->waste = packing->cost = 1;
    for (size_t i = 0; block_bytes > 0 && i < KVS_COUNT(lengths); i++) {
        double ideal_bytes = 0;
        double n_blocks = 0;
        double n_empty = 0;

        for (uint32_t f = 0; f < layers->n_families; f++) {
            const struct kvs_family *family = &layers->families[f];
            double needed = needed_blocks(family, packing->families[f].block_tokens, lengths[i]);

            ideal_bytes += needed * filled[f];
            n_blocks += needed * packing->families[f].n_groups;
            if (follows_tokens(family))
                n_empty += (family->kind->keeps_all ? 0.5 : 1) * packing->families[f].n_groups;
        }

        double waste = n_blocks * block_bytes / ideal_bytes;
        double cost = (n_blocks + n_empty) * block_bytes / ideal_bytes;
        packing->waste = waste <= packing->waste ? packing->waste : waste;
        packing->cost = cost <= packing->cost ? packing->cost : cost;
    }
    packing->cost += (double)common_tokens(layers, packing) / 2 / SHORT_TOKENS +
                     GROUP_COST * count_groups(layers, packing);
    if (packing->waste > GOOD_WASTE) /* padding is lost in cached blocks too, unlike the rest */
        packing->cost += 2 * (packing->waste - GOOD_WASTE);
    if (!suits_options(search, packing))
        packing->cost = INFINITY;
}

/* ---- The first choice, which is vLLM's where a family's layers are alike ---- */

/* The least block size of at least n_tokens that the family's kernels can take. */
static uint64_t fit_block(const struct search *search, const struct kvs_family *family,
                          uint64_t n_tokens)
{
    if (family->fixed_tokens)
        return family->fixed_tokens;
    return kvs_round_up(n_tokens, kvs_lcm(search->pool->block_tokens, family->run_tokens));
}

/* The block size of states, and of the layers with token_bytes: a state must fit in their page. */
static uint64_t choose_base_tokens(const struct search *search, uint32_t token_bytes)
{
    const struct kvs_family *first = search->layers->families;
    const struct kvs_family *end = first + search->layers->n_families;
    uint64_t n_tokens = search->pool->block_tokens;

    for (const struct kvs_family *f = first; token_bytes && f < end; f++)
        if (f->kind->is_recurrent && !f->is_compact)
            n_tokens = kvs_max64(n_tokens, kvs_ceil_div(f->token_bytes, token_bytes));
    for (const struct kvs_family *f = first; f < end; f++)
        if (follows_tokens(f) &&
            (f->token_bytes == token_bytes || (f->fixed_tokens && f->kind->keeps_all)))
            n_tokens = fit_block(search, f, n_tokens);
    return n_tokens;
}

/*
 * A family with fewer bytes a token gets as many more tokens in a block, if that is a whole number
 * of times. That keeps the least common multiple of the sizes low, and hits must be multiples of
 * it.
 *
 * The search has other starts. Start 1 rounds that number down to a power of two. Each
 * later start s makes the largest pages s times as large, and fills the others as far as it can.
 */
static uint64_t scale_block(const struct search *search, uint64_t base_tokens, uint32_t most_bytes,
                            uint32_t own_bytes, uint32_t start)
{
    uint32_t times = kvs_max(most_bytes / own_bytes, 1);
    uint32_t unit = search->pool->block_tokens;

    if (start > 1)
        return kvs_max64(base_tokens * start * most_bytes / own_bytes / unit, 1) * unit;
    if (start == 1)
        return base_tokens << (31 - __builtin_clz(times));
    return base_tokens * (most_bytes % own_bytes ? 1 : times);
}

static enum kvshm_status choose_block_sizes(const struct search *search,
                                            struct kvs_packing *packing, uint32_t start)
{
    const struct kvs_layers *layers = search->layers;
    uint32_t token_bytes = 0;

    for (const struct kvs_family *f = layers->families; f < layers->families + layers->n_families;
         f++)
        if (follows_tokens(f) && !f->fixed_tokens)
            token_bytes = kvs_max(token_bytes, f->token_bytes);

    uint64_t base = kvs_min64(choose_base_tokens(search, token_bytes), KVSHM_MAX_TOKENS + 1);
    for (uint32_t f = 0; f < layers->n_families; f++) {
        const struct kvs_family *family = &layers->families[f];
        uint64_t tokens = fit_block(search, family,
                                    follows_tokens(family) ? scale_block(search, base, token_bytes,
                                                                         family->token_bytes, start)
                                                           : base);

        if (tokens > KVSHM_MAX_TOKENS ||
            (!family->kind->is_recurrent && tokens * family->token_bytes > MAX_PAGE_BYTES))
            return KVS_FAIL(KVSHM_INVALID,
                            "a page would have %" PRIu64 " tokens of %u bytes, which is too large",
                            tokens, family->token_bytes);
        packing->families[f].block_tokens = (uint32_t)tokens;
    }
    return KVSHM_OK;
}

/* Give no group more than `depth` layers in a stage. False if that takes too many groups. */
static bool deal_groups(const struct kvs_layers *layers, struct kvs_packing *packing,
                        uint32_t depth)
{
    for (uint32_t f = 0; f < layers->n_families; f++)
        packing->families[f].n_groups =
            layers->families[f].is_compact ? 1 : kvs_ceil_div(layers->families[f].depth, depth);
    return !has_too_many_groups(layers, packing);
}

/* The depth of the smallest family, or of the largest if all are about as large. */
static void choose_groups(const struct kvs_layers *layers, struct kvs_packing *packing)
{
    uint32_t least = KVSHM_MAX_LAYERS;
    uint32_t most = 1;

    for (const struct kvs_family *f = layers->families; f < layers->families + layers->n_families;
         f++) {
        least = f->is_compact ? least : kvs_min(least, f->depth);
        most = f->is_compact ? most : kvs_max(most, f->depth);
    }
    for (uint32_t depth = 2 * most < 3 * least ? most : least;
         !deal_groups(layers, packing, depth);)
        depth++;
}

/* ---- The search for a better one ---- */

static void try_family(struct search *search, struct kvs_packing *best, uint32_t f,
                       uint64_t block_tokens)
{
    const struct kvs_layers *layers = search->layers;
    struct kvs_packing tried = *best;

    if (block_tokens > KVSHM_MAX_TOKENS)
        return;
    tried.families[f].block_tokens = (uint32_t)block_tokens;
    for (tried.families[f].n_groups = 1;
         tried.families[f].n_groups <= layers->families[f].depth &&
         !has_too_many_groups(layers, &tried) && search->n_visits < MOST_VISITS;
         tried.families[f].n_groups++) {
        judge(search, &tried);
        if (tried.cost < best->cost)
            *best = tried;
    }
}

/* Change one family's groups and block size at a time, for as long as that gains anything. */
static void descend(struct search *search, struct kvs_packing *packing)
{
    const struct kvs_layers *layers = search->layers;

    judge(search, packing);
    for (double before = INFINITY; packing->cost < before;) {
        before = packing->cost;
        for (uint32_t f = 0; f < layers->n_families; f++) {
            const struct kvs_family *family = &layers->families[f];
            uint64_t tokens = packing->families[f].block_tokens;
            uint32_t most = follows_tokens(family) && !family->fixed_tokens ? MOST_SCALE : 1;

            for (uint32_t times = 1; !family->is_compact && times <= most; times++)
                for (uint32_t over = 1; over <= most; over++)
                    if (kvs_gcd(times, over) == 1 &&
                        fit_block(search, family, tokens * times / over) * over == tokens * times)
                        try_family(search, packing, f, tokens * times / over);
        }
    }
}

/* The families must change together to reach another depth, so start from each. */
static void search_from(struct search *search, struct kvs_packing start, struct kvs_packing *best)
{
    const struct kvs_layers *layers = search->layers;

    for (uint32_t depth = 1, n_groups = 0; depth <= layers->n_layers; depth++) {
        if (!deal_groups(layers, &start, depth) || count_groups(layers, &start) == n_groups)
            continue;
        n_groups = count_groups(layers, &start);

        struct kvs_packing found = start;
        descend(search, &found);
        if (found.cost < best->cost)
            *best = found;
    }
}

enum kvshm_status kvs_packing_choose(struct kvs_packing *packing, const struct kvs_layers *layers,
                                     const struct kvshm_layout_opts *opts,
                                     const struct kvshm_pool_opts *pool)
{
    struct search search = {layers, opts, pool, 0};
    bool may_interleave = opts->flags & KVSHM_LAYOUT_INTERLEAVE;

    if (choose_block_sizes(&search, packing, 0))
        return KVSHM_INVALID;
    choose_groups(layers, packing);
    judge(&search, packing);

    for (int interleaves = 0;
         interleaves <= may_interleave && (packing->waste > GOOD_WASTE || isinf(packing->cost));
         interleaves++) {
        for (uint32_t s = 0; s <= MOST_SCALE; s++) {
            struct kvs_packing start = {.is_interleaved = interleaves};

            search.n_visits = 0;
            if (!choose_block_sizes(&search, &start, s))
                search_from(&search, start, packing);
        }
    }
    return KVSHM_OK;
}
