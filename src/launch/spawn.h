/* SPDX-License-Identifier: Apache-2.0 */
/* Starting one member's process. */
#ifndef KVS_LAUNCH_SPAWN_H
#define KVS_LAUNCH_SPAWN_H

#include <sys/types.h>

#include "src/launch/launch_spec.h"

/*
 * Fork and exec the member with this rank, in process group pgid, or in a new one if pgid is zero
 * or gone. The kernel kills the member if the caller dies.
 *
 * Returns zero and sets *pid once the program runs. Otherwise returns an errno value, and may leave
 * a child to be reaped.
 */
int kvs_spawn_member(const struct kvs_launch_spec *spec, int32_t rank, pid_t pgid, pid_t *pid);

#endif
