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
        layers[opts.n_layers++] =
            (struct kvshm_layer_opts){sizeof(*layers), 0, kind, span_tokens, bytes};
}

/* Pages hold their data; those of one group, or of two buffers, never meet; and the pool opens. */
static const struct kvshm_layout *lay_out(void)
{
    const struct kvshm_layout *layout;

    assert_ok(kvshm_layout_create(&opts, &layout));
    for (uint32_t i = 0; i < opts.n_layers; i++) {
        const struct kvshm_place *place = &layout->places[i];
        const struct kvshm_group_opts *group = &layout->pool->groups[place->group];
        uint64_t end = place->offset + place->page_stride * place->n_blocks;
        bool is_state = strcmp(layers[i].kind, "mamba") == 0;

        assert_string_equal(group->kind, layers[i].kind);
        assert_int_equal(group->span_tokens, layers[i].span_tokens);
        assert_true(place->page_stride >=
                    (uint64_t)layers[i].bytes * (is_state ? 1 : group->block_tokens));
        assert_true(place->offset % 256 == 0 && end <= layout->bytes);
        for (const struct kvshm_place *other = layout->places;
             other < layout->places + opts.n_layers; other++) {
            if (other->buffer != place->buffer)
                assert_true(other->offset < place->offset || other->offset >= end);
            else if (other != place)
                assert_true(other->group != place->group &&
                            other->page_stride == place->page_stride);
        }
    }
    for (uint32_t rank = 0; rank < opts.n_ranks; rank++)
        assert_true(layout->bytes <= free_bytes[rank]);
    close_group(open_alone(*layout->pool));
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
    add(200, "window", 64, 100);

    const struct kvshm_layout *layout = lay_out();
    assert_int_equal(layout->pool->n_groups, 16);
    assert_int_equal(layout->bytes, layout->n_buffers * 1600 * 1000);
    kvshm_layout_free(layout);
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
        CASE(what_cannot_be_laid_out_is_refused_with_the_rank_or_the_layer),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
