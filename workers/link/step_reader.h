/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rank's end of the step ring: it turns each published frame into a struct kvshm_step, and tells
 * the leader when the step is done or has failed. Several steps can be unfinished at once, and they
 * finish in the order in which they were taken.
 */
#ifndef KVS_WORKERS_LINK_STEP_READER_H
#define KVS_WORKERS_LINK_STEP_READER_H

#include "workers/link/link.h"

struct kvs_step_reader {
    struct kvs_step_cursor cursor;
    uint64_t failed; /* the newest step whose failure the leader was told of */

    /*
     * A recovery can lose the frames that released rows, so the first step after one releases every
     * row that is in use. started_rows[r] is the event that releases row r, or has KVSHM_NO_ROW.
     */
    bool has_rejoined; /* and has taken no step since */
    struct kvshm_row_event *started_rows;
    struct kvshm_row_event *released_rows; /* the list that such a step hands out */
    bool has_encoders;                     /* some row has started with encoder_tokens */

    struct kvshm_data *started_data;              /* max_seqs for each ring entry */
    struct kvshm_step steps[KVSHM_MAX_IN_FLIGHT]; /* for each ring entry */
};

/* Call it once the pool is mapped. May be repeated. */
enum kvshm_status kvs_step_reader_allocate(struct kvs_step_reader *reader,
                                           const struct kvs_link *link);
void kvs_step_reader_close(struct kvs_step_reader *reader);

/*
 * Take the next step, which must be published. KVSHM_CORRUPT: its frame is out of bounds.
 * KVSHM_INVALID: it is for another model. After a failure the step is still the next.
 */
enum kvshm_status kvs_step_reader_take(struct kvs_step_reader *reader, struct kvs_link *link,
                                       const struct kvshm_step **step);

/* Tell the leader that the oldest unfinished step has failed. The step stays unfinished. */
void kvs_step_reader_report_failure(struct kvs_step_reader *reader, struct kvs_link *link,
                                    const char *text);

/* Finish the oldest unfinished step. The leader may then reuse its ring entry and its blocks. */
void kvs_step_reader_finish(struct kvs_step_reader *reader, struct kvs_link *link);

/* For a recovery: count every step up to `published` as taken and done. */
void kvs_step_reader_rejoin(struct kvs_step_reader *reader, struct kvs_link *link,
                            uint64_t published);

/*
 * Whether the leader is discarding a step that this rank must finish first. During a recovery that
 * includes steps which it has yet to take.
 */
bool kvs_step_reader_is_aborted(const struct kvs_step_reader *reader, const struct kvs_link *link);

/* The acquire pairs with the leader's release of `published`, so the frame is then visible. */
static inline bool kvs_step_reader_has_next(const struct kvs_step_reader *reader,
                                            const struct kvs_link *link)
{
    return atomic_load_explicit(&link->segment.header->published, memory_order_acquire) >
           reader->cursor.taken;
}

static inline bool kvs_step_reader_has_finished_all(const struct kvs_step_reader *reader,
                                                    const struct kvs_link *link)
{
    return reader->cursor.done == atomic_load(&link->segment.header->published);
}

/* Whether the oldest unfinished step has been reported as failed. */
static inline bool kvs_step_reader_has_failed(const struct kvs_step_reader *reader)
{
    return reader->failed > reader->cursor.done;
}

#endif
