/* SPDX-License-Identifier: Apache-2.0 */
/* Charts a study. The axis with the most choices is the x axis, and the others make the series. */
#include <math.h>
#include <stdio.h>

#include "src/cli/common/errors.h"
#include "src/cli/size/chart.h"
#include "src/cli/size/sweep/report.h"

enum panel {
    PANEL_HITS,
    PANEL_TTFT,
    PANEL_TBT,
    PANEL_LAST /* the highest rate, or else the preemptions */
};

static const struct {
    const char *title;
    const char *short_name;
} axis_names[N_AXES] = {
    {"KV memory of each GPU", "pool"}, {"Memory of the store", "memory"},
    {"Disk of the store", "disk"},     {"Replicas", "replicas"},
    {"Requests a second", "req/s"},
};

static int x_axis_of(const struct study *study)
{
    int most = 0;

    for (int axis = 1; axis < N_AXES; axis++)
        most = study->axes[axis].n > study->axes[most].n ? axis : most;
    return most;
}

static uint32_t count_series(const struct study *study, int x_axis)
{
    uint32_t n = 1;

    for (int axis = 0; axis < N_AXES; axis++)
        n *= axis == x_axis ? 1 : study->axes[axis].n;
    return n;
}

int check_plot(const struct study *study)
{
    uint32_t n_series = count_series(study, x_axis_of(study));

    if (n_series > MAX_SERIES)
        return FAIL(EXIT_USAGE, "the plot would have %u lines, and the most is %d: shorten a list",
                    n_series, MAX_SERIES);
    return EXIT_OK;
}

/* Find the row's series by its name, or start one. */
static uint32_t series_of(struct chart *chart, const struct study *study, const struct row *row)
{
    const int x_axis = x_axis_of(study);
    char name[sizeof(*chart->series_names)] = "";
    uint32_t series = 0;

    for (int axis = 0; axis < N_AXES; axis++)
        if (axis != x_axis && study->axes[axis].n > 1)
            snprintf(name + strlen(name), sizeof(name) - strlen(name), "%s%s: %s",
                     *name ? ", " : "", axis_names[axis].short_name, row->chosen[axis]->label.text);
    while (series < chart->n_series && strcmp(name, chart->series_names[series]) != 0)
        series++;
    chart->n_series += series == chart->n_series;
    memcpy(chart->series_names[series], name, sizeof(name));
    return series;
}

static void put(struct chart_line *line, uint32_t tick, double y)
{
    for (uint32_t i = 0; !line->is_drawn && i < MAX_LIST_ITEMS; i++)
        line->y[i] = NAN;
    line->is_drawn = true;
    line->y[tick] = y;
}

static void put_percentiles(struct chart_panel *panel, uint32_t series, uint32_t tick,
                            struct percentiles percentiles)
{
    put(&panel->solid[series], tick, percentiles.p99_s > 0 ? percentiles.p99_s : NAN);
    put(&panel->dashed[series], tick, percentiles.p50_s > 0 ? percentiles.p50_s : NAN);
}

static bool plots_highest_rate(const struct study *study)
{
    return study_has_target(study) && x_axis_of(study) != AXIS_RATE;
}

static void put_row(struct chart *chart, const struct study *study, const struct row *row)
{
    const int x_axis = x_axis_of(study);
    const uint32_t tick = (uint32_t)(row->chosen[x_axis] - study->axes[x_axis].items);
    const uint32_t series = series_of(chart, study, row);
    const struct outcome *outcome = &row->outcome;
    struct chart_panel *panels = chart->panels;

    put(&panels[PANEL_HITS].solid[series], tick,
        percent(outcome_hit_tokens(outcome), outcome->prompt_tokens));
    if (study_uses(study, AXIS_MEMORY))
        put(&panels[PANEL_HITS].dashed[series], tick,
            percent(outcome->hit_tokens[KVSHM_TIER_POOL], outcome->prompt_tokens));
    put_percentiles(&panels[PANEL_TTFT], series, tick, outcome->first_token);
    put_percentiles(&panels[PANEL_TBT], series, tick, outcome->between_tokens);
    put(&panels[PANEL_LAST].solid[series], tick,
        plots_highest_rate(study) ? row->highest.met : (double)outcome->preemptions);
}

int plot_study(const struct study *study)
{
    const int x_axis = x_axis_of(study);
    const struct choices *choices = &study->axes[x_axis];
    const struct latency_target target = study->args->target;
    struct chart chart = {
        .n_ticks = choices->n,
        .n_panels = study->is_timed ? MAX_PANELS : 1,
        .panels = {
            {study_uses(study, AXIS_MEMORY) ? "Prompt tokens that hit (dashed: in the pool)"
                                            : "Prompt tokens that hit",
             .scale = SCALE_PERCENT},
            {"Time to the first token, p99 (dashed: p50)", SCALE_SECONDS,
             .target = target.first_token_s},
            {"Time between tokens, p99 (dashed: p50)", SCALE_SECONDS,
             .target = target.between_tokens_s},
            {plots_highest_rate(study) ? "Most requests a second within the target" : "Preemptions",
             .scale = SCALE_PLAIN},
        }};

    snprintf(chart.title, sizeof(chart.title), "Simulated: %.40s", size_title(study->args));
    if (study->is_timed && study->axes[AXIS_RATE].n == 1)
        snprintf(chart.title + strlen(chart.title), sizeof(chart.title) - strlen(chart.title),
                 ", at %.20s requests a second", study->axes[AXIS_RATE].items->label.text);
    snprintf(chart.x_title, sizeof(chart.x_title), "%s", axis_names[x_axis].title);
    for (uint32_t i = 0; i < choices->n; i++)
        chart.ticks[i] = (struct chart_tick){.at = (i + 0.5) / choices->n, choices->items[i].label};
    for (const struct row *row = study->rows; row < study->rows + study->n_rows; row++) {
        put_row(&chart, study, row);
        if (row->outcome.refused)
            chart.ticks[row->chosen[x_axis] - choices->items].note =
                (struct number_text){"refusals"};
    }
    return chart_write(&chart, study->args->plot);
}
