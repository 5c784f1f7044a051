/* SPDX-License-Identifier: Apache-2.0 */
#include "src/relay/part.h"

#include <string.h>

#include "shm/erase.h"
#include "shm/liveness.h"
#include "src/base/error.h"

#define WORD_OF(field) (offsetof(struct kvs_rank, field) / sizeof(uint64_t))

union head {
    uint64_t words[KVS_PART_WORDS];
    struct kvs_rank rank; /* as far as those reach */
};

struct change {
    uint32_t word;
    uint32_t halves[2]; /* as they lie in memory */
};

struct reply_head {
    uint64_t failed_step;
    uint32_t ring_entry;
    uint32_t bytes;
};

static _Atomic uint64_t *words_of(const struct kvs_segment *segment, uint32_t r)
{
    return (_Atomic uint64_t *)kvs_segment_rank(segment, r);
}

static void look(const struct kvs_segment *segment, uint32_t r, union head *now)
{
    const _Atomic uint64_t *words = words_of(segment, r);

    for (size_t i = 0; i < KVS_PART_WORDS; i++)
        now->words[i] = atomic_load(&words[i]);
    now->words[WORD_OF(instance)] = 0;
}

bool kvs_part_has_news(const struct kvs_part *part, const struct kvs_segment *segment, uint32_t r)
{
    const _Atomic uint64_t *words = words_of(segment, r);

    for (size_t i = 0; i <= WORD_OF(n_orphans); i++)
        if (atomic_load_explicit(&words[i], memory_order_relaxed) != part->sent[i])
            return true;
    return false;
}

static void write_changes(struct kvs_part *part, const union head *now, uint32_t r,
                          struct kvs_writer *writer)
{
    if (part->is_alive == part->was_sent_alive &&
        memcmp(now->words, part->sent, sizeof(part->sent)) == 0)
        return;
    kvs_writer_record(writer, KVS_RECORD_PART, r);
    kvs_writer_put(writer, &(uint32_t){part->is_alive}, sizeof(uint32_t));
    for (uint32_t i = KVS_PART_WORDS; i--;) {
        struct change change = {.word = i};

        memcpy(change.halves, &now->words[i], sizeof(change.halves));
        if (now->words[i] != part->sent[i])
            kvs_writer_put(writer, &change, sizeof(change));
    }
    memcpy(part->sent, now->words, sizeof(part->sent));
    part->was_sent_alive = part->is_alive;
}

/* A rank's lock comes before its first phase, so one that seems dead then was probed too early. */
static void probe_if_new(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r,
                         const union head *now)
{
    if (!part->is_alive && now->rank.phase != KVS_PHASE_ABSENT &&
        !*kvs_segment_rank(segment, r)->host &&
        now->words[WORD_OF(phase)] != part->sent[WORD_OF(phase)])
        part->is_alive = kvs_liveness_is_held(segment->sync_fd, r);
}

static void write_reply(const struct kvs_segment *segment, uint32_t r, uint32_t ring_entry,
                        struct kvs_writer *writer)
{
    const struct kvs_params *params = &segment->params;
    const struct kvs_reply *reply =
        kvs_layout_reply(params, kvs_segment_rank(segment, r), ring_entry);
    struct reply_head head = {atomic_load(&reply->failed_step), .ring_entry = ring_entry};

    head.bytes = kvs_min(atomic_load(&reply->bytes), kvs_layout_reply_room(params));
    kvs_writer_record(writer, KVS_RECORD_REPLY, r);
    kvs_writer_put(writer, &head, sizeof(head));
    kvs_writer_put(writer, reply->data, head.bytes);
}

void kvs_part_write(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r,
                    struct kvs_writer *writer)
{
    const struct kvs_params *params = &segment->params;
    struct kvs_rank *rank = kvs_segment_rank(segment, r);
    uint64_t done = part->sent[WORD_OF(done)];
    uint64_t n_reports = part->sent[WORD_OF(n_reports)];
    union head now;

