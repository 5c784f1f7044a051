/* SPDX-License-Identifier: Apache-2.0 */
/* Reading a store's counters. */
#ifndef KVS_STORE_STORE_REPORT_H
#define KVS_STORE_STORE_REPORT_H

#include <kvshm/store.h>

#include "src/store/store.h"

/* Fill in all of a report but its texts. */
void kvs_store_count(const struct kvs_store *store, struct kvshm_store_report *report);

#endif
