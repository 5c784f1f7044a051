/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/support/support.h"

#define GIB (UINT64_C(1) << 30)

static struct kvshm_layer_opts layers[KVSHM_MAX_LAYERS];
static struct kvshm_layout_opts opts;
static struct kvshm_pool_opts pool;
static uint64_t free_bytes[2];

static void start(uint64_t first_bytes, uint64_t second_bytes)
{
    free_bytes[0] = first_bytes;
    free_bytes[1] = second_bytes;
    pool = (struct kvshm_pool_opts){sizeof(pool), .max_seqs = 8, .max_seq_tokens = 8192};
    opts = (struct kvshm_layout_opts){sizeof(opts), 0, layers, &pool, free_bytes, .n_ranks = 2};
}

static void add(uint32_t n_layers, const char *kind, uint32_t span_tokens, uint32_t bytes)
{
    while (n_layers--)
        layers[opts.n_layers++] = (struct kvshm_layer_opts){
            sizeof(*layers), .kind = kind, .span_tokens = span_tokens, .bytes = bytes};
}

static uint64_t page_bytes(const struct kvshm_layout *layout, uint32_t i)
{
    const struct kvshm_layer_opts *layer = layers[i].source ? layers[i].source : &layers[i];
    uint32_t n_tokens = layout->places[i].block_tokens;

    if (strcmp(layer->kind, "compressed") != 0)
        return (uint64_t)layer->bytes * (strcmp(layer->kind, "mamba") == 0 ? 1 : n_tokens);
    assert_int_equal(
        layout->pool->groups[layout->places[i].group].kernel_block_tokens % layer->span_tokens, 0);
    return (uint64_t)layer->bytes * n_tokens / layer->span_tokens;
}

/* Two layers' pages meet only if they are the same block's, in two groups of the same pool. */
static void assert_apart(const struct kvshm_layout *layout, uint32_t i, uint32_t j)
{
    const struct kvshm_place *a = &layout->places[i];
    const struct kvshm_place *b = &layout->places[j];
    uint64_t a_end = a->offset + page_bytes(layout, i);

    if (a->offset > b->offset || i == j || layers[i].stage != layers[j].stage || layers[i].source ||
        layers[j].source)
        return;
    if (a->buffer != b->buffer) {
        assert_true(a_end + a->page_stride * (a->n_blocks - 1) <= b->offset);
        return;
    }
    assert_true(a->page_stride == b->page_stride && a->n_blocks == b->n_blocks);
    assert_true(b->offset + page_bytes(layout, j) <= a->offset + a->page_stride);
    assert_true(a->group != b->group || a_end <= b->offset);
    assert_true(a->offset == b->offset || (opts.flags & KVSHM_LAYOUT_INTERLEAVE));
}

/* Pages hold their data and lie apart, within what the ranks have; and the pool opens. */
static const struct kvshm_layout *lay_out(void)
{
    const struct kvshm_layout *layout;

    assert_ok(kvshm_layout_create(&opts, &layout));
    for (uint32_t i = 0; i < opts.n_layers; i++) {
        const struct kvshm_place *place = &layout->places[i];
        const struct kvshm_group_opts *group = &layout->pool->groups[place->group];
        uint64_t bytes = page_bytes(layout, i);

        if (strcmp(layers[i].kind, "compressed") == 0) {
            assert_int_equal(layers[i].span_tokens % (group->span_tokens ? group->span_tokens : 1),
                             0);
        } else {
            assert_string_equal(group->kind, layers[i].kind);
            assert_int_equal(group->span_tokens, layers[i].span_tokens);
        }
        assert_true(layout->n_stages == 1 || group->stages >> layers[i].stage & 1);
        assert_true(
            place->page_stride == bytes ||
            (place->page_stride > bytes && group->kernel_block_tokens == group->block_tokens));
        assert_int_equal(place->offset % 256, 0);
        assert_true(place->offset + place->page_stride * (place->n_blocks - 1) + bytes <=
                    layout->stage_bytes[layers[i].stage]);
        for (uint32_t j = 0; j < opts.n_layers; j++)
            assert_apart(layout, i, j);
    }
    for (uint32_t rank = 0; rank < opts.n_ranks; rank++)
        assert_true(layout->stage_bytes[rank * layout->n_stages / opts.n_ranks] <=
                    free_bytes[rank]);
    close_group(open_group(
        (struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS, .n_stages = layout->n_stages},
        *layout->pool));
    return layout;
}

