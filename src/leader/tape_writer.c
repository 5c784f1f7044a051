/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/tape_writer.h"

#include "shm/liveness.h"
#include "shm/tape.h"
#include "src/base/clock.h"

void kvs_tape_writer_init(struct kvs_tape_writer *writer, const struct kvs_segment *segment,
                          bool commits_early)
{
    *writer = (struct kvs_tape_writer){segment, &kvs_segment_requests(segment)->tape,
                                       .commits_early = commits_early};
}

void kvs_tape_writer_close(struct kvs_tape_writer *writer)
{
    kvs_anonymous_detach(&writer->tape);
}

/* A recorder that was killed has left its tape named. Let go of it, and do not attach again. */
static void leave_dead_recorder(struct kvs_tape_writer *writer)
{
    const struct kvs_anonymous_id id = writer->tape.id;

    if (kvs_now_ns() < writer->next_probe_ns)
        return;
    writer->next_probe_ns = kvs_now_ns() + KVS_S;
    if (kvs_liveness_is_held(writer->segment->sync_fd, KVS_LOCK_RECORDER))
        return;
    kvs_anonymous_detach(&writer->tape);
    writer->tape.id = id;
}

/* Write the item, and return the tape and in *at where its rest goes. NULL if it is lost. */
static struct kvs_tape *begin_item(struct kvs_tape_writer *writer, const struct kvs_tape_item *item,
                                   uint64_t *at)
{
    struct kvs_tape *tape = (struct kvs_tape *)writer->tape.start;

    if (writer->tape.bytes < sizeof(*tape))
        return NULL;

    /* A step is written only if there is room to say that it has run, too. */
    uint64_t bytes = kvs_tape_item_bytes(item) +
                     (item->type == KVS_TAPE_STEP_RAN ? 0 : KVSHM_MAX_IN_FLIGHT * sizeof(*item));
    uint64_t head = atomic_load_explicit(&tape->head, memory_order_relaxed);
    uint64_t used = head - atomic_load_explicit(&tape->tail, memory_order_acquire);
    if (used > KVS_TAPE_BYTES || bytes > KVS_TAPE_BYTES - used) {
        kvs_total_add(&tape->lost_requests, item->type == KVS_TAPE_REQUEST);
        kvs_total_add(&tape->lost_steps, item->type == KVS_TAPE_STEP);
        leave_dead_recorder(writer);
        return NULL;
    }
    *at = kvs_tape_write(tape, head, item, sizeof(*item));
    return tape;
}

static void end_item(struct kvs_tape *tape, uint64_t at)
{
    atomic_store_explicit(&tape->head, at, memory_order_release);
}

void kvs_tape_writer_add_ran(struct kvs_tape_writer *writer, uint64_t step)
{
    const struct kvs_tape_item item = {KVS_TAPE_STEP_RAN, .step = step, .ns = kvs_now_ns()};
    uint64_t at;
    struct kvs_tape *tape = begin_item(writer, &item, &at);

    if (tape)
        end_item(tape, at);
}

void kvs_tape_writer_add_step(struct kvs_tape_writer *writer, const struct kvs_batch *batch)
{
    const struct kvs_tape_item item = {KVS_TAPE_STEP, batch->view.n_entries, batch->view.step,
                                       .ns = batch->published_ns};
    uint64_t at;
    struct kvs_tape *tape = begin_item(writer, &item, &at);

    if (!tape)
        return;
    end_item(tape,
             kvs_tape_write(tape, at, batch->entries, item.n_following * sizeof(*batch->entries)));
    if (!writer->commits_early)
        kvs_tape_writer_add_ran(writer, item.step);
}

void kvs_tape_writer_add_request(struct kvs_tape_writer *writer, const struct kvs_seq *seq)
{
    const uint32_t n_prompt = kvs_min(seq->prompt_tokens, seq->info.n_tokens);
    const struct kvs_tape_item item = {
        .type = KVS_TAPE_REQUEST,
        .n_following =
            kvs_min(seq->info.n_keys, seq->info.n_tokens / writer->segment->shape.pool.hash_tokens),
        .step = seq->first_output_step,
        .ns = seq->created_ns,
        .prompt_tokens = n_prompt,
        .output_tokens = seq->info.n_tokens - n_prompt,
        .hit_tokens = seq->hit_tokens,
    };
    uint64_t at;
    struct kvs_tape *tape = begin_item(writer, &item, &at);

    if (!tape)
        return;
    /* All items are multiples of 8 bytes, so no key straddles the ring's end. */
    for (uint32_t i = 0; i < item.n_following; i++, at += sizeof(uint64_t))
        memcpy(tape->ring + at / 8 * 8 % KVS_TAPE_BYTES, &seq->keys[i], sizeof(uint64_t));
    end_item(tape, at);
}
