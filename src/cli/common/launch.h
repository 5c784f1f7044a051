/* SPDX-License-Identifier: Apache-2.0 */
/* Running a worker group to its end, for kvshm run and kvshm replay. */
#ifndef KVS_CLI_COMMON_LAUNCH_H
#define KVS_CLI_COMMON_LAUNCH_H

#include <kvshm/kvshm.h>

#include "src/cli/common/hosts.h"

struct group_result {
    struct hosts hosts;
    struct kvshm_exit outcome; /* of the first member that failed */
    int forwarded_signo;       /* the first signal that told the group to stop, or zero */
    char name[KVSHM_MAX_NAME + 1];
};

/*
 * Start a worker group, forward this process's signals to it, and wait until it has ended. Under
 * --mpi, start only this host's share, with opts->n_ranks ranks.
 *
 * Returns EXIT_OK and fills *result if the group ran, even if a member failed.
 */
int run_group(const struct kvshm_launch_opts *opts, const struct hosts *hosts,
              struct group_result *result);

/* Print which member failed, and how. */
void complain_of_member(const struct group_result *result);

/* If the group crashed and left its objects in /dev/shm, print how to inspect and remove them. */
void point_to_leftovers(const struct group_result *result);

/*
 * Returns exit_status, unless a Ctrl-C at the terminal stopped the group. Then this process dies of
 * SIGINT, because a shell breaks out of a loop or a script only if its command died of the signal.
 */
int pass_on_interrupt(int exit_status);

#endif