TEST(a_uniform_model_is_one_group_sized_for_the_fullest_rank)
{
    start(20 * GIB, 16 * GIB + 5);
    add(32, "full", 0, 4096);

    const struct kvshm_layout *layout = lay_out();
    assert_int_equal(layout->pool->n_groups, 1);
    assert_int_equal(layout->pool->n_blocks, 8192);
    assert_int_equal(layout->n_buffers, 32);
    assert_int_equal(layout->block_bytes, 2 << 20);
    assert_int_equal(layout->places[31].offset, 31 * GIB / 2);
    assert_int_equal(layout->places[31].page_stride, 65536);
    kvshm_layout_free(layout);
}

TEST(a_drafters_layer_marks_its_group_and_makes_none_of_its_own)
{
    start(GIB, GIB);
    add(33, "full", 0, 4096);
    layers[32].flags = KVSHM_GROUP_DRAFTER;

    const struct kvshm_layout *layout = lay_out();
    assert_int_equal(layout->pool->n_groups, 1);
    assert_int_equal(layout->pool->groups->flags, KVSHM_GROUP_DRAFTER);
    kvshm_layout_free(layout);
}

/* Gemma 3 27B: five windows to each full layer, and two left over. */
TEST(windows_are_dealt_into_groups_as_large_as_the_full_one)
{
    start(10 * GIB, 10 * GIB);
    for (int i = 0; i < 62; i++)
        add(1, i % 6 == 5 ? "full" : "window", i % 6 == 5 ? 0 : 1024, 8192);

    const struct kvshm_layout *layout = lay_out();
    assert_int_equal(layout->pool->n_groups, 6 + 1);
    assert_int_equal(layout->n_buffers, 10);
    assert_int_equal(layout->pool->n_blocks, 8192);
    kvshm_layout_free(layout);
}

TEST(attention_blocks_grow_until_a_state_fits_in_a_page)
{
    start(8 * GIB, 8 * GIB);
    for (int i = 0; i < 12; i++) {
        add(3, "mamba", 0, 1097728);
        add(1, "full", 0, 2048);
    }

    const struct kvshm_layout *layout = lay_out();
    const struct kvshm_group_opts *full = &layout->pool->groups[layout->places[3].group];
    assert_int_equal(layout->pool->n_groups, 4);
    assert_int_equal(full->block_tokens, 544);
    assert_int_equal(full->kernel_block_tokens, 16);
    assert_int_equal(layout->places[0].page_stride, 544 * 2048);
    kvshm_layout_free(layout);
}

TEST(smaller_tokens_get_larger_blocks_or_a_padded_page_that_is_not_split)
{
    start(GIB, GIB);
    add(2, "full", 0, 4096);
    add(2, "window", 512, 1024);
    add(1, "chunked", 512, 2048);
    add(1, "chunked", 512, 1500);

    const struct kvshm_layout *layout = lay_out();
    const struct kvshm_group_opts *groups = layout->pool->groups;
    assert_int_equal(groups[1].block_tokens, 64);
    assert_int_equal(groups[1].kernel_block_tokens, 16);
    assert_int_equal(groups[2].block_tokens, 32);
    assert_int_equal(groups[2].kernel_block_tokens, 32);
    assert_int_equal(layout->block_bytes, 2 * 65536);
    kvshm_layout_free(layout);
}

TEST(compact_states_get_buffers_of_their_own_and_leave_blocks_small)
{
    start(GIB, GIB);
    pool.flags = KVSHM_POOL_NO_CACHING;
    pool.draft_tokens = 1;
    add(2, "full", 0, 2048);
    add(6, "mamba", 0, 1 << 20);
    for (int i = 2; i < 8; i++)
        layers[i].flags = KVSHM_GROUP_COMPACT;

    const struct kvshm_layout *layout = lay_out();
    assert_int_equal(layout->places[0].block_tokens, 16);
    assert_int_equal(layout->places[7].n_blocks, 18);
    assert_int_equal(layout->pool->n_blocks, (1024 - 6 * 18) * 16);
    kvshm_layout_free(layout);
}

TEST(a_rank_places_its_layers_for_the_size_that_the_leader_chose)
{
    start(0, 0);
    opts.free_bytes = NULL;
    opts.n_ranks = 0;
    pool.n_blocks = 1000;
    add(1, "full", 0, 100);
    add(15, "window", 64, 100);

    const struct kvshm_layout *layout = lay_out();
    assert_int_equal(layout->pool->n_groups, 16);
    assert_int_equal(layout->bytes, layout->n_buffers * 1600 * 1000);
    kvshm_layout_free(layout);
}

