/* SPDX-License-Identifier: Apache-2.0 */
/* Handing the open plan to the ranks, which makes it a step in flight. */
#ifndef KVS_LEADER_STEP_PUBLISH_H
#define KVS_LEADER_STEP_PUBLISH_H

#include "src/leader/step/write_frame.h"

/* Publish, and open the next plan. KVSHM_WAIT: steps_in_flight steps are in flight already. */
enum kvshm_status kvs_steps_publish(struct kvs_steps *steps, const struct kvs_frame_extras *extras);

#endif
