/* SPDX-License-Identifier: Apache-2.0 */
/* The --group option of kvshm replay, which describes one cache group. */
#ifndef KVS_CLI_REPLAY_CACHE_GROUP_H
#define KVS_CLI_REPLAY_CACHE_GROUP_H

#include <kvshm/kvshm.h>

/* A struct kvshm_group_opts without pointers, so that it can be copied to another process. */
struct replay_group {
    char kind[32];
    struct kvshm_group_opts opts; /* `size` and `kind` are not set */
};

/* Parse KIND[=SPAN][,SETTING[=VALUE]]... into a zeroed struct. Returns an exit status. */
int replay_group_parse(struct replay_group *group, const char *text);

#endif
