/* SPDX-License-Identifier: Apache-2.0 */
/* Each function here returns the number of lines that it has printed. */
#include "src/cli/inspect/store_text.h"

#include "src/cli/common/numbers.h"

static uint32_t print_traffic(FILE *out, const struct kvshm_tier_report *tier)
{
    fprintf(out, "%s written, %s read; %s dropped, %s corrupt, %s errors\n",
            with_commas(tier->writes).text, with_commas(tier->reads).text,
            with_commas(tier->dropped_writes).text, with_commas(tier->corrupt_objects).text,
            with_commas(tier->errors).text);
    return 1;
}

/* It leaves a second line open for the traffic. */
static uint32_t print_contents(FILE *out, const char *title, const struct kvshm_tier_report *tier)
{
    fprintf(out, "  %-9s %s of %s (%.0f%%); %s objects, %s evicted\n%12s", title,
            in_units(tier->used_bytes).text, in_units(tier->capacity_bytes).text,
            percent(tier->used_bytes, tier->capacity_bytes), with_commas(tier->objects).text,
            with_commas(tier->evictions).text, "");
    return 1;
}

static uint32_t print_tiers(FILE *out, const struct kvshm_store_report *store)
{
    uint32_t n_lines = print_contents(out, "Memory", &store->memory) + 1;

    fprintf(out, "%s written; %s dropped\n", with_commas(store->memory.writes).text,
            with_commas(store->memory.dropped_writes).text);
    if (*store->disk_dir) {
        n_lines += print_contents(out, "Disk", &store->disk);
        n_lines += print_traffic(out, &store->disk);
    }
    if (store->has_remote) {
        fprintf(out, "  Remote    %s; ", store->remote_is_up ? "up" : "DOWN");
        n_lines += print_traffic(out, &store->remote);
    }
    return n_lines;
}

static uint32_t print_note(FILE *out, const char *title, const char *text)
{
    if (!*text)
        return 0;
    fprintf(out, "%12s%s: %s\n", "", title, text);
    return 1;
}

uint32_t print_store(FILE *out, const struct kvshm_report *report)
{
    const struct kvshm_store_report *store = report->store;

    if (*report->store_name)
        fprintf(out, "  Store     \"%s\", %s; %s saves dropped; %s fetches, %s late\n",
                report->store_name, store && store->is_serving ? "served" : "NOT SERVED",
                with_commas(report->dropped_saves).text, with_commas(report->fetches).text,
                with_commas(report->late_fetches).text);
    else if (store || *report->store_trouble) /* an older dump has only host_blocks */
        fprintf(out, "  Store     %s host blocks; %s saves dropped\n",
                with_commas(report->host_blocks).text, with_commas(report->dropped_saves).text);
    else
        return 0;

    uint32_t n_lines = 1 + print_note(out, "Not in use", report->store_trouble);
    if (store) {
        n_lines += print_note(out, "Warning", store->warning);
        n_lines += print_tiers(out, store);
    }
    return n_lines;
}
