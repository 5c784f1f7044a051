/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cli/mini_kv.h"

#include <stdlib.h>
#include <string.h>

#include "src/cli/replay.h"

void mini_kv_open(struct mini_kv *kv, struct kvshm_worker *worker,
                  const struct kvshm_pool_info *pool)
{
    size_t scratch_items = pool->max_step_tokens;

    *kv = (struct mini_kv){.worker = worker, .pool = pool, .page_tokens = 1};
    for (uint32_t g = 0; g < pool->n_groups; g++) {
        kvshm_worker_view(worker, g, &kv->views[g]);
        if (kv->views[g]->block_tokens > kv->page_tokens)
            kv->page_tokens = kv->views[g]->block_tokens;
        if (kv->views[g]->row_width > scratch_items)
            scratch_items = kv->views[g]->row_width;
    }
    kv->contexts = must_alloc(pool->max_seqs, sizeof(*kv->contexts));
    kv->pages = calloc(pool->n_blocks, kv->page_tokens * sizeof(*kv->pages));
    if (!kv->pages)
        exit(FAIL(EXIT_FAILED,
                  "a rank has no memory for %u blocks of %u tokens, at 4 bytes a token: lower "
                  "--blocks or --block-size",
                  pool->n_blocks, kv->page_tokens));
    if (strcmp(kvshm_worker_get(worker)->device, "host") != 0)
        kv->scratch = must_alloc(scratch_items, sizeof(int64_t));
}

void mini_kv_close(struct mini_kv *kv)
{
    for (uint32_t row = 0; row < kv->pool->max_seqs; row++)
        free(kv->contexts[row].fingerprints);
    free(kv->contexts);
    free(kv->pages);
    free(kv->scratch);
}

void mini_kv_restart(struct mini_kv *kv, uint32_t row, uint64_t request_id)
{
    free(kv->contexts[row].fingerprints);
    kv->contexts[row] = (struct mini_context){.request_id = request_id, .chain = 1};
}

void mini_kv_append(struct mini_kv *kv, uint32_t row, const uint32_t *tokens, uint32_t n_tokens)
{
    struct mini_context *context = &kv->contexts[row];
    uint32_t end = context->n_tokens + n_tokens;
    uint64_t chain = context->chain;

    if (end > context->capacity) {
        context->capacity = end + end / 4 + 64;
        context->fingerprints =
            must_resize(context->fingerprints, context->capacity, sizeof(uint32_t));
    }

    uint32_t *fingerprints = context->fingerprints + context->n_tokens;
    for (uint32_t i = 0; i < n_tokens; i++) {
        chain = ((chain << 32 | chain >> 32) + tokens[i] + 1) * UINT64_C(0x9e3779b97f4a7c15);
        fingerprints[i] = (uint32_t)(chain >> 32);
    }
    context->chain = chain;
    context->n_tokens = end;
}

void mini_kv_mismatch(struct mini_kv *kv, uint32_t row, uint32_t position, uint64_t count,
                      const char *what)
{
    if (!kv->mismatches)
        complain("rank %u: request %" PRIu64 ", row %u, near position %u: %s",
                 kvshm_worker_get(kv->worker)->rank, kv->contexts[row].request_id, row, position,
                 what);
    kv->mismatches += count;
}

static uint32_t salt_of(const struct mini_kv *kv, uint32_t group)
{
    return (uint32_t)scramble(1 + kvshm_worker_get(kv->worker)->rank * KVSHM_MAX_GROUPS + group);
}

/* Points *array at a copy in host memory, unless it is there already. */
static enum kvshm_status fetch(struct mini_kv *kv, const void **array, size_t bytes)
{
    const void *on_device = *array;

    if (!kv->scratch)
        return KVSHM_OK;
    *array = kv->scratch;
    return kvshm_worker_download(kv->worker, kv->scratch, on_device, bytes, REPLAY_TIMEOUT_MS);
}

