/* SPDX-License-Identifier: Apache-2.0 */
/* Draws a progress bar, ten times a second. */
#include "src/cli/common/progress_bar.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "src/cli/common/clock.h"

void progress_bar_show(struct progress_bar *bar, double share)
{
    static const char full[] = "##############################";
    const int width = sizeof(full) - 1;

    if (now_s() < bar->next_s)
        return;
    bar->next_s = now_s() + 0.1;
    bar->is_drawn = isatty(STDERR_FILENO);
    if (!bar->is_drawn)
        return;

    double done = fmin((bar->n_done + share) / bar->n_parts, 0.99);
    fprintf(stderr, "\r[%-*.*s] %2.0f%%", width, (int)(done * width), full, 100 * done);
}

void progress_bar_clear(struct progress_bar *bar)
{
    if (bar->is_drawn)
        fputs("\r\033[K", stderr);
    bar->is_drawn = false;
    bar->next_s = 0;
}
