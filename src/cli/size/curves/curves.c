/* SPDX-License-Identifier: Apache-2.0 */
/* Prints the result of kvshm size, as a table or as JSON. */
#include "src/cli/size/curves/curves.h"

#include <json.h>
#include <stdio.h>

#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/size/curves/prompts.h"

const char *const curve_names[N_CURVES] = {"lru", "adaptive", "clairvoyant"};

double curves_gib(const struct curves *curves, uint32_t n_blocks)
{
    return (double)n_blocks * curves->prompts->block_tokens * curves->token_bytes / (1 << 30);
}

void curves_print_table(const struct curves *curves)
{
    const struct prompts *prompts = curves->prompts;

    printf("Hits among %s prompt tokens of %s requests, in blocks of %u tokens:\n\n%12s%16s%s",
           with_commas(prompts->n_tokens).text, with_commas(prompts->trace->n_requests).text,
           prompts->block_tokens, "Blocks", "Tokens", curves->token_bytes ? "         GiB" : "");
    for (int curve = 0; curve < N_CURVES; curve++)
        printf(" %12s", curve_names[curve]);
    for (const struct point *p = curves->points; p < curves->points + curves->n_points; p++) {
        printf("\n%12s%16s", with_commas(p->n_blocks).text,
               with_commas((uint64_t)p->n_blocks * prompts->block_tokens).text);
        if (curves->token_bytes)
            printf("%12.2f", curves_gib(curves, p->n_blocks));
        for (int curve = 0; curve < N_CURVES; curve++)
            printf(" %11.1f%%", percent(p->hit_tokens[curve], prompts->n_tokens));
        if (p->refused)
            printf("   (%s prompts do not fit)", with_commas(p->refused).text);
    }
    putchar('\n');
    if (prompts->n_prefixes == prompts->n_uses)
        puts("\nNo two prompts share a block. Does the trace have hash_ids?");
}

void curves_print_json(const struct curves *curves)
{
    const struct prompts *prompts = curves->prompts;
    json_object *points = json_object_new_array();

    for (const struct point *p = curves->points; p < curves->points + curves->n_points; p++) {
        const struct field hits[] = {
            {curve_names[CURVE_LRU], .count = p->hit_tokens[CURVE_LRU]},
            {curve_names[CURVE_ADAPTIVE], .count = p->hit_tokens[CURVE_ADAPTIVE]},
            {curve_names[CURVE_CLAIRVOYANT], .count = p->hit_tokens[CURVE_CLAIRVOYANT]},
        };
        const struct field fields[] = {
            {"blocks", .count = p->n_blocks},
            {"tokens", .count = (uint64_t)p->n_blocks * prompts->block_tokens},
            {"gib", curves->token_bytes ? FIELD_REAL : FIELD_JSON,
             .real = curves_gib(curves, p->n_blocks)},
            {"refused", .count = p->refused},
            {"hit_tokens", FIELD_JSON, .json = fields_to_json(hits, COUNT(hits))},
        };

        json_object_array_add(points, fields_to_json(fields, COUNT(fields)));
    }

    const struct field fields[] = {{"requests", .count = prompts->trace->n_requests},
                                   {"prompt_tokens", .count = prompts->n_tokens},
                                   {"block_tokens", .count = prompts->block_tokens},
                                   {"sizes", FIELD_JSON, .json = points}};
    print_json(fields, COUNT(fields));
}
