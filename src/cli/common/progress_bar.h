/* SPDX-License-Identifier: Apache-2.0 */
/* A progress bar on standard error, if that is a terminal. */
#ifndef KVS_CLI_COMMON_PROGRESS_BAR_H
#define KVS_CLI_COMMON_PROGRESS_BAR_H

#include <stdbool.h>
#include <stdint.h>

/* The work consists of parts that take about equally long. Zero the fields after the first. */
struct progress_bar {
    uint32_t n_parts; /* may be an estimate */
    uint32_t n_done;
    double next_s;
    bool is_drawn;
};

/* Redraw it, unless that was just done. `share` is how much of the present part is done. */
void progress_bar_show(struct progress_bar *bar, double share);

/* Call this before printing anything else. */
void progress_bar_clear(struct progress_bar *bar);

#endif
