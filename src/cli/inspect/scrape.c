/* SPDX-License-Identifier: Apache-2.0 */
/* Opens each worker group anew, so that a scrape follows a name through restarts and removals. */
#include "src/cli/inspect/scrape.h"

#include <stdbool.h>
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

static enum kvshm_status read_groups(struct scrape *scrape, const char *name)
{
    struct names names;

    if (name) {
        *scrape = (struct scrape){.groups = must_alloc(1, sizeof(*scrape->groups)), .n_groups = 1};
        *scrape->groups = read_group(name);
        /* An invalid name must never become a label. */
        return scrape->groups->status == KVSHM_INVALID ? KVSHM_INVALID : KVSHM_OK;
    }

    enum kvshm_status status = list_names(&names);
    *scrape = (struct scrape){.groups = must_alloc(names.n, sizeof(*scrape->groups))};
    for (size_t i = 0; i < names.n; i++) {
        const struct scraped_group group = read_group(names.items[i]);

        if (group.status != KVSHM_STALE) /* or it was removed after the names were listed */
            scrape->groups[scrape->n_groups++] = group;
    }
    free(names.items);
    return status;
}

/* A store that a group names is covered even if it is not there. */
static enum kvshm_status read_stores(struct scrape *scrape, bool covers_all)
{
    struct names names = {0};
    enum kvshm_status status = covers_all ? list_store_names(&names) : KVSHM_OK;

    for (size_t i = 0; i < scrape->n_groups; i++)
        if (scrape->groups[i].report && *scrape->groups[i].report->store_name)
            add_name(&names, scrape->groups[i].report->store_name);
    scrape->stores = must_alloc(names.n, sizeof(*scrape->stores));
    for (size_t i = 0; i < names.n; i++) {
        struct scraped_store *store = &scrape->stores[scrape->n_stores];

        snprintf(store->name, sizeof(store->name), "%s", names.items[i]);
        store->status = kvshm_store_inspect(store->name, &store->report);
        scrape->n_stores += store->status != KVSHM_INVALID; /* as a damaged group can name */
    }
    free(names.items);
    return status;
}

enum kvshm_status scrape_take(struct scrape *scrape, const char *name)
{
    enum kvshm_status status = read_groups(scrape, name);

    return status ? status : read_stores(scrape, !name);
}

void scrape_free(struct scrape *scrape)
{
    for (size_t i = 0; i < scrape->n_stores; i++)
        kvshm_store_report_free(scrape->stores[i].report);
    free(scrape->stores);
    for (size_t i = 0; i < scrape->n_groups; i++)
        kvshm_report_free(scrape->groups[i].report);
    free(scrape->groups);
}
