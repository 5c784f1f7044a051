/* SPDX-License-Identifier: Apache-2.0 */
/* Collects and sorts the names that kvshm_group_list() visits. */
#include "src/cli/inspect/names.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/cli/common/memory.h"

static void add_name(void *context, const char *name)
{
    struct names *names = context;

    /* A worker group that is created anew during the listing can be visited twice. */
    for (size_t i = 0; i < names->n; i++)
        if (strcmp(names->items[i], name) == 0)
            return;
    names->items = must_resize(names->items, names->n + 1, sizeof(*names->items));
    snprintf(names->items[names->n++], sizeof(*names->items), "%s", name);
}

static int by_name(const void *left, const void *right)
{
    return strcmp(left, right);
}

enum kvshm_status list_names(struct names *names)
{
    *names = (struct names){0};

    enum kvshm_status status = kvshm_group_list(add_name, names);
    if (names->n)
        qsort(names->items, names->n, sizeof(*names->items), by_name);
    return status;
}
