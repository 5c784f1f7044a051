/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/seq/records.h"

#include <stdlib.h>

#include "src/leader/seq/memory.h"

#define NO_RECORD UINT32_MAX

enum {
    FIRST_RECORDS = 64
};

void kvs_seqs_init(struct kvs_seqs *seqs, const struct kvs_segment *segment,
                   struct kvs_cache *cache, const struct kvs_timeline *timeline)
{
    *seqs = (struct kvs_seqs){
        .free_record = NO_RECORD,
        .cache = cache,
        .timeline = timeline,
        .totals = &segment->header->totals,
        .max_data_bytes = segment->params.payload_bytes,
        .group_name = segment->name.text,
    };
    atomic_store(&seqs->totals->waiting_seqs, 0);
    atomic_store(&seqs->totals->waiting_tokens, 0);
    atomic_store(&seqs->totals->running_seqs, 0);
}

void kvs_seqs_close(struct kvs_seqs *seqs)
{
    for (uint32_t i = 0; i < seqs->n_records; i++)
        kvs_seq_memory_free(seqs, &seqs->records[i]);
    kvs_seq_memory_free_spares(seqs);
    free(seqs->records);
}

/* Generations start at a random value, so that a handle from another leader is stale here. */
static bool add_records(struct kvs_seqs *seqs)
{
    uint32_t generation = (uint32_t)kvs_random();
    uint32_t n = kvs_max(FIRST_RECORDS, 2 * seqs->n_records);
    struct kvs_seq *records =
        n > seqs->n_records ? aligned_alloc(_Alignof(struct kvs_seq), n * sizeof(*records)) : NULL;

    if (!records)
        return false;
    if (seqs->records)
        memcpy(records, seqs->records, seqs->n_records * sizeof(*records));
    free(seqs->records);
    for (uint32_t i = n; i-- > seqs->n_records;) {
        records[i] = (struct kvs_seq){
            .freed = true,
            .generation = generation,
            .next_free = seqs->free_record,
        };
        seqs->free_record = i;
    }
    seqs->records = records;
    seqs->n_records = n;
    return true;
}

struct kvs_seq *kvs_seqs_next_record(struct kvs_seqs *seqs)
{
    if (seqs->free_record == NO_RECORD && !add_records(seqs))
        return NULL;

    struct kvs_seq *seq = &seqs->records[seqs->free_record];
    *seq = (struct kvs_seq){
        .generation = seq->generation == UINT32_MAX ? 1 : seq->generation + 1, /* no handle is 0 */
        .freed = true,
        .next_free = seq->next_free,
    };
    return seq;
}

kvshm_seq kvs_seqs_take_record(struct kvs_seqs *seqs)
{
    uint32_t index = seqs->free_record;
    struct kvs_seq *seq = &seqs->records[index];

    seq->freed = false;
    seq->created_ns = kvs_now_ns();
    kvs_seq_show_waiting(seqs, seq);
    seqs->free_record = seq->next_free;
    return (uint64_t)seq->generation << 32 | index;
}

void kvs_seq_delete(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    kvs_seq_memory_free(seqs, seq);
    if (seq->is_untold)
        return;
    seq->next_free = seqs->free_record;
    seqs->free_record = (uint32_t)(seq - seqs->records);
}