    look(segment, r, &now);
    probe_if_new(part, segment, r, &now);
    for (uint64_t step = done + 1; step <= done + params->steps_in_flight; step++) {
        uint32_t ring_entry = kvs_segment_ring_entry(segment, step);
        uint64_t failed_step =
            atomic_load(&kvs_layout_reply(params, rank, ring_entry)->failed_step);

        if (step <= now.rank.done || failed_step != part->failures[ring_entry])
            write_reply(segment, r, ring_entry, writer);
        if (step <= now.rank.done)
            kvs_erase_reply(segment, r, ring_entry);
        part->failures[ring_entry] = failed_step;
    }
    if (now.rank.answered != part->sent[WORD_OF(answered)]) {
        write_reply(segment, r, params->steps_in_flight, writer);
        kvs_erase_reply(segment, r, params->steps_in_flight);
    }
    if (now.rank.n_reports > n_reports) {
        kvs_writer_record(writer, KVS_RECORD_REPORTS, r);
        for (uint64_t i = n_reports;
             i < kvs_min64(now.rank.n_reports, n_reports + KVSHM_MAX_TRANSFERS); i++)
            kvs_writer_put(writer, &rank->reports[i % KVSHM_MAX_TRANSFERS], sizeof(*rank->reports));
    }
    write_changes(part, &now, r, writer);
}

void kvs_part_write_outline(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r,
                            struct kvs_writer *writer)
{
    union head now;

    look(segment, r, &now);
    if (now.rank.phase != KVS_PHASE_ABSENT && now.rank.phase != KVS_PHASE_DETACHED)
        now.rank.phase = KVS_PHASE_REMOTE;
    memset(now.words, 0, offsetof(struct kvs_rank, failed_step));
    probe_if_new(part, segment, r, &now);
    write_changes(part, &now, r, writer);
}

static bool read_reply(const struct kvs_segment *segment, uint32_t r, struct kvs_reader *content)
{
    const struct kvs_params *params = &segment->params;
    struct reply_head head;

    if (!kvs_reader_get(content, &head, sizeof(head)) ||
        head.ring_entry > params->steps_in_flight || head.bytes > kvs_layout_reply_room(params))
        return false;

    struct kvs_reply *reply =
        kvs_layout_reply(params, kvs_segment_rank(segment, r), head.ring_entry);
    if (!kvs_reader_get(content, reply->data, head.bytes))
        return false;
    atomic_store(&reply->bytes, head.bytes);
    atomic_store(&reply->failed_step, head.failed_step);
    return true;
}

static bool read_reports(struct kvs_rank *rank, struct kvs_reader *content)
{
    for (uint64_t i = atomic_load(&rank->n_reports); content->left; i++)
        if (!kvs_reader_get(content, &rank->reports[i % KVSHM_MAX_TRANSFERS],
                            sizeof(*rank->reports)))
            return false;
    return true;
}

/* As with a rank of this host, the lock comes before its first word and goes after its last. */
static enum kvshm_status read_changes(struct kvs_part *part, const struct kvs_segment *segment,
                                      uint32_t r, struct kvs_reader *content, uint64_t skew_ns)
{
    struct change change;
    uint32_t is_alive;

    if (!kvs_reader_get(content, &is_alive, sizeof(is_alive)))
        return KVSHM_CORRUPT;
    if (is_alive && !part->is_alive && kvs_liveness_lock(segment->sync_fd, r) != 0)
        return KVS_FAIL(KVSHM_BUSY, "a process of this host is rank %u as well", r);

    while (content->left) {
        uint64_t value;

        if (!kvs_reader_get(content, &change, sizeof(change)) || change.word >= KVS_PART_WORDS ||
            change.word == WORD_OF(instance))
            return KVSHM_CORRUPT;
        memcpy(&value, change.halves, sizeof(value));
        if (value && change.word >= WORD_OF(phase_since_ns) &&
            change.word <= WORD_OF(declared_since_ns))
            value += skew_ns;
        atomic_store(&words_of(segment, r)[change.word], value);
    }
    if (part->is_alive && !is_alive)
        kvs_liveness_unlock(segment->sync_fd, r);
    part->is_alive = is_alive;
    return KVSHM_OK;
}

enum kvshm_status kvs_part_read(struct kvs_part *part, const struct kvs_segment *segment,
                                const struct kvs_record *record, struct kvs_reader *content,
                                uint64_t skew_ns)
{
    if (record->type == KVS_RECORD_PART)
        return read_changes(part, segment, record->index, content, skew_ns);

    bool is_sound = record->type == KVS_RECORD_REPLY
                        ? read_reply(segment, record->index, content)
                        : read_reports(kvs_segment_rank(segment, record->index), content);
    return is_sound ? KVSHM_OK : KVSHM_CORRUPT;
}
