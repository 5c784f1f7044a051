/* SPDX-License-Identifier: Apache-2.0 */
/* One look at a worker group, or at all of them, and at their stores, for kvshm metrics. */
#ifndef KVS_CLI_INSPECT_SCRAPE_H
#define KVS_CLI_INSPECT_SCRAPE_H

#include <stddef.h>

#include <kvshm/kvshm.h>

struct scraped_group {
    char name[KVSHM_MAX_NAME + 1];
    enum kvshm_status status;          /* why there is no report */
    const struct kvshm_report *report; /* NULL unless `status` is KVSHM_OK */
};

struct scraped_store {
    char name[KVSHM_MAX_NAME + 1];
    enum kvshm_status status;
    const struct kvshm_store_report *report; /* NULL unless `status` is KVSHM_OK */
};

struct scrape {
    struct scraped_group *groups;
    size_t n_groups;
    struct scraped_store *stores; /* the shared ones, each once */
    size_t n_stores;
};

/*
 * Report on the group of that name and its store, or with NULL on every group and store that is
 * there. One that cannot be read is no failure. It neither pauses a leader nor keeps anything
 * mapped, and prints nothing. Call scrape_free() after a failure too.
 */
enum kvshm_status scrape_take(struct scrape *scrape, const char *name);

void scrape_free(struct scrape *scrape);

#endif
