/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Checking a step's frame before it is used. Another process wrote it, and a bad row or block id
 * would be an illegal address on the device. The ids in the tables are not checked here: the rank
 * checks those that it uploads.
 */
#ifndef KVS_SHM_FRAME_CHECK_H
#define KVS_SHM_FRAME_CHECK_H

#include "shm/layout.h"

/* Totals over the batch, which the check computes on its way. */
struct kvs_frame_sums {
    uint32_t n_tokens;
    uint32_t max_query_tokens; /* the largest n_tokens of an entry */
    uint32_t max_seq_tokens;   /* the largest computed_tokens + n_tokens */
};

/* Whether each array that the head counts fits in the room that the layout gives it. */
bool kvs_frame_counts_fit(const struct kvs_frame_head *head, const struct kvs_params *params,
                          const struct kvs_shape *shape);

/* KVSHM_CORRUPT unless the frame is that of `step`, and every count and index is within bounds. */
enum kvshm_status kvs_frame_check(const struct kvs_frame *frame, const struct kvs_params *params,
                                  const struct kvs_shape *shape, uint64_t step,
                                  struct kvs_frame_sums *sums);

#endif
