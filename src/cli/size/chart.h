/* SPDX-License-Identifier: Apache-2.0 */
/* Line charts as SVG: one panel or a grid of them, with the same x axis and the same legend. */
#ifndef KVS_CLI_SIZE_CHART_H
#define KVS_CLI_SIZE_CHART_H

#include <stdbool.h>
#include <stdint.h>

#include "src/cli/common/numbers.h"
#include "src/cli/common/options.h"

enum {
    MAX_SERIES = 8,
    MAX_PANELS = 4
};

struct chart_tick {
    double at; /* from 0 at the left to 1 at the right */
    struct number_text label;
    struct number_text note; /* a second line, or empty */
};

struct chart_line {
    bool is_drawn;
    double y[MAX_LIST_ITEMS]; /* at each tick; NAN leaves a gap */
};

struct chart_panel {
    const char *title;
    enum {
        SCALE_PLAIN,
        SCALE_PERCENT,
        SCALE_SECONDS /* logarithmic */
    } scale;
    double target; /* a level to mark, or zero */
    struct chart_line solid[MAX_SERIES];
    struct chart_line dashed[MAX_SERIES];
};

/* The title may be any bytes. The other texts must need no escaping. */
struct chart {
    char title[128];
    char x_title[64];
    uint32_t n_ticks;
    uint32_t n_series;
    uint32_t n_panels;
    struct chart_tick ticks[MAX_LIST_ITEMS];
    char series_names[MAX_SERIES][128]; /* a single series may have none */
    struct chart_panel panels[MAX_PANELS];
};

/* Returns an exit status. */
int chart_write(const struct chart *chart, const char *path);

#endif
