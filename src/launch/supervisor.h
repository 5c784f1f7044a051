/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The supervisor is a process between the launcher (the caller of kvshm_launch_start()) and the
 * members. It starts them, restarts them, stops them, and removes their shared objects.
 *
 * The launcher cannot do that itself, for three reasons. It may be killed, and something must then
 * stop the members. The kernel sends the parent-death signal when the forking thread exits, not its
 * process. And a library must not take over SIGCHLD. The supervisor has one thread, and adopts
 * every orphaned descendant.
 *
 * It is forked and never calls exec, so the launcher prepares all that it needs in the launch spec.
 * After that, the launcher sends it signal numbers over a socket, and it sends back reports.
 */
#ifndef KVS_LAUNCH_SUPERVISOR_H
#define KVS_LAUNCH_SUPERVISOR_H

#include <sys/types.h>

#include "src/launch/launch_spec.h"

/* The first report follows the start, and the last the end. In between is one for each restart. */
struct kvs_supervisor_report {
    int32_t error; /* the errno value that kept outcome.rank from starting; no report follows */
    int32_t pgid;
    int32_t is_restart;
    struct kvshm_exit outcome;
};

/*
 * Run in the forked child, with every signal blocked. name_fd is the name reservation, which the
 * supervisor holds until the worker group has ended.
 */
_Noreturn void kvs_supervisor_run(const struct kvs_launch_spec *spec, int name_fd, int socket,
                                  pid_t launcher);

#endif
