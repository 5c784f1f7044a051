/* SPDX-License-Identifier: Apache-2.0 */
/* Opens each worker group anew, so that a scrape follows a name through restarts and removals. */
#include "src/cli/inspect/scrape.h"

#include <stdio.h>
#include <stdlib.h>

#include "src/cli/common/memory.h"
#include "src/cli/inspect/names.h"
#include "src/cli/inspect/report.h"

static struct scraped_group read_group(const char *name)
{
    struct scraped_group group = {0};

    snprintf(group.name, sizeof(group.name), "%s", name);
    group.status = report_on_group(name, 0, &group.report);
    return group;
}

enum kvshm_status scrape_take(struct scrape *scrape, const char *name)
{
    struct names names;

    if (name) {
        *scrape = (struct scrape){must_alloc(1, sizeof(*scrape->groups)), 1};
        *scrape->groups = read_group(name);
        /* An invalid name must never become a label. */
        return scrape->groups->status == KVSHM_INVALID ? KVSHM_INVALID : KVSHM_OK;
    }

    enum kvshm_status status = list_names(&names);
    *scrape = (struct scrape){must_alloc(names.n, sizeof(*scrape->groups)), 0};
    for (size_t i = 0; i < names.n; i++) {
        const struct scraped_group group = read_group(names.items[i]);

        if (group.status != KVSHM_STALE) /* or it was removed after the names were listed */
            scrape->groups[scrape->n_groups++] = group;
    }
    free(names.items);
    return status;
}

void scrape_free(struct scrape *scrape)
{
    for (size_t i = 0; i < scrape->n_groups; i++)
        kvshm_report_free(scrape->groups[i].report);
    free(scrape->groups);
}
