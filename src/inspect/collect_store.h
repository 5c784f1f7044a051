/* SPDX-License-Identifier: Apache-2.0 */
/* The part of a report that is about the worker group's store. */
#ifndef KVS_INSPECT_COLLECT_STORE_H
#define KVS_INSPECT_COLLECT_STORE_H

#include <kvshm/inspect.h>

#include "shm/segment.h"

/* The segment has its shape. A store that cannot be read is no failure, and is left out. */
void kvs_collect_store(struct kvshm_report *report, const struct kvs_segment *segment);

#endif
