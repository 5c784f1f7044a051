/* SPDX-License-Identifier: Apache-2.0 */
/* The names of the worker groups, or of the shared stores, on this host. */
#ifndef KVS_CLI_INSPECT_NAMES_H
#define KVS_CLI_INSPECT_NAMES_H

#include <stddef.h>

#include <kvshm/kvshm.h>

struct names {
    char (*items)[KVSHM_MAX_NAME + 1];
    size_t n;
};

/* Sorted, and each once. The caller frees `items`. Prints nothing. */
enum kvshm_status list_names(struct names *names);
enum kvshm_status list_store_names(struct names *names);

/* Add a name in its place, unless it is there already. */
void add_name(struct names *names, const char *name);

#endif
