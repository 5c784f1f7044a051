/* SPDX-License-Identifier: Apache-2.0 */
/* Opens the store anew for each report, so that an inspector never keeps its memory alive. */
#include "src/inspect/collect_store.h"

#include "src/inspect/report.h"
#include "src/store/store_report.h"

static void keep_figures(struct kvshm_report *report, const struct kvshm_store_report *figures)
{
    struct kvshm_store_report *copy = kvs_report_alloc(report, 1, sizeof(*copy));

    if (!copy)
        return;
    *copy = *figures;
    copy->name = report->store_name;
    copy->memory_dir = kvs_report_text(report, figures->memory_dir, SIZE_MAX);
    copy->disk_dir = kvs_report_text(report, figures->disk_dir, SIZE_MAX);
    copy->warning = kvs_report_text(report, figures->warning, SIZE_MAX);
    report->store = copy;
}

/* The leader looks at the store only when it has work, so an idle one may not know of trouble. */
static void collect_shared(struct kvshm_report *report)
{
    const struct kvshm_store_report *figures;
    const char *trouble = "";

    if (kvshm_store_inspect(report->store_name, &figures)) {
        trouble = kvshm_last_error();
    } else {
        keep_figures(report, figures);
        if (!figures->is_serving)
            trouble = "the store's server is not running";
        kvshm_store_report_free(figures);
    }
    if (*trouble)
        report->store_trouble = kvs_report_text(report, trouble, SIZE_MAX);
}

/* What one of the host blocks takes, over the ranks that have registered their buffers. */
static uint64_t host_block_bytes(const struct kvs_segment *segment)
{
    uint64_t bytes = 0;

    for (uint32_t r = 0; r < segment->params.n_ranks; r++)
        bytes += atomic_load(&kvs_segment_rank(segment, r)->part_bytes);
    return bytes;
}

static void collect_private(struct kvshm_report *report, const struct kvs_segment *segment)
{
    uint64_t block_bytes = host_block_bytes(segment);
    struct kvshm_store_report figures;
    struct kvs_store store;

    if (!kvs_store_attach_private(&store, kvs_anonymous_read_id(&segment->header->store.index)))
        return;
    kvs_store_count(&store, &figures);
    kvs_store_close(&store);
    figures.memory_dir = figures.disk_dir = figures.warning = "";
    figures.memory.capacity_bytes *= block_bytes; /* a private index counts blocks */
    figures.memory.used_bytes *= block_bytes;
    keep_figures(report, &figures);
}

void kvs_collect_store(struct kvshm_report *report, const struct kvs_segment *segment)
{
    const struct kvs_store_use *use = &segment->header->store;

    report->store_name = kvs_report_text(report, segment->shape.store, KVSHM_MAX_NAME);
    report->store_trouble = kvs_report_text(report, use->trouble, sizeof(use->trouble));
    report->dropped_saves = atomic_load(&use->dropped_saves);
    report->late_fetches = atomic_load(&use->late_fetches); /* first, so it is never the larger */
    report->fetches = atomic_load(&use->fetches);
    if (report->store_name && *report->store_name)
        collect_shared(report);
    else if (segment->shape.host_blocks)
        collect_private(report, segment);
}
