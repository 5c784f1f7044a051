/* SPDX-License-Identifier: Apache-2.0 */
/* Whether a new leader adopts the group that it finds under its name, replaces it, or is refused.
 */
#ifndef KVS_SHM_ADOPTION_H
#define KVS_SHM_ADOPTION_H

#include "shm/segment.h"

/* The worker group that a leader wants, whether it creates one or adopts one. */
struct kvs_segment_spec {
    struct kvs_params params;
    const struct kvs_shape *shape; /* NULL if the pool comes later */
    const char *model_id;          /* may be NULL */
    const char *numa;              /* may be NULL */
    uint64_t needed_bytes;         /* its final size, so that a lack of room shows at once */
    bool replaces;                 /* remove a worker group that waits for a different leader */
};

/*
 * Open the leaderless group whose name is set in *found, and which the caller has locked.
 * KVSHM_OK: it waits for a leader and suits this one. KVSHM_STALE: it waits for none.
 * KVSHM_INVALID names how it differs. Close *found after a failure too.
 */
enum kvshm_status kvs_adoption_open(struct kvs_segment *found,
                                    const struct kvs_segment_spec *wanted);

/* KVSHM_INVALID names each option in which two pools differ. */
enum kvshm_status kvs_adoption_compare_pools(const struct kvs_shape *found,
                                             const struct kvs_shape *wanted);

#endif
