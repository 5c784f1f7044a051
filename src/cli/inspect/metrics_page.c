/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cli/inspect/metrics_page.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <kvshm/types.h>

#include "src/cli/common/memory.h"

FILE *stream_of(struct page *page, const char *name, const char *help, const char *type)
{
    struct family *family = page->families;

    for (; family < page->families + page->n_families; family++)
        if (strcmp(family->name, name) == 0)
            return family->stream;
    if (page->n_families++ == MAX_FAMILIES)
        abort(); /* the names are constants of this folder */

    family->name = name;
    family->stream = must_exist(open_memstream(&family->text, &family->bytes));
    fprintf(family->stream, "# HELP kvshm_%s %s.\n# TYPE kvshm_%s %s\n", name, help, name, type);
    return family->stream;
}

FILE *stream_of_metric(struct page *page, const struct metric *metric)
{
    const char *last_word = strrchr(metric->name, '_');
    bool counts = last_word && strcmp(last_word, "_total") == 0;

    return stream_of(page, metric->name, metric->help, counts ? "counter" : "gauge");
}

void add_samples(struct page *page, const char *labels, const struct metric *metrics, size_t n)
{
    for (const struct metric *metric = metrics; metric < metrics + n; metric++)
        fprintf(stream_of_metric(page, metric), "kvshm_%s{%s} %" PRIu64 "\n", metric->name, labels,
                metric->value);
}

void add_metrics(struct page *page, const char *group, const struct metric *metrics, size_t n)
{
    char labels[KVSHM_MAX_NAME + 16];

    snprintf(labels, sizeof(labels), "group=\"%s\"", group);
    add_samples(page, labels, metrics, n);
}

bool finish_page(struct page *page, FILE *out)
{
    bool is_whole = true;

    for (struct family *family = page->families; family < page->families + page->n_families;
         family++) {
        is_whole &= !ferror(family->stream);
        is_whole &= fclose(family->stream) == 0 && family->text;
        is_whole = is_whole && fwrite(family->text, 1, family->bytes, out) == family->bytes;
        free(family->text);
    }
    return is_whole;
}
