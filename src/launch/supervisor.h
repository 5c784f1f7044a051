/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The keeper is a process between the launcher and the members: it starts them, times their
 * stopping and clears up after them.
 *
 * The launcher cannot do that itself. It may be killed, and something must then stop the group;
 * the parent-death signal would follow one of its threads; and a library has no claim on SIGCHLD.
 * The keeper has one thread, and adopts every orphaned descendant.
 *
 * It is forked and never calls exec, so all that it needs is prepared beforehand. The launcher
 * sends it signal numbers over a socket, and it sends back reports.
 */
#ifndef KVS_LAUNCH_SUPERVISOR_H
#define KVS_LAUNCH_SUPERVISOR_H

#include <sys/types.h>

#include <kvshm/launch.h>

#include "shm/name.h"

/* What to start. */
struct kvs_launch_spec {
    struct kvs_name name;
    uint32_t n_ranks;
    char *const *rank_argv;
    char *const *leader_argv; /* or NULL; beyond the first host it is the relay, which stands in for
                                 the leader */
    char *const *relay_argv;  /* or NULL; only on the first host */
    uint32_t first_rank;
    uint32_t group_ranks;
    uint64_t grace_ms;
    uint32_t restarts;
    int name_fd;          /* keeps other launchers off the name */
    bool replaces_leader; /* after a hand-over; it must be a process of its own, on one host */
    bool passes_input;
    char **env; /* what every member gets, with room for a rank's variables */
    size_t n_env;
};

/* The first report follows the start, and the last the end. Those between are of restarts. */
struct kvs_supervisor_report {
    int32_t error; /* the errno value that kept outcome.rank from starting */
    int32_t pgid;
    int32_t is_restart;
    struct kvshm_exit outcome;
};

/* Runs in the forked child, with every signal blocked. */
_Noreturn void kvs_supervisor_run(const struct kvs_launch_spec *spec, int socket, pid_t launcher);

/* family.c */

bool kvs_descends_from(pid_t pid, pid_t ancestor);

/* Signal all below `ancestor` that are not in that process group. False if /proc cannot tell. */
bool kvs_signal_descendants(pid_t ancestor, pid_t except_pgid, int signo);

/*
 * Kill what a dead member may have left to us: each child that is no member, unless its environment
 * is that of another. Returns whether there was any. Their children come to us in turn.
 */
bool kvs_kill_orphans(const pid_t *members, uint32_t n_members, int32_t rank);

/* member.c */

char *const *kvs_launch_spec_argv(const struct kvs_launch_spec *spec, int32_t rank);

enum kvshm_status kvs_launch_spec_make_env(struct kvs_launch_spec *spec);
void kvs_launch_spec_free_env(struct kvs_launch_spec *spec);

/*
 * Start one member in process group pgid, or in a new one if that is zero or gone. Returns zero
 * once its program runs, or an errno value.
 */
int kvs_member_start(const struct kvs_launch_spec *spec, int32_t rank, pid_t pgid, pid_t *pid);

#endif
