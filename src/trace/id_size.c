/* SPDX-License-Identifier: Apache-2.0 */
/* Narrows the possible tokens per id with each row's length and number of ids. */
#include "src/trace/id_size.h"

#include <inttypes.h>

#include "src/trace/text.h"

static const struct token_range any = {1, UINT32_MAX};
static const struct token_range none = {1, 0};

struct id_size id_size_start(uint32_t given)
{
    return (struct id_size){given, any, any};
}

static bool is_empty(struct token_range range)
{
    return range.least > range.most;
}

static struct token_range overlap(struct token_range a, struct token_range b)
{
    return (struct token_range){a.least > b.least ? a.least : b.least,
                                a.most < b.most ? a.most : b.most};
}

/* n ids of T tokens need (n - 1) * T < length <= n * T. */
static struct token_range range_with_tail(const struct id_counts *row)
{
    uint64_t length = row->input_tokens;
    uint64_t n = row->n_ids;

    if (row->has_output_ids || !n)
        return none;
    return (struct token_range){(length + n - 1) / n, n > 1 ? (length - 1) / (n - 1) : any.most};
}

/* They need n * T <= length < (n + 1) * T, and the output's ids must fit too. */
static struct token_range range_of_whole_blocks(const struct id_counts *row)
{
    uint64_t length = row->input_tokens;
    uint64_t n = row->n_ids;
    struct token_range all = {1, (length + row->output_tokens) / (n + row->n_output_ids)};

    return overlap(all, (struct token_range){length / (n + 1) + 1, n ? length / n : any.most});
}

/* With output_hash_ids, either list may stop short. */
static enum kvshm_status check_given(uint64_t given, const struct text *text,
                                     const struct id_counts *row)
{
    uint64_t n_whole = row->input_tokens / given;
    uint64_t n_with_tail = (row->input_tokens + given - 1) / given;
    uint64_t n_completed = ((uint64_t)row->input_tokens + row->output_tokens) / given - n_whole;

    if (row->has_output_ids ? row->n_ids > n_whole
                            : row->n_ids != n_whole && row->n_ids != n_with_tail)
        return ROW_FAIL(
            text, "%u tokens at %" PRIu64 " tokens per id need %" PRIu64 " hash_ids, not %" PRIu64,
            row->input_tokens, given, row->has_output_ids ? n_whole : n_with_tail, row->n_ids);
    if (row->n_output_ids > n_completed)
        return ROW_FAIL(text,
                        "the output completes %" PRIu64 " blocks of %" PRIu64
                        " tokens, but the row has %" PRIu64 " output_hash_ids",
                        n_completed, given, row->n_output_ids);
    return KVSHM_OK;
}

static enum kvshm_status fail_conflict(const struct text *text, const struct id_counts *row,
                                       struct token_range own, struct token_range before)
{
    bool is_larger = own.least > before.most;

    if (is_empty(own))
        return ROW_FAIL(text, "%u tokens cannot be split evenly over %" PRIu64 " hash_ids%s",
                        row->input_tokens, row->n_ids,
                        row->n_output_ids ? " so that the output_hash_ids fit" : "");
    return ROW_FAIL(text,
                    "%" PRIu64 " hash_ids for %u tokens mean %s %" PRIu64
                    " tokens per id, but the rows before mean %s %" PRIu64,
                    row->n_ids, row->input_tokens, is_larger ? "at least" : "at most",
                    is_larger ? own.least : own.most, is_larger ? "at most" : "at least",
                    is_larger ? before.most : before.least);
}

enum kvshm_status id_size_add_row(struct id_size *size, const struct text *text,
                                  const struct id_counts *row)
{
    if (!row->n_ids && !row->n_output_ids)
        return KVSHM_OK;
    if (size->given)
        return check_given(size->given, text, row);

    struct token_range with_tail = overlap(size->with_tail, range_with_tail(row));
    struct token_range whole_blocks = overlap(size->whole_blocks, range_of_whole_blocks(row));
    if (!is_empty(with_tail) || !is_empty(whole_blocks)) {
        *size = (struct id_size){0, with_tail, whole_blocks};
        return KVSHM_OK;
    }
    if (!is_empty(size->with_tail) && !row->has_output_ids)
        return fail_conflict(text, row, range_with_tail(row), size->with_tail);
    if (is_empty(size->whole_blocks))
        return ROW_FAIL(text, "the row has output_hash_ids, but the rows before have ids for "
                              "partial blocks; give --tokens-per-id");
    return fail_conflict(text, row, range_of_whole_blocks(row), size->whole_blocks);
}

/* The range's only value, or its only power of two, since that is what producers use; or zero. */
static uint64_t likely_value(struct token_range range)
{
    uint64_t power = 1;

    while (power < range.least)
        power *= 2;
    if (power <= range.most && 2 * power > range.most)
        return power;
    return range.least == range.most ? range.least : 0;
}

enum kvshm_status id_size_choose(const struct id_size *size, const struct text *text,
                                 uint32_t *tokens_per_id)
{
    struct token_range open = is_empty(size->with_tail) ? size->whole_blocks : size->with_tail;
    uint64_t value = size->given;

    /* If no row has two ids, every value gives the same prompts. */
    if (!value && size->with_tail.most == any.most) {
        value = likely_value((struct token_range){open.least, 2 * open.least - 1});
        value = value > any.most ? open.least : value;
    }
    if (!value)
        value = likely_value(size->with_tail);
    if (!value) {
        value = likely_value(size->whole_blocks);
        if (!is_empty(size->with_tail) && (value & (value - 1)))
            value = 0;
    }
    if (!value)
        return ROW_FAIL(text,
                        "an id could stand for %" PRIu64 " to %" PRIu64
                        " tokens; say how many with --tokens-per-id",
                        open.least, open.most);
    *tokens_per_id = (uint32_t)value;
    return KVSHM_OK;
}
