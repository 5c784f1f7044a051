/* SPDX-License-Identifier: Apache-2.0 */
/* --plot: drawing the result of kvshm size. */
#ifndef KVS_CLI_SIZE_CURVES_PLOT_H
#define KVS_CLI_SIZE_CURVES_PLOT_H

#include "src/cli/size/curves/curves.h"

/* Write the curves to an SVG file. Returns an exit status. */
int plot_curves(const struct curves *curves, const char *title, const char *path);

#endif
