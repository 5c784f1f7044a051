/* SPDX-License-Identifier: Apache-2.0 */
/* Chooses the pool sizes, measures each, and reports. */
#include "src/cli/size/curves/one_by_one.h"

#include <stdlib.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/progress_bar.h"
#include "src/cli/size/curves/curves.h"
#include "src/cli/size/curves/measure.h"
#include "src/cli/size/curves/plot.h"
#include "src/cli/size/curves/prompts.h"

static int by_blocks(const void *left, const void *right)
{
    uint32_t a = ((const struct point *)left)->n_blocks;
    uint32_t b = ((const struct point *)right)->n_blocks;

    return (a > b) - (a < b);
}

/* Powers of two, from the first that holds the longest prompt to the first that never evicts. */
static void choose_sizes(struct curves *curves)
{
    uint32_t longest_blocks = curves->prompts->longest / curves->prompts->block_tokens + 1;
    uint32_t n_blocks = 4;

    while (n_blocks <= longest_blocks)
        n_blocks *= 2;
    do
        curves->points[curves->n_points++].n_blocks = n_blocks;
    while (n_blocks <= curves->prompts->n_prefixes + longest_blocks &&
           (n_blocks *= 2) <= KVSHM_MAX_BLOCKS);
}

/* If a pool cannot be made, keep the points before it, which are those of the smaller pools. */
static int measure_all(struct curves *curves)
{
    for (struct progress_bar bar = {.n_parts = curves->n_points}; bar.n_done < bar.n_parts;
         bar.n_done++) {
        progress_bar_show(&bar, 0);

        enum kvshm_status status = measure_point(curves->prompts, &curves->points[bar.n_done]);
        progress_bar_clear(&bar);
        if (status) {
            curves->n_points = bar.n_done;
            return fail_with(status);
        }
    }
    return EXIT_OK;
}

static int measure_and_print(struct curves *curves, bool json)
{
    if (!curves->n_points)
        choose_sizes(curves);

    int status = measure_all(curves);
    if (!status || (status == EXIT_FAILED && curves->n_points && curves->prompts->n_uses))
        (json ? curves_print_json : curves_print_table)(curves);
    return status;
}

int size_one_by_one(const struct size_args *args, const struct trace *trace)
{
    struct prompts prompts;
    struct curves curves = {.prompts = &prompts, args->token_bytes, args->blocks.n};
    uint32_t id_tokens = trace->tokens_per_id < 16 ? 16 : trace->tokens_per_id;

    for (uint32_t i = 0; i < args->blocks.n; i++)
        curves.points[i].n_blocks = args->blocks.items[i];
    qsort(curves.points, curves.n_points, sizeof(*curves.points), by_blocks);

    int status = prompts_init(&prompts, trace, args->block_tokens ? args->block_tokens : id_tokens);
    if (!status)
        status = measure_and_print(&curves, args->json);
    if (!status && args->plot)
        status = plot_curves(&curves, size_title(args), args->plot);
    prompts_free(&prompts);
    return status;
}
