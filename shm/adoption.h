/* SPDX-License-Identifier: Apache-2.0 */
/* Whether a new leader adopts the group that it finds under its name, replaces it, or is refused.
 */
#ifndef KVS_SHM_ADOPTION_H
#define KVS_SHM_ADOPTION_H

#include "shm/segment.h"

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
