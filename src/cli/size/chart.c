/* SPDX-License-Identifier: Apache-2.0 */
/* Lays a chart out, chooses the levels of its y axes, and writes it. */
#include "src/cli/size/chart.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "src/cli/common/errors.h"

enum {
    /* Around the area of a panel's lines. */
    LEFT_MARGIN = 64,
    RIGHT_MARGIN = 40,
    TOP_MARGIN = 32,
    BOTTOM_MARGIN = 64,

    CHARACTER_WIDTH = 7,
    LEGEND_ROW = 20
};

/* These can be told apart with the common kinds of colour blindness. */
static const char *const colours[MAX_SERIES] = {"#d95f02", "#1f6fb4", "#777",    "#009e73",
                                                "#cc79a7", "#e6ab02", "#56b4e9", "#000"};

/* A panel's place, and its y axis. On a logarithmic one, these three are exponents of ten. */
struct frame {
    int left;
    int top;
    int width;
    int height;
    bool is_logarithmic;
    double low;
    double high;
    double step;
};

static void widen(const struct chart *chart, const struct chart_line *line, double range[2])
{
    for (uint32_t i = 0; line->is_drawn && i < chart->n_ticks; i++) {
        if (line->y[i] > 0) {
            range[0] = fmin(range[0], line->y[i]);
            range[1] = fmax(range[1], line->y[i]);
        }
    }
}

static void choose_levels(struct frame *frame, const struct chart *chart,
                          const struct chart_panel *panel)
{
    double range[2] = {panel->target > 0 ? panel->target : INFINITY, panel->target};

    for (uint32_t s = 0; s < chart->n_series; s++) {
        widen(chart, &panel->solid[s], range);
        widen(chart, &panel->dashed[s], range);
    }
    if (range[1] == 0)
        range[0] = range[1] = 4;
    frame->is_logarithmic = panel->scale == SCALE_SECONDS;
    if (frame->is_logarithmic) {
        frame->low = floor(log10(range[0]));
        frame->high = floor(log10(range[1])) + 1;
        frame->step = 1;
        return;
    }

    double power = pow(10, floor(log10(range[1])));
    double leading = range[1] / power;
    frame->step = power * (leading < 1.5 ? 0.2 : leading < 3 ? 0.5 : leading < 7 ? 1 : 2);
    frame->high = (floor(range[1] / frame->step) + 1) * frame->step;
}

static double y_of(const struct frame *frame, double value)
{
    double level = frame->is_logarithmic ? fmax(log10(value), frame->low) : value;

    return frame->top + frame->height * (frame->high - level) / (frame->high - frame->low);
}

static double x_of(const struct frame *frame, const struct chart_tick *tick)
{
    return frame->left + frame->width * tick->at;
}

static void draw_y_axis(FILE *out, const struct frame *frame, const struct chart_panel *panel)
{
    for (int i = 0; i <= lround((frame->high - frame->low) / frame->step); i++) {
        double level = frame->low + i * frame->step;
        double value = frame->is_logarithmic ? pow(10, level) : level;
        double y = y_of(frame, value);

        fprintf(out,
                "<path d='M%d %.1fh%d' stroke='#ddd'/><text x='%d' y='%.1f' text-anchor='end'>",
                frame->left, y, frame->width, frame->left - 10, y + 4);
        if (frame->is_logarithmic)
            fprintf(out, "%s</text>\n", in_time_units(value).text);
        else
            fprintf(out, "%g%s</text>\n", value, panel->scale == SCALE_PERCENT ? "%" : "");
    }
    if (panel->target > 0)
        fprintf(out,
                "<path d='M%d %.1fh%d' stroke='#222' stroke-dasharray='1 3'/>"
                "<text x='%d' y='%.1f' font-size='10'>target</text>\n",
                frame->left, y_of(frame, panel->target), frame->width,
                frame->left + frame->width + 6, y_of(frame, panel->target) + 3);
}

/* A label that would touch the one before it is left out. */
static void draw_x_axis(FILE *out, const struct frame *frame, const struct chart *chart)
{
    const int bottom = frame->top + frame->height;
    int title_y = bottom + 40;
    double free_x = -INFINITY;

    for (const struct chart_tick *t = chart->ticks; t < chart->ticks + chart->n_ticks; t++) {
        double x = x_of(frame, t);
        double half =
            CHARACTER_WIDTH * fmax((double)strlen(t->label.text), (double)strlen(t->note.text)) / 2;

        if (x - half < free_x)
            continue;
        free_x = x + half + 4;
        fprintf(out, "<text x='%.1f' y='%d' text-anchor='middle'>%s</text>\n", x, bottom + 20,
                t->label.text);
        if (!*t->note.text)
            continue;
        title_y = bottom + 54;
        fprintf(out, "<text x='%.1f' y='%d' text-anchor='middle' fill='#666'>%s</text>\n", x,
                bottom + 35, t->note.text);
    }
    fprintf(out, "<text x='%d' y='%d' text-anchor='middle'>%s</text>\n",
            frame->left + frame->width / 2, title_y, chart->x_title);
}

