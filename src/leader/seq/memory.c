/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/seq/memory.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "src/base/text.h"

enum {
    MAX_MOVED_TOKENS =
        8192, /* a longer prompt starts in its mapping, so that no admission copies it */
    MAX_SPARE_TOKENS = 65536 /* a mapping that has held more is not used again */
};

static size_t count_keys(const struct kvs_config *config, size_t n_tokens)
{
    return config->caching ? n_tokens / config->hash_tokens : 0;
}

/* The keys come first, and then the tokens. */
static size_t text_bytes(const struct kvs_config *config, size_t n_tokens)
{
    return count_keys(config, n_tokens) * sizeof(struct kvs_key) + n_tokens * sizeof(uint32_t);
}

static void place_text(const struct kvs_config *config, struct kvs_seq *seq, void *memory,
                       uint32_t capacity_tokens)
{
    seq->memory.capacity_tokens = capacity_tokens;
    seq->info.keys = memory;
    seq->keys = memory;
    seq->info.tokens = seq->tokens = (uint32_t *)(seq->keys + count_keys(config, capacity_tokens));
}

/* The step that computes the longest sequence's last token samples one more. */
static uint32_t mapping_tokens(const struct kvs_config *config)
{
    return config->max_seq_tokens + 1;
}

static size_t mapping_bytes(const struct kvs_config *config)
{
    return text_bytes(config, mapping_tokens(config));
}

enum kvshm_status kvs_seq_memory_reserve(struct kvs_seqs *seqs)
{
    if (seqs->spares.n)
        return KVSHM_OK;

    size_t bytes = mapping_bytes(&seqs->cache->config);
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        return KVS_FAIL(KVSHM_NO_MEMORY, "cannot map %zu bytes for %u tokens", bytes,
                        seqs->cache->config.max_seq_tokens);
    madvise(mapping, bytes, MADV_NOHUGEPAGE); /* or the first token would take 2 MiB */
    seqs->spares.mappings[seqs->spares.n++] = mapping;
    return KVSHM_OK;
}

static void take_spare(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    const struct kvs_config *config = &seqs->cache->config;

    seq->memory.mapping = seqs->spares.mappings[--seqs->spares.n];
    place_text(config, seq, seq->memory.mapping, mapping_tokens(config));
}

enum kvshm_status kvs_seq_memory_init(struct kvs_seqs *seqs, struct kvs_seq *seq, const char *name,
                                      uint32_t n_media, struct kvs_media **media)
{
    const struct kvs_config *config = &seqs->cache->config;
    uint32_t n_tokens = seq->info.n_tokens;
    uint32_t heap_tokens = n_tokens <= MAX_MOVED_TOKENS ? n_tokens : 0;

    if (seq->max_tokens <= 4 * (uint64_t)n_tokens + 256)
        heap_tokens = seq->max_tokens + 1;
    if (!heap_tokens && kvs_seq_memory_reserve(seqs))
        return KVSHM_NO_MEMORY;

    size_t bytes = text_bytes(config, heap_tokens);
    size_t name_bytes = kvs_text_cut_bytes(name, KVSHM_MAX_REQUEST_NAME);
    char *heap = malloc(bytes + n_media * sizeof(**media) + KVS_ADAPTER_BYTES + seq->data_bytes +
                        name_bytes + 1);
    if (!heap)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %u tokens", n_tokens);

    seq->memory.heap = heap;
    *media = (struct kvs_media *)(heap + bytes);
    seq->adapter = memset(*media + n_media, 0, KVS_ADAPTER_BYTES);
    if (seq->data_bytes)
        seq->data = memcpy(seq->adapter + KVS_ADAPTER_BYTES, seq->data, seq->data_bytes);

    char *own_name = memcpy(kvs_seq_name(seq), name, name_bytes);
    own_name[name_bytes] = '\0';
    if (heap_tokens)
        place_text(config, seq, heap, heap_tokens);
    else
        take_spare(seqs, seq);
    return KVSHM_OK;
}

/* The old copy stays until the sequence is freed, for the engine may still point at it. */
void kvs_seq_memory_grow(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    const struct kvs_key *keys = seq->keys;
    const uint32_t *tokens = seq->tokens;

    take_spare(seqs, seq);
    memcpy(seq->keys, keys, seq->info.n_keys * sizeof(*keys));
    memcpy(seq->tokens, tokens, seq->info.n_tokens * sizeof(*tokens));
}

void kvs_seq_memory_free(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    bool is_reusable = seq->info.n_tokens <= MAX_SPARE_TOKENS && !seq->n_cuts;

    if (seq->memory.mapping && is_reusable && seqs->spares.n < KVS_COUNT(seqs->spares.mappings))
        seqs->spares.mappings[seqs->spares.n++] = seq->memory.mapping;
    else if (seq->memory.mapping)
        munmap(seq->memory.mapping, mapping_bytes(&seqs->cache->config));
    free(seq->memory.heap);
    seq->memory.heap = seq->memory.mapping = NULL;
}

void kvs_seq_memory_free_spares(struct kvs_seqs *seqs)
{
    while (seqs->spares.n)
        munmap(seqs->spares.mappings[--seqs->spares.n], mapping_bytes(&seqs->cache->config));
}
