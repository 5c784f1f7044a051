/* SPDX-License-Identifier: Apache-2.0 */
/* The metrics of the stores, and of the worker groups' use of them. */
#ifndef KVS_CLI_INSPECT_METRICS_STORE_H
#define KVS_CLI_INSPECT_METRICS_STORE_H

#include "src/cli/inspect/metrics_page.h"
#include "src/cli/inspect/scrape.h"

void add_stores(struct page *page, const struct scrape *scrape);

#endif
