/* SPDX-License-Identifier: Apache-2.0 */
/* What the leader and an inspector conclude from the ranks' parts and locks. Both map all parts. */
#ifndef KVS_SHM_HEALTH_H
#define KVS_SHM_HEALTH_H

#include "shm/segment.h"

/* A rank's phase in words, declared or not, and how long it has lasted. */
struct kvs_activity {
    char name[KVS_PHASE_BYTES];
    uint64_t age_ns;
};

struct kvs_activity kvs_health_activity(const struct kvs_rank *rank);

/* Whether a process has been rank r, and has ended or been replaced. */
bool kvs_health_is_gone(const struct kvs_segment *segment, uint32_t r);

/* Put rank r, its pid, its step and its phase in front of the message. */
void kvs_health_blame(const struct kvs_segment *segment, uint32_t r);

/* Set the message for a rank that is gone. */
void kvs_health_report_dead(const struct kvs_segment *segment, uint32_t r);

/* The first that is gone, or n_ranks. One that detached counts only if `or_left`. */
uint32_t kvs_health_first_dead(const struct kvs_segment *segment, bool or_left);

/* The first live rank that holds up a recovery, or n_ranks. */
uint32_t kvs_health_first_unjoined(const struct kvs_segment *segment);

/* KVSHM_WAIT names what a group without trouble lacks to run a step. */
enum kvshm_status kvs_health_check_ready(const struct kvs_segment *segment);

/* Whether a successor could adopt the group. Refuses as kvshm_leader_hand_over() does. */
enum kvshm_status kvs_health_check_hand_over(const struct kvs_segment *segment);

#endif
