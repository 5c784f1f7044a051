/* SPDX-License-Identifier: Apache-2.0 */
/* The segment as a reader of KV events uses it. A reader writes nothing and delays nobody. */
#ifndef KVS_SHM_SEGMENT_READER_H
#define KVS_SHM_SEGMENT_READER_H

#include "shm/segment.h"

/*
 * Try once to attach to the worker group that segment->name names. KVSHM_WAIT: no live one has that
 * name yet. On failure the segment is closed but keeps its name, so the call can be repeated.
 */
enum kvshm_status kvs_segment_watch(struct kvs_segment *segment);

/* Map the events. Call it after seeing `reserved`. KVSHM_INVALID: the pool has events off. */
enum kvshm_status kvs_segment_map_events(struct kvs_segment *segment);

#endif