/* What the blocks of a sequence take, over the bytes of the tokens that its layers attend to. */
static double waste_at(const struct kvshm_layout *layout, uint32_t n_tokens)
{
    double taken = 0;
    double ideal = 0;

    for (const struct kvshm_group_opts *g = layout->pool->groups;
         g < layout->pool->groups + layout->pool->n_groups; g++)
        taken += (double)layout->block_bytes * (g->span_tokens ? g->span_tokens : n_tokens) /
                 g->block_tokens;
    for (uint32_t i = 0; i < opts.n_layers; i++)
        ideal +=
            (double)layers[i].bytes * (layers[i].span_tokens ? layers[i].span_tokens : n_tokens);
    return taken / ideal;
}

TEST(gpt_oss_in_fp8_with_a_bf16_drafter_wastes_under_a_tenth_and_says_how_much)
{
    start(8 * GIB, 8 * GIB);
    pool.max_seq_tokens = 1 << 17;
    for (int i = 0; i < 18; i++) {
        add(1, "window", 128, 1024);
        add(1, "full", 0, 1024);
    }
    add(1, "full", 0, 2048);
    layers[36].flags = KVSHM_GROUP_DRAFTER;

    const struct kvshm_layout *layout = lay_out();
    assert_int_equal(layout->pool->n_groups, 2);
    assert_true(waste_at(layout, 1 << 17) < layout->waste && layout->waste < 1.01);
    assert_float_equal(layout->waste, waste_at(layout, 4096), 1e-6);
    kvshm_layout_free(layout);
}

TEST(layers_of_any_sizes_lie_apart_and_interleaving_leaves_little_waste)
{
    static const char *const kinds[] = {"full",       "window", "chunked",
                                        "compressed", "mamba",  "circular"};
    static const uint32_t spans[] = {0, 512, 2048, 4, 0, 4};
    uint64_t random = 1;
    double sums[2] = {0};

    for (int round = 0; round < 60; round++) {
        start(4 * GIB, 3 * GIB);
        add(4, "full", 0, 2048);
        for (uint32_t n = 1 + next_random(&random, 4); n--;) {
            uint32_t k = next_random(&random, COUNT(kinds));

            add(1 + next_random(&random, 20), kinds[k], spans[k],
                (1 + next_random(&random, 40)) * (k == 4 ? 50000 : 132));
        }
        for (uint32_t i = 0; round % 3 == 0 && i < opts.n_layers; i++)
            layers[i].stage = i % 2;
        for (opts.flags = 0; opts.flags <= KVSHM_LAYOUT_INTERLEAVE; opts.flags++) {
            const struct kvshm_layout *layout = lay_out();

            assert_in_range(layout->pool->n_groups, 1, 16);
            sums[opts.flags] += layout->waste / 60;
            kvshm_layout_free(layout);
        }
    }
    print_message("mean waste %.3f, and %.3f interleaved\n", sums[0], sums[1]);
    assert_true(sums[1] < 1.1 && sums[1] < sums[0]);
}

TEST(an_indexer_and_compressed_layers_share_a_group_and_a_circular_buffer_is_compact)
{
    start(GIB, GIB);
    pool.draft_tokens = 1;
    add(3, "compressed", 4, 584);
    add(3, "compressed", 4, 132);
    add(2, "compressed", 128, 584);
    add(3, "circular", 4, 512);

    const struct kvshm_layout *layout = lay_out();
    const struct kvshm_group_opts *groups = layout->pool->groups;
    assert_int_equal(layout->pool->n_groups, 2);
    assert_true(groups[0].span_tokens == 4 && groups[0].block_tokens == 128);
    assert_true(groups[1].flags == KVSHM_GROUP_COMPACT && groups[1].block_tokens == 8);
    assert_int_equal(layout->block_bytes, 3 * 32 * (584 + 132) + 2 * 584);
    assert_float_equal(layout->waste, 1, 1e-6);
    kvshm_layout_free(layout);
}

TEST(a_layer_that_shares_kv_gets_its_sources_place_and_takes_no_memory)
{
    const struct kvshm_layout *layout;

    start(GIB, GIB);
    add(1, "window", 512, 2048);
    add(1, "full", 0, 2048);
    add(2, "window", 512, 0);
    layers[2].source = &layers[0];
    layers[3].source = &layers[2];
    assert_ok(kvshm_layout_create(&opts, &layout));
    assert_int_equal(layout->block_bytes, 16 * 2048);
    assert_memory_equal(&layout->places[2], &layout->places[0], sizeof(*layout->places));
    assert_memory_equal(&layout->places[3], &layout->places[0], sizeof(*layout->places));
    kvshm_layout_free(layout);

    layers[3].source = &layers[1];
    assert_status(kvshm_layout_create(&opts, &layout), KVSHM_INVALID);
    assert_error_has("layer 3: its source, layer 1, has another kind, span, stage");
    layers[3].source = &layers[0];
    layers[3].block_tokens = 256;
    assert_status(kvshm_layout_create(&opts, &layout), KVSHM_INVALID);
    layers[3].source = &layers[3];
    assert_status(kvshm_layout_create(&opts, &layout), KVSHM_INVALID);
    assert_error_has("layer 3: its source is no earlier layer");
}

