/* SPDX-License-Identifier: Apache-2.0 */
/* The three forms of a study's result, each in its own file. */
#ifndef KVS_CLI_SIZE_SWEEP_REPORT_H
#define KVS_CLI_SIZE_SWEEP_REPORT_H

#include "src/cli/size/sweep/study.h"

void print_study_table(const struct study *study);
void print_study_json(const struct study *study);

/* Whether the rows will fit in a chart. Both return an exit status. */
int check_plot(const struct study *study);
int plot_study(const struct study *study);

#endif
