/* SPDX-License-Identifier: Apache-2.0 */
/* Draws the curves as SVG: pool sizes on a logarithmic x axis, and the hit rate on the y axis. */
#include "src/cli/size/plot.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/numbers.h"
#include "src/cli/size/curves.h"

enum {
    WIDTH = 720,
    HEIGHT = 420,
    LEFT = 64,
    RIGHT = WIDTH - 40,
    TOP = 76,
    BOTTOM = HEIGHT - 64,
    LABEL_WIDTH = 60
};

static const char *const strokes[N_CURVES] = {"stroke='#d95f02'", "stroke='#1f6fb4'",
                                              "stroke='#777' stroke-dasharray='5 4'"};

static double x_of(const struct curves *curves, uint32_t n_blocks)
{
    double least = curves->points[0].n_blocks;
    double span = log(curves->points[curves->n_points - 1].n_blocks / least);

    return LEFT + (RIGHT - LEFT) * (span > 0 ? log(n_blocks / least) / span : 0.5);
}

static double y_of(double share, int top_share)
{
    return BOTTOM - (BOTTOM - TOP) * share / top_share;
}

/* Write up to 40 characters as XML text. A file's name need not be UTF-8, so keep only ASCII. */
static void put_text(FILE *out, const char *text)
{
    for (int n = 0; *text && n < 40; text++, n++)
        if (*text >= ' ' && *text <= '~')
            fprintf(out, strchr("<>&", *text) ? "&#%d;" : "%c", *text);
        else
            fputc('?', out);
}

static void draw_axes(FILE *out, const struct curves *curves, int top_share, int step)
{
    double last_x = -LABEL_WIDTH;

    for (int share = 0; share <= top_share; share += step)
        fprintf(out,
                "<path d='M%d %.1fH%d' stroke='#ddd'/><text x='%d' y='%.1f' "
                "text-anchor='end'>%d%%</text>\n",
                LEFT, y_of(share, top_share), RIGHT, LEFT - 10, y_of(share, top_share) + 4, share);
    for (const struct point *p = curves->points; p < curves->points + curves->n_points; p++) {
        double x = x_of(curves, p->n_blocks);
        double gib = curves_gib(curves, p->n_blocks);

        if (x - last_x < LABEL_WIDTH)
            continue;
        last_x = x;
        fprintf(out, "<text x='%.1f' y='%d' text-anchor='middle'>%s</text>\n", x, BOTTOM + 20,
                with_commas(p->n_blocks).text);
        if (curves->token_bytes)
            fprintf(out, "<text x='%.1f' y='%d' text-anchor='middle' fill='#666'>%.3g %s</text>\n",
                    x, BOTTOM + 35, gib < 1000 ? gib : gib / 1024, gib < 1000 ? "GiB" : "TiB");
    }
    fprintf(out, "<text x='%d' y='%d' text-anchor='middle'>Blocks of %u tokens</text>\n",
            (LEFT + RIGHT) / 2, HEIGHT - 10, curves->prompts->block_tokens);
}

static void draw_curve(FILE *out, const struct curves *curves, int curve, int top_share)
{
    fprintf(out, "<g %s stroke-width='2' fill='none'><path d='M%d 50h26", strokes[curve],
            LEFT + 120 * curve);
    for (const struct point *p = curves->points; p < curves->points + curves->n_points; p++)
        fprintf(out, " %c%.1f %.1f m-2 0a2 2 0 1 0 4 0a2 2 0 1 0-4 0m2 0",
                p == curves->points ? 'M' : 'L', x_of(curves, p->n_blocks),
                y_of(percent(p->hit_tokens[curve], curves->prompts->n_tokens), top_share));
    fprintf(out, "'/></g><text x='%d' y='54'>%s</text>\n", LEFT + 120 * curve + 32,
            curve_names[curve]);
}

int plot_curves(const struct curves *curves, const char *title, const char *path)
{
    double most = percent(curves->points[curves->n_points - 1].hit_tokens[CURVE_CLAIRVOYANT],
                          curves->prompts->n_tokens);
    int step = most > 25 ? 10 : most > 8 ? 5 : 1;
    int top_share = ((int)most / step + 1) * step;
    FILE *out = fopen(path, "we");

    if (!out)
        return FAIL(EXIT_FAILED, "cannot write %s: %s", path, strerror(errno));
    fprintf(
        out,
        "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' font-family='sans-serif' "
        "font-size='12' fill='#222'>\n<rect width='100%%' height='100%%' fill='#fff'/>\n"
        "<text x='%d' y='26' font-size='15'>Prompt tokens that hit the cache: ",
        WIDTH, HEIGHT, LEFT);
    put_text(out, title);
    fputs("</text>\n", out);
    draw_axes(out, curves, top_share, step);
    for (int curve = 0; curve < N_CURVES; curve++)
        draw_curve(out, curves, curve, top_share);
    fputs("</svg>\n", out);
    if (ferror(out) | fclose(out))
        return FAIL(EXIT_FAILED, "cannot write %s: %s", path, strerror(errno));
    return EXIT_OK;
}