TEST(each_stage_has_its_own_buffers_and_the_tightest_sizes_the_pool)
{
    start(GIB, 3 * GIB);
    add(2, "full", 0, 4096);
    add(8, "full", 0, 4096);
    add(8, "window", 512, 4096);
    for (int i = 2; i < 18; i++)
        layers[i].stage = 1;

    const struct kvshm_layout *layout = lay_out();
    assert_int_equal(layout->pool->n_blocks, 3 * 2048);
    assert_true(layout->stage_bytes[0] == 3 * GIB / 4 && layout->stage_bytes[1] == 3 * GIB);
    assert_true(layout->pool->groups[0].stages == 3 && layout->pool->groups[1].stages == 2);
    kvshm_layout_free(layout);

    free_bytes[1] = UINT64_MAX;
    layout = lay_out();
    assert_int_equal(layout->pool->n_blocks, 4 * 2048);
    kvshm_layout_free(layout);

    layers[0].stage = 3;
    assert_status(kvshm_layout_create(&opts, &layout), KVSHM_INVALID);
    assert_error_has("stage 2 has no layer");
}

TEST(what_cannot_be_laid_out_is_refused_with_the_rank_or_the_layer)
{
    const struct kvshm_layout *layout;

    start(GIB, 100000);
    add(2, "full", 0, 4096);
    assert_status(kvshm_layout_create(&opts, &layout), KVSHM_NEVER_FITS);
    assert_error_has("rank 1 has 100000 bytes free, but 2 blocks take 262144");
    assert_null(layout);

    free_bytes[0] = free_bytes[1] = 80 * GIB;
    opts.int32_element_bytes = 2;
    assert_status(kvshm_layout_create(&opts, &layout), KVSHM_INVALID);
    assert_error_has("655360 blocks of 32768 elements each overflow 32 bits");

    add(1, "full", 0, 0);
    assert_status(kvshm_layout_create(&opts, &layout), KVSHM_INVALID);
    assert_error_has("layer 2: it has no bytes");
    layers[2] = (struct kvshm_layer_opts){sizeof(*layers), .kind = "ring", .bytes = 1};
    assert_status(kvshm_layout_create(&opts, &layout), KVSHM_INVALID);
    assert_error_has("layer 2: there is no cache kind \"ring\"");
    assert_status(kvshm_layout_create(NULL, &layout), KVSHM_INVALID);
}

TEST(sizes_of_two_to_three_fit_exactly_unless_the_pools_options_forbid_those_blocks)
{
    start(8 * GIB, 8 * GIB);
    add(10, "full", 0, 2048);
    add(50, "window", 1024, 3072);

    const struct kvshm_layout *layout = lay_out();
    assert_float_equal(layout->waste, 1, 1e-6);
    assert_int_equal(layout->places[0].block_tokens, 48);
    kvshm_layout_free(layout);

    pool.keep_every_tokens = 1024;
    layout = lay_out();
    assert_true(layout->waste > 1);
    kvshm_layout_free(layout);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_uniform_model_is_one_group_sized_for_the_fullest_rank),
        CASE(a_drafters_layer_marks_its_group_and_makes_none_of_its_own),
        CASE(windows_are_dealt_into_groups_as_large_as_the_full_one),
        CASE(attention_blocks_grow_until_a_state_fits_in_a_page),
        CASE(smaller_tokens_get_larger_blocks_or_a_padded_page_that_is_not_split),
        CASE(compact_states_get_buffers_of_their_own_and_leave_blocks_small),
        CASE(a_rank_places_its_layers_for_the_size_that_the_leader_chose),
        CASE(gpt_oss_in_fp8_with_a_bf16_drafter_wastes_under_a_tenth_and_says_how_much),
        CASE(layers_of_any_sizes_lie_apart_and_interleaving_leaves_little_waste),
        CASE(an_indexer_and_compressed_layers_share_a_group_and_a_circular_buffer_is_compact),
        CASE(a_layer_that_shares_kv_gets_its_sources_place_and_takes_no_memory),
        CASE(each_stage_has_its_own_buffers_and_the_tightest_sizes_the_pool),
        CASE(what_cannot_be_laid_out_is_refused_with_the_rank_or_the_layer),
        CASE(sizes_of_two_to_three_fit_exactly_unless_the_pools_options_forbid_those_blocks),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