static void draw_line(FILE *out, const struct frame *frame, const struct chart *chart,
                      const struct chart_line *line, const char *colour, bool is_dashed)
{
    if (!line->is_drawn)
        return;
    fprintf(out, "<g stroke='%s' stroke-width='2' fill='none'><path%s d='M0 0", colour,
            is_dashed ? " stroke-dasharray='5 4'" : "");
    for (uint32_t i = 0; i < chart->n_ticks; i++)
        if (!isnan(line->y[i]))
            fprintf(out, " %c%.1f %.1f", i && !isnan(line->y[i - 1]) ? 'L' : 'M',
                    x_of(frame, &chart->ticks[i]), y_of(frame, line->y[i]));
    fputs("'/>", out);
    for (uint32_t i = 0; i < chart->n_ticks; i++)
        if (!isnan(line->y[i]))
            fprintf(out, "<circle cx='%.1f' cy='%.1f' r='2.5' fill='%s'/>",
                    x_of(frame, &chart->ticks[i]), y_of(frame, line->y[i]),
                    is_dashed ? "#fff" : colour);
    fputs("</g>\n", out);
}

static void draw_panel(FILE *out, struct frame frame, const struct chart *chart,
                       const struct chart_panel *panel)
{
    choose_levels(&frame, chart, panel);
    if (panel->title)
        fprintf(out, "<text x='%d' y='%d' font-weight='bold'>%s</text>\n", frame.left,
                frame.top - 12, panel->title);
    draw_y_axis(out, &frame, panel);
    draw_x_axis(out, &frame, chart);
    for (uint32_t s = 0; s < chart->n_series; s++) {
        draw_line(out, &frame, chart, &panel->dashed[s], colours[s], true);
        draw_line(out, &frame, chart, &panel->solid[s], colours[s], false);
    }
}

/* Returns the y at which it ends. With `out` NULL, it draws nothing. */
static int draw_legend(FILE *out, const struct chart *chart, int width)
{
    int x = LEFT_MARGIN;
    int y = 50;

    for (uint32_t s = 0; s < chart->n_series && *chart->series_names[s]; s++) {
        int item_width = 56 + CHARACTER_WIDTH * (int)strlen(chart->series_names[s]);

        if (x + item_width > width) {
            x = LEFT_MARGIN;
            y += LEGEND_ROW;
        }
        if (out)
            fprintf(out,
                    "<path d='M%d %dh26' stroke='%s' stroke-width='2.5'%s/>"
                    "<text x='%d' y='%d'>%s</text>\n",
                    x, y, colours[s],
                    chart->panels->solid[s].is_drawn ? "" : " stroke-dasharray='5 4'", x + 32,
                    y + 4, chart->series_names[s]);
        x += item_width;
    }
    return *chart->series_names[0] ? y + 10 : y - 10;
}

/* A file's name need not be UTF-8, so keep only ASCII. */
static void put_text(FILE *out, const char *text)
{
    for (; *text; text++)
        if (*text >= ' ' && *text <= '~')
            fprintf(out, strchr("<>&", *text) ? "&#%d;" : "%c", *text);
        else
            fputc('?', out);
}

static void draw(FILE *out, const struct chart *chart)
{
    const int n_columns = chart->n_panels > 1 ? 2 : 1;
    const int n_rows = ((int)chart->n_panels + 1) / 2;
    const int cell_width = n_columns > 1 ? 460 : 720;
    const int cell_height = n_columns > 1 ? 290 : 370;
    const int top = draw_legend(NULL, chart, n_columns * cell_width);

    fprintf(out,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' "
            "font-family='sans-serif' font-size='12' fill='#222'>\n"
            "<rect width='100%%' height='100%%' fill='#fff'/>\n<text x='%d' y='26' font-size='15'>",
            n_columns * cell_width, top + n_rows * cell_height, LEFT_MARGIN);
    put_text(out, chart->title);
    fputs("</text>\n", out);
    draw_legend(out, chart, n_columns * cell_width);
    for (int i = 0; i < (int)chart->n_panels; i++) {
        const struct frame frame = {
            .left = i % n_columns * cell_width + LEFT_MARGIN,
            .top = top + i / n_columns * cell_height + TOP_MARGIN,
            .width = cell_width - LEFT_MARGIN - RIGHT_MARGIN,
            .height = cell_height - TOP_MARGIN - BOTTOM_MARGIN,
        };

        draw_panel(out, frame, chart, &chart->panels[i]);
    }
    fputs("</svg>\n", out);
}

int chart_write(const struct chart *chart, const char *path)
{
    FILE *out = fopen(path, "we");

    if (out)
        draw(out, chart);
    if (!out || (ferror(out) | fclose(out)))
        return FAIL(EXIT_FAILED, "cannot write %s: %s", path, strerror(errno));
    return EXIT_OK;
}
