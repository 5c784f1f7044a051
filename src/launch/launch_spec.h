/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The launch spec: which processes to start, from the caller's checked options.
 *
 * The members of a worker group on this host are numbered in the order of starting: the leader if
 * it is a process of its own, then the ranks, then the relay if there is one. So member 0 leads. On
 * a host other than the first, member 0 is the relay, which acts as the leader there.
 */
#ifndef KVS_LAUNCH_LAUNCH_SPEC_H
#define KVS_LAUNCH_LAUNCH_SPEC_H

#include <kvshm/launch.h>

#include "shm/name.h"
#include "src/launch/environment.h"

#define KVS_MAX_MEMBERS (2 + KVSHM_MAX_RANKS)

/* Constant once the supervisor is forked. */
struct kvs_launch_spec {
    struct kvs_name name;
    char *const *leader_argv; /* NULL if rank 0 or the caller leads; the relay's on later hosts */
    char *const *rank_argv;
    char *const *relay_argv; /* NULL except on the first of several hosts */
    uint32_t n_members;
    uint32_t n_ranks;     /* on this host */
    uint32_t first_rank;  /* on this host */
    uint32_t group_ranks; /* on all hosts */
    uint32_t restarts;    /* the most, for all members together */
    uint64_t grace_ms;
    bool replaces_leader; /* a hand-over is possible: one host, and a leader process of its own */
    bool passes_input;    /* the member that leads may read standard input */
    struct kvs_environment environment;
};

/*
 * Check the options and fill in the defaults. The spec points into the options' argv arrays. After
 * a failure there is nothing to destroy.
 */
enum kvshm_status kvs_launch_spec_init(struct kvs_launch_spec *spec,
                                       const struct kvshm_launch_opts *given);
void kvs_launch_spec_destroy(struct kvs_launch_spec *spec);

/* A member's rank, or KVSHM_THE_LEADER, or KVSHM_THE_RELAY. */
int32_t kvs_launch_spec_rank(const struct kvs_launch_spec *spec, uint32_t member);

/* The command for such a rank. */
char *const *kvs_launch_spec_argv(const struct kvs_launch_spec *spec, int32_t rank);

#endif
