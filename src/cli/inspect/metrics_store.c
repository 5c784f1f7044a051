/* SPDX-License-Identifier: Apache-2.0 */
/* A shared store's series have the label `store`, and those of host_blocks the label `group`. */
#include "src/cli/inspect/metrics_store.h"

#include <stdlib.h>
#include <string.h>

#include "src/cli/common/memory.h"

struct labels {
    char text[2 * KVSHM_MAX_NAME + 32];
};

/* Add a label to `labels`, which can be "". */
static struct labels with_label(const char *labels, const char *name, const char *value)
{
    struct labels more;

    if (snprintf(more.text, sizeof(more.text), "%s%s%s=\"%s\"", labels, *labels ? "," : "", name,
                 value) >= (int)sizeof(more.text))
        abort(); /* there are two labels at most, and their values are names */
    return more;
}

static void add_tier(struct page *page, const char *owner, enum kvshm_tier which,
                     const struct kvshm_tier_report *tier)
{
    static const char *const names[] = {
        [KVSHM_TIER_MEMORY] = "memory", [KVSHM_TIER_DISK] = "disk", [KVSHM_TIER_REMOTE] = "remote"};
    const struct labels labels = with_label(owner, "tier", names[which]);
    const struct metric contents[] = {
        {"tier_capacity_bytes", "The most KV that the tier holds", tier->capacity_bytes},
        {"tier_used_bytes", "The room that its objects take", tier->used_bytes},
        {"tier_objects", "Objects that can be hit in the tier", tier->objects},
        {"tier_evictions_total", "Objects that have made room for others", tier->evictions},
    };
    const struct metric writes[] = {
        {"tier_writes_total", "Objects written to the tier", tier->writes},
        {"tier_dropped_writes_total", "Objects not written, for lack of room or time",
         tier->dropped_writes},
    };
    const struct metric reads[] = {
        {"tier_reads_total", "Objects read from the tier into memory", tier->reads},
        {"tier_corrupt_objects_total", "Objects that failed their checksum, and were removed",
         tier->corrupt_objects},
        {"tier_errors_total", "Reads and writes that the tier has failed", tier->errors},
    };

    if (which != KVSHM_TIER_REMOTE)
        add_samples(page, labels.text, contents, COUNT(contents));
    add_samples(page, labels.text, writes, COUNT(writes));
    if (which != KVSHM_TIER_MEMORY)
        add_samples(page, labels.text, reads, COUNT(reads));
}

static void add_figures(struct page *page, const char *labels,
                        const struct kvshm_store_report *store)
{
    const struct metric metrics[] = {
        {"store_server_starts_total", "Servers that have run the store", store->server_starts},
        {"store_clients", "Worker groups and other clients of the store", store->n_clients},
        {"store_queued_objects", "Objects on their way to or from the disk or the remote",
         store->queued_objects},
    };
    const struct metric remote_up = {"store_remote_up", "Whether the server reaches the remote",
                                     store->is_serving && store->remote_is_up};

    add_samples(page, labels, metrics, COUNT(metrics));
    add_tier(page, labels, KVSHM_TIER_MEMORY, &store->memory);
    if (*store->disk_dir)
        add_tier(page, labels, KVSHM_TIER_DISK, &store->disk);
    if (store->has_remote) {
        add_samples(page, labels, &remote_up, 1);
        add_tier(page, labels, KVSHM_TIER_REMOTE, &store->remote);
    }
}

static void add_shared_store(struct page *page, const struct scraped_store *store)
{
    const struct labels labels = with_label("", "store", store->name);
    const struct metric up = {
        "store_up", "Whether the store is there and can be read, served or not", !store->status};
    const struct metric serving = {"store_serving", "Whether the store's server runs",
                                   store->report && store->report->is_serving};

    add_samples(page, labels.text, &up, 1);
    if (store->report || store->status == KVSHM_STALE) /* otherwise that is unknown */
        add_samples(page, labels.text, &serving, 1);
    if (store->report)
        add_figures(page, labels.text, store->report);
}

static void add_user(struct page *page, const struct scrape *scrape,
                     const struct kvshm_report *report)
{
    const struct labels labels = with_label("", "group", report->name);
    const struct metric info = {"store_info", "Names the shared store of a group", 1};
    const struct metric host_blocks = {"host_blocks", "Blocks of the group's private store",
                                       report->host_blocks};
    const struct metric metrics[] = {
        {"store_usable", "Whether the group can use its store", !*report->store_trouble},
        {"dropped_saves_total", "Blocks not saved, because the store was slow or gone",
         report->dropped_saves},
        {"fetches_total", "Waits of a sequence for the disk or the remote", report->fetches},
        {"late_fetches_total", "Those of them that were given up", report->late_fetches},
    };

    add_samples(page, labels.text, metrics, COUNT(metrics));
    for (size_t i = 0; i < scrape->n_stores; i++) /* whose names are known to be valid */
        if (strcmp(scrape->stores[i].name, report->store_name) == 0)
            add_samples(page, with_label(labels.text, "store", report->store_name).text, &info, 1);
    if (report->host_blocks)
        add_samples(page, labels.text, &host_blocks, 1);
    if (report->host_blocks && report->store)
        add_tier(page, labels.text, KVSHM_TIER_MEMORY, &report->store->memory);
}

void add_stores(struct page *page, const struct scrape *scrape)
{
    for (size_t i = 0; i < scrape->n_groups; i++) {
        const struct kvshm_report *report = scrape->groups[i].report;

        if (report && (*report->store_name || report->host_blocks))
            add_user(page, scrape, report);
    }
    for (size_t i = 0; i < scrape->n_stores; i++)
        add_shared_store(page, &scrape->stores[i]);
}
