/* SPDX-License-Identifier: Apache-2.0 */
/* Allocates the miniature cache, and finds blocks in it through the uploaded tables. */
#include "src/cli/replay/mini_kv/pages.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "src/cli/common/cache_group.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/replay/protocol.h"
#include "src/trace/scramble.h"

static uint32_t *alloc_pages(const struct mini_kv *kv, uint32_t n_blocks)
{
    uint32_t *pages = calloc(n_blocks, kv->page_tokens * sizeof(*pages));

    if (!pages)
        exit(FAIL(EXIT_FAILED,
                  "a rank has no memory for %u blocks of %zu bytes: lower --blocks, --block-size "
                  "or --token-bytes",
                  n_blocks, kv->page_tokens * sizeof(*pages)));
    return pages;
}

/* All that makes one replay's KV useless to another. */
static uint64_t model_seed(const struct replay_job *job)
{
    uint64_t seed =
        scramble((uint64_t)job->token_bytes << 32 | (job->n_stages - 1) << 16 | job->n_ranks);

    for (const char *c = job->model_id; *c; c++)
        seed = scramble(seed + (unsigned char)*c);
    return seed;
}

static uint32_t span_if(const struct cache_group *spec, const char *kind)
{
    return strcmp(spec->kind, kind) == 0 ? spec->opts.span_tokens : 0;
}

/* False if this rank's stage has no layers in cache group g. */
static bool open_group(struct mini_kv *kv, struct mini_group *group, uint32_t g,
                       const struct replay_job *job)
{
    const struct cache_group *spec = &job->groups[g];

    if (kvshm_worker_view(kv->worker, g, &group->view))
        return false;
    group->id = g;
    group->block_tokens = group->view->content == KVSHM_CONTENT_STATE
                              ? 1
                              : group->view->block_tokens * group->view->split;
    group->window_tokens = span_if(spec, "window");
    group->chunk_tokens = span_if(spec, "chunked");
    group->pooled_tokens = span_if(spec, "compressed");
    group->run_tokens = span_if(spec, "circular");
    group->checkpoint_align = spec->opts.checkpoint_align;
    group->salt = (uint32_t)scramble(
        model_seed(job) + (uint64_t)kvshm_worker_get(kv->worker)->rank * KVSHM_MAX_GROUPS + g);
    return true;
}

void mini_pages_init(struct mini_kv *kv, struct kvshm_worker *worker,
                     const struct kvshm_pool_info *pool, const struct replay_job *job)
{
    /* Enough for any download: a slot mapping, the blocks to clear or to copy, or a row. */
    size_t scratch_items = (size_t)pool->max_step_tokens + pool->n_blocks +
                           (size_t)2 * pool->max_seqs * pool->n_groups;
    bool needs_drafter = pool->peek_tokens;

    *kv = (struct mini_kv){
        .worker = worker, .pool = pool, .page_tokens = 1, .n_rows = pool->max_seqs};
    for (uint32_t g = 0; g < pool->n_groups; g++) {
        struct mini_group *group = &kv->groups[kv->n_groups];

        if (!open_group(kv, group, g, job))
            continue;
        kv->n_groups++;
        group->peeks = needs_drafter && group->view->content == KVSHM_CONTENT_TOKENS;
        needs_drafter &= !group->peeks;
        if (group->block_tokens > kv->page_tokens)
            kv->page_tokens = group->block_tokens;
        scratch_items += group->view->row_width;
    }
    if (__builtin_mul_overflow(kv->page_tokens, job->token_bytes, &kv->page_tokens))
        exit(FAIL(EXIT_FAILED,
                  "a block would have over 4 GiB: lower --block-size or --token-bytes"));
    kv->page_tokens /= sizeof(*kv->pages);
    kv->contexts = must_alloc(pool->max_seqs, sizeof(*kv->contexts));
    kv->pages = alloc_pages(kv, pool->n_blocks);
    for (struct mini_group *g = kv->groups; g < kv->groups + kv->n_groups; g++)
        g->pages = job->groups[g->id].opts.flags & KVSHM_GROUP_COMPACT
                       ? alloc_pages(kv, g->view->n_blocks)
                       : kv->pages;
    if (strcmp(kvshm_worker_get(worker)->device, "host") != 0)
        kv->scratch = must_alloc(scratch_items, sizeof(int64_t));
}

void mini_pages_destroy(struct mini_kv *kv)
{
    for (uint32_t row = 0; row < kv->n_rows; row++)
        mini_context_restart(&kv->contexts[row], 0, 0);
    for (uint32_t g = 0; g < kv->n_groups; g++)
        if (kv->groups[g].pages != kv->pages)
            free(kv->groups[g].pages);
    free(kv->contexts);
    free(kv->pages);
    free(kv->scratch);
}

void mini_mismatch(struct mini_kv *kv, uint32_t row, uint32_t position, uint64_t count,
                   const char *what)
{
    if (!kv->mismatches && !kv->status)
        complain("rank %u: request %" PRIu64 ", row %u, near position %u: %s",
                 kvshm_worker_get(kv->worker)->rank, kv->contexts[row].request_id, row, position,
                 what);
    kv->mismatches += count;
}

const void *mini_fetch(struct mini_kv *kv, const void *array, size_t bytes)
{
    if (!kv->scratch)
        return array;
    if (!kv->status)
        kv->status =
            kvshm_worker_download(kv->worker, kv->scratch, array, bytes, REPLAY_TIMEOUT_MS);
    if (kv->status) /* the step will fail; until then, let it read only null blocks */
        memset(kv->scratch, 0, bytes);
    return kv->scratch;
}

const int32_t *mini_cells(struct mini_kv *kv, const struct mini_group *group, uint32_t row,
                          uint32_t first, uint32_t end)
{
    return mini_fetch(kv, group->view->table + (size_t)row * group->view->row_width + first,
                      (end - first) * sizeof(int32_t));
}

uint32_t *mini_block(const struct mini_kv *kv, const struct mini_group *group, int64_t id)
{
    const struct kvshm_view *view = group->view;
    int64_t page = view->split == 1 ? id : id / view->split;

    if (page <= KVSHM_NULL_BLOCK || page >= view->n_blocks)
        return NULL;
    return group->pages + page * kv->page_tokens + (id - page * view->split) * view->block_tokens;
}
