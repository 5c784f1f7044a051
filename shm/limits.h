/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The limits on a worker group's sizes. The leader checks its options against them, and every other
 * process checks its private copy of the header. shm/layout.h takes only sizes that have passed.
 */
#ifndef KVS_SHM_LIMITS_H
#define KVS_SHM_LIMITS_H

#include "shm/format.h"

/* KVSHM_INVALID, with a message that names the first size that is out of range. */
enum kvshm_status kvs_params_check(const struct kvs_params *params);
enum kvshm_status kvs_shape_check(const struct kvs_shape *shape, const struct kvs_params *params);

#endif
