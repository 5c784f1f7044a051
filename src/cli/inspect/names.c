/* SPDX-License-Identifier: Apache-2.0 */
/* Collects and sorts the names that kvshm_group_list() or kvshm_store_list() visits. */
#include "src/cli/inspect/names.h"

#include <stdio.h>
#include <string.h>

#include "src/cli/common/memory.h"

void add_name(struct names *names, const char *name)
{
    size_t at = 0;

    while (at < names->n && strcmp(names->items[at], name) < 0)
        at++;
    if (at < names->n && strcmp(names->items[at], name) == 0)
        return;
    names->items = must_resize(names->items, names->n + 1, sizeof(*names->items));
    memmove(names->items + at + 1, names->items + at, (names->n++ - at) * sizeof(*names->items));
    snprintf(names->items[at], sizeof(*names->items), "%s", name);
}

/* What is created anew during the listing can be visited twice. */
static void visit(void *names, const char *name)
{
    add_name(names, name);
}

enum kvshm_status list_names(struct names *names)
{
    *names = (struct names){0};
    return kvshm_group_list(visit, names);
}

enum kvshm_status list_store_names(struct names *names)
{
    *names = (struct names){0};
    return kvshm_store_list(visit, names);
}
