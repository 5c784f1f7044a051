/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The members' environment: the launcher's own, plus variables such as $KVSHM_RANK and $WORLD_SIZE.
 */
#ifndef KVS_LAUNCH_ENVIRONMENT_H
#define KVS_LAUNCH_ENVIRONMENT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <kvshm/status.h>

struct kvs_environment {
    char **entries; /* what every member inherits, and then room for one member's variables */
    size_t n_inherited;
};

/* One member's place in its worker group, from which its variables are made. */
struct kvs_member_place {
    const char *group_name;
    int32_t rank;         /* negative for the leader and the relay, which get no rank */
    uint32_t first_rank;  /* on this host */
    uint32_t n_ranks;     /* on this host */
    uint32_t group_ranks; /* on all hosts */
};

/*
 * Copy the pointers in `environ`, except for the variables that the launcher sets. With
 * may_restart, $KVSHM_RECOVERY_MS gets a default, so that ranks wait for a restarted leader.
 */
enum kvshm_status kvs_environment_init(struct kvs_environment *environment, bool may_restart);

/* Accepts a zeroed struct. */
void kvs_environment_destroy(struct kvs_environment *environment);

/*
 * Add a member's variables, and run its program in place of this process. Call it only in a forked
 * child, since it writes to `entries`. It does not allocate, and returns only if exec fails.
 */
void kvs_environment_exec(const struct kvs_environment *environment,
                          const struct kvs_member_place *place, char *const *argv);

#endif
