/* SPDX-License-Identifier: Apache-2.0 */
/* An inspector's private state, and the making of reports, shared by the files of this folder. */
#ifndef KVS_INSPECT_INSPECTOR_H
#define KVS_INSPECT_INSPECTOR_H

#include <kvshm/inspect.h>

#include "shm/segment.h"
#include "src/base/error.h"
#include "src/cache/coordinator.h"

struct kvshm_inspector {
    struct kvs_segment segment;
    int poller; /* these three are -1 until the descriptor is asked for */
    int notifier;
    int timer;
    uint64_t notified_ns;
    struct kvs_cache cache; /* in the segment, once there is a pool. Nothing in it can be trusted */
};

/* inspector.c */

/* kvshm_inspector_health(), which leaves the descriptor alone. *due_ns is when to look again. */
enum kvshm_status kvs_inspector_check_health(const struct kvshm_inspector *inspector,
                                             int32_t *culprit, uint64_t *due_ns);

/* Map the pool, unless that is done or there is none yet. */
enum kvshm_status kvs_inspector_map_pool(struct kvshm_inspector *inspector);

/* report.c */

/* An empty one. It owns what the next two return, which is NULL if memory runs out. */
struct kvshm_report *kvs_report_create(void);
void *kvs_report_alloc(struct kvshm_report *report, size_t count, size_t item_bytes);

/* A copy of up to `bytes`, with '?' for each byte that is not part of printable UTF-8. */
const char *kvs_report_text(struct kvshm_report *report, const char *text, size_t bytes);

/* KVSHM_NO_MEMORY if either has ever returned NULL. */
enum kvshm_status kvs_report_status(const struct kvshm_report *report);

/* snapshot.c */

/* The cache and the header, as they were at one moment. */
struct kvs_snapshot {
    struct kvs_header header;
    struct kvs_cache cache;
    struct kvs_mapping memory;
};

enum kvshm_status kvs_snapshot_take(struct kvs_snapshot *snapshot,
                                    const struct kvshm_inspector *inspector, uint64_t deadline_ns);

#endif