static void check_positions(struct mini_kv *kv, const struct kvshm_step *step,
                            const int64_t *positions)
{
    for (const struct kvshm_entry *e = step->entries; e < step->entries + step->n_entries; e++) {
        uint32_t n_wrong = 0;

        for (uint32_t i = 0; i < e->n_tokens; i++)
            n_wrong += *positions++ != e->computed_tokens + i;
        if (n_wrong)
            mini_kv_mismatch(kv, e->row, e->computed_tokens, n_wrong, "the positions are wrong");
    }
}

static uint64_t write_group(struct mini_kv *kv, const struct kvshm_step *step, uint32_t group,
                            const int64_t *slots)
{
    uint64_t block_tokens = kv->views[group]->block_tokens;
    uint64_t n_slots = kv->pool->n_blocks * block_tokens;
    uint64_t padding = kv->page_tokens - block_tokens;
    uint32_t salt = salt_of(kv, group);
    uint64_t sum = 0;

    for (const struct kvshm_entry *e = step->entries; e < step->entries + step->n_entries; e++) {
        const struct mini_context *context = &kv->contexts[e->row];
        uint32_t first = context->n_tokens - e->n_tokens;

        for (uint32_t i = 0; i < e->n_tokens; i++) {
            uint64_t slot = (uint64_t)*slots++;

            sum += slot * (first + i + 1);
            if (slot < block_tokens || slot >= n_slots)
                mini_kv_mismatch(kv, e->row, first + i, 1, "its slot is in no usable block");
            else
                kv->pages[padding ? slot + slot / block_tokens * padding : slot] =
                    context->fingerprints[first + i] ^ salt;
        }
    }
    return sum;
}

enum kvshm_status mini_kv_write(struct mini_kv *kv, const struct kvshm_step *step, uint64_t *digest)
{
    size_t bytes = step->n_tokens * sizeof(int64_t);
    const void *array = kv->views[0]->positions;
    enum kvshm_status status = fetch(kv, &array, bytes);

    if (!status)
        check_positions(kv, step, array);
    for (uint32_t g = 0; !status && g < kv->pool->n_groups; g++) {
        array = kv->views[g]->slots;
        status = fetch(kv, &array, bytes);
        if (!status)
            *digest = scramble(*digest + write_group(kv, step, g, array));
    }
    return status;
}

static void verify_group(struct mini_kv *kv, uint32_t row, uint32_t n_tokens, uint32_t group,
                         const int32_t *blocks)
{
    const uint32_t *expected = kv->contexts[row].fingerprints;
    uint32_t block_tokens = kv->views[group]->block_tokens;
    uint32_t salt = salt_of(kv, group);

    for (uint32_t first = 0; first < n_tokens; first += block_tokens) {
        uint32_t n = n_tokens - first < block_tokens ? n_tokens - first : block_tokens;
        uint32_t block = (uint32_t)*blocks++;
        uint32_t n_wrong = n;

        if (block != KVSHM_NULL_BLOCK && block < kv->pool->n_blocks) {
            const uint32_t *page = kv->pages + (size_t)block * kv->page_tokens;

            for (uint32_t i = 0; i < n; i++)
                n_wrong -= page[i] == (expected[first + i] ^ salt);
        }
        if (n_wrong)
            mini_kv_mismatch(kv, row, first, n_wrong, "its block holds other KV than its own");
    }
}

enum kvshm_status mini_kv_verify(struct mini_kv *kv, uint32_t row, uint32_t n_tokens)
{
    for (uint32_t g = 0; g < kv->pool->n_groups; g++) {
        const struct kvshm_view *view = kv->views[g];
        const void *blocks = view->table + (size_t)row * view->row_width;
        size_t n_blocks = (n_tokens + view->block_tokens - 1) / view->block_tokens;
        enum kvshm_status status = fetch(kv, &blocks, n_blocks * sizeof(int32_t));

        if (status)
            return status;
        verify_group(kv, row, n_tokens, g, blocks);
    }
    kv->verified_tokens += n_tokens;
    return KVSHM_OK;
}
