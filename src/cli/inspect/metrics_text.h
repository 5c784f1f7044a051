/* SPDX-License-Identifier: Apache-2.0 */
/* Prometheus's text format, version 0.0.4. */
#ifndef KVS_CLI_INSPECT_METRICS_TEXT_H
#define KVS_CLI_INSPECT_METRICS_TEXT_H

#include <stdbool.h>
#include <stdio.h>

#include "src/cli/inspect/scrape.h"

/* Returns false if the text is incomplete, because memory ran out or a write failed. */
bool print_metrics(FILE *out, const struct scrape *scrape);

#endif
