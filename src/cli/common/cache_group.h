/* SPDX-License-Identifier: Apache-2.0 */
/* The --group option, which describes one cache group. */
#ifndef KVS_CLI_COMMON_CACHE_GROUP_H
#define KVS_CLI_COMMON_CACHE_GROUP_H

#include <stdbool.h>

#include <kvshm/kvshm.h>

/* A struct kvshm_group_opts without pointers, so that it can be copied to another process. */
struct cache_group {
    char kind[32];
    struct kvshm_group_opts opts; /* `size` and `kind` are not used */
};

/* Parse KIND[=SPAN][,SETTING[=VALUE]]... into a zeroed struct. Returns an exit status. */
int cache_group_parse(struct cache_group *group, const char *text);

/* The options for the library, which point into *group. */
struct kvshm_group_opts cache_group_opts(const struct cache_group *group);

struct group_text {
    char text[128];
};

/* The settings that decide its hits, in the form that cache_group_parse() reads. */
struct group_text cache_group_format(const struct kvshm_group_opts *opts);

/* Parse the value of --keep-every, or print a message and return false. */
bool parse_keep_every(const char *text, uint32_t *n_tokens);

#endif
