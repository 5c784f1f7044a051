/* SPDX-License-Identifier: Apache-2.0 */
/* Charts the curves: pool sizes on a logarithmic x axis, and the hit rate on the y axis. */
#include "src/cli/size/curves/plot.h"

#include <math.h>
#include <stdio.h>

#include "src/cli/size/chart.h"

static struct chart_tick tick_of(const struct curves *curves, uint32_t n_blocks)
{
    double least = curves->points[0].n_blocks;
    double span = log(curves->points[curves->n_points - 1].n_blocks / least);
    double gib = curves_gib(curves, n_blocks);
    struct chart_tick tick = {.at = span > 0 ? log(n_blocks / least) / span : 0.5,
                              .label = with_commas(n_blocks)};

    if (curves->token_bytes)
        snprintf(tick.note.text, sizeof(tick.note.text), "%.3g %s", gib < 1000 ? gib : gib / 1024,
                 gib < 1000 ? "GiB" : "TiB");
    return tick;
}

int plot_curves(const struct curves *curves, const char *title, const char *path)
{
    struct chart chart = {.n_ticks = curves->n_points,
                          .n_series = N_CURVES,
                          .n_panels = 1,
                          .panels = {{.scale = SCALE_PERCENT}}};

    snprintf(chart.title, sizeof(chart.title), "Prompt tokens that hit the cache: %.40s", title);
    snprintf(chart.x_title, sizeof(chart.x_title), "Blocks of %u tokens",
             curves->prompts->block_tokens);
    for (uint32_t i = 0; i < curves->n_points; i++)
        chart.ticks[i] = tick_of(curves, curves->points[i].n_blocks);
    for (int curve = 0; curve < N_CURVES; curve++) {
        struct chart_line *line =
            &(curve == CURVE_CLAIRVOYANT ? chart.panels->dashed : chart.panels->solid)[curve];

        snprintf(chart.series_names[curve], sizeof(*chart.series_names), "%s", curve_names[curve]);
        line->is_drawn = true;
        for (uint32_t i = 0; i < curves->n_points; i++)
            line->y[i] = percent(curves->points[i].hit_tokens[curve], curves->prompts->n_tokens);
    }
    return chart_write(&chart, path);
}
