/* SPDX-License-Identifier: Apache-2.0 */
/* One look at a worker group, or at all of them, for kvshm metrics. */
#ifndef KVS_CLI_INSPECT_SCRAPE_H
#define KVS_CLI_INSPECT_SCRAPE_H

#include <stddef.h>

#include <kvshm/kvshm.h>

struct scraped_group {
    char name[KVSHM_MAX_NAME + 1];
    enum kvshm_status status;          /* why there is no report */
    const struct kvshm_report *report; /* NULL unless `status` is KVSHM_OK */
};

struct scrape {
    struct scraped_group *groups;
    size_t n_groups;
};

/*
 * Report on the group of that name, or with NULL on every group that is there. A group that cannot
 * be read is no failure. It neither pauses a leader nor keeps anything mapped, and prints nothing.
 * Call scrape_free() after a failure too.
 */
enum kvshm_status scrape_take(struct scrape *scrape, const char *name);

void scrape_free(struct scrape *scrape);

#endif
