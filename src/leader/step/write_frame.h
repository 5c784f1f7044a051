/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Writing the open plan into its entry of the step ring.
 *
 * Each ring entry has its own version of the block tables, which was last brought up to date
 * steps_in_flight steps ago. Together, the new frame and those in the other entries list every cell
 * that has changed since. So copying just those cells from the leader's own tables updates it.
 */
#ifndef KVS_LEADER_STEP_WRITE_FRAME_H
#define KVS_LEADER_STEP_WRITE_FRAME_H

#include "src/leader/step/steps.h"

/* What a frame carries besides the plan. */
struct kvs_frame_extras {
    const void *payload;
    size_t payload_bytes;
    const char *model_id;
    uint32_t model_id_bytes;
};

/* Null all versions of the tables, to match a rebuilt cache. No rank may be reading the ring. */
void kvs_frames_clear(struct kvs_steps *steps);

/* The ring entry must be free, and the payload fit. */
void kvs_frame_write(struct kvs_steps *steps, const struct kvs_frame_extras *extras);

#endif
