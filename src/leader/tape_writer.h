/* SPDX-License-Identifier: Apache-2.0 */
/* Telling a recorder, if there is one, of each step and each finished sequence: shm/tape.h. */
#ifndef KVS_LEADER_TAPE_WRITER_H
#define KVS_LEADER_TAPE_WRITER_H

#include "shm/anonymous.h"
#include "shm/segment.h"
#include "src/leader/step/steps.h"

struct kvs_tape_writer {
    const struct kvs_segment *segment;
    const struct kvs_shared_id *wanted; /* the tape that a recorder has named */
    struct kvs_anonymous tape;
    uint64_t next_probe_ns; /* of the recorder's life, while the tape is full */
    bool commits_early;
};

void kvs_tape_writer_init(struct kvs_tape_writer *writer, const struct kvs_segment *segment,
                          bool commits_early);

void kvs_tape_writer_close(struct kvs_tape_writer *writer);

/* While nobody records, this is all that the leader pays. Call the rest only if it is true. */
static inline bool kvs_tape_writer_is_on(struct kvs_tape_writer *writer)
{
    if (atomic_load_explicit(&writer->wanted->instance, memory_order_relaxed) !=
        writer->tape.id.instance)
        kvs_anonymous_hold(&writer->tape, kvs_anonymous_read_id(writer->wanted));
    return writer->tape.start;
}

/* The step has committed. Unless the leader commits early, it has also run. */
void kvs_tape_writer_add_step(struct kvs_tape_writer *writer, const struct kvs_batch *batch);

void kvs_tape_writer_add_ran(struct kvs_tape_writer *writer, uint64_t step);

/* The sequence is about to finish. */
void kvs_tape_writer_add_request(struct kvs_tape_writer *writer, const struct kvs_seq *seq);

#endif
