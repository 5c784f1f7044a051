/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Which ranks are dead or late, judging by their parts of the sync object and their locks. The
 * calls that take a segment need every rank's part mapped.
 */
#ifndef KVS_SHM_HEALTH_H
#define KVS_SHM_HEALTH_H

#include "shm/segment.h"

/* The name of a rank's phase, or of the one that it has declared, and how long it has lasted. */
struct kvs_activity {
    char name[2 * KVS_PHASE_BYTES];
    uint64_t age_ns;
};

struct kvs_activity kvs_health_activity(const struct kvs_rank *rank);

/* Whether a process has been rank r, and has ended or been replaced. */
bool kvs_health_is_gone(const struct kvs_segment *segment, uint32_t r);

/* Put rank r, its pid, its step and its phase in front of kvshm_last_error(). */
void kvs_health_blame(const struct kvs_segment *segment, uint32_t r);

/* Set the error message to say that rank r is gone, and how. */
void kvs_health_report_dead(const struct kvs_segment *segment, uint32_t r);

/*
 * The first rank or beacon that is gone, or kvs_params_workers(). One that has detached counts only
 * if `or_left`.
 */
uint32_t kvs_health_first_dead(const struct kvs_segment *segment, bool or_left);

/* The first live rank that holds up a recovery, or n_ranks. */
uint32_t kvs_health_first_unjoined(const struct kvs_segment *segment);

/* KVSHM_WAIT, with the reason, if the worker group is still starting or is being restarted. */
enum kvshm_status kvs_health_check_ready(const struct kvs_segment *segment);

/* Whether a new leader could adopt the worker group. Fails as kvshm_leader_hand_over() does. */
enum kvshm_status kvs_health_check_hand_over(const struct kvs_segment *segment);

#endif
