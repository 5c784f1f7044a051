/* SPDX-License-Identifier: Apache-2.0 */
/* Parses the value of --group, such as window=4096,block-size=64. */
#include "src/cli/common/cache_group.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/options.h"

/* The length of Whisper's encoder output. */
enum {
    DEFAULT_ENCODER_TOKENS = 1500
};

static bool parse_stage(struct kvshm_group_opts *opts, const char *value)
{
    uint32_t stage;

    if (!parse_count("stage", value, 0, KVSHM_MAX_STAGES - 1, &stage))
        return false;
    opts->stages |= 1U << stage;
    return true;
}

static bool parse_setting(struct kvshm_group_opts *opts, const char *name, const char *value)
{
    const struct {
        const char *name;
        uint32_t *count;
    } settings[] = {
        {"block-size", &opts->block_tokens},
        {"kernel-block-size", &opts->kernel_block_tokens},
        {"cp-ranks", &opts->cp_ranks},
        {"cp-interleave", &opts->cp_interleave},
        {"checkpoint-align", &opts->checkpoint_align},
    };

    for (size_t i = 0; i < COUNT(settings); i++)
        if (strcmp(name, settings[i].name) == 0)
            return parse_count(name, value ? value : "", 1, KVSHM_MAX_TOKENS, settings[i].count);
    if (strcmp(name, "stage") == 0)
        return parse_stage(opts, value ? value : "");
    if (strcmp(name, "compact") != 0 || value)
        return FAIL(false,
                    "--group has no setting \"%s\"; it takes block-size=B, kernel-block-size=K, "
                    "cp-ranks=C, cp-interleave=I, checkpoint-align=A, stage=N and compact",
                    name);
    opts->flags |= KVSHM_GROUP_COMPACT;
    return true;
}

static bool parse_kind(struct cache_group *group, const char *kind, const char *span)
{
    snprintf(group->kind, sizeof(group->kind), "%s", kind);
    if (!*kind)
        return FAIL(false, "--group needs a kind: full, window=W, chunked=C, compressed=R, mamba, "
                           "circular=R or cross");
    if (span)
        return parse_count(kind, span, 1, KVSHM_MAX_TOKENS, &group->opts.span_tokens);
    if (strcmp(kind, "window") == 0 || strcmp(kind, "chunked") == 0)
        return FAIL(false, "--group %s needs its length in tokens, as in %s=4096", kind, kind);
    if (strcmp(kind, "compressed") == 0 || strcmp(kind, "circular") == 0)
        return FAIL(false, "--group %s needs its run of tokens, as in %s=4", kind, kind);
    if (strcmp(kind, "cross") == 0)
        group->opts.span_tokens = DEFAULT_ENCODER_TOKENS;
    return true;
}

int cache_group_parse(struct cache_group *group, const char *text)
{
    char *copy = memcpy(must_alloc(strlen(text) + 1, 1), text, strlen(text));
    bool is_valid = true;

    for (char *rest = copy; is_valid && rest;) {
        char *value = strsep(&rest, ",");
        const char *name = strsep(&value, "=");

        is_valid = name == copy ? parse_kind(group, name, value)
                                : parse_setting(&group->opts, name, value);
    }
    free(copy);
    return is_valid ? EXIT_OK : EXIT_USAGE;
}

struct kvshm_group_opts cache_group_opts(const struct cache_group *group)
{
    struct kvshm_group_opts opts = group->opts;

    opts.size = sizeof(opts);
    opts.kind = group->kind;
    return opts;
}

struct group_text cache_group_format(const struct kvshm_group_opts *opts)
{
    const struct {
        const char *label;
        uint32_t count; /* zero leaves it out */
    } parts[] = {
        {"=", opts->span_tokens},
        {",block-size=", opts->block_tokens},
        {",cp-ranks=", opts->cp_ranks > 1 ? opts->cp_ranks : 0},
        {",checkpoint-align=", opts->checkpoint_align},
    };
    struct group_text result;
    size_t n = (size_t)snprintf(result.text, sizeof(result.text), "%.15s", opts->kind);

    for (size_t i = 0; i < COUNT(parts); i++)
        if (parts[i].count)
            n += (size_t)snprintf(result.text + n, sizeof(result.text) - n, "%s%u", parts[i].label,
                                  parts[i].count);
    if (opts->flags & KVSHM_GROUP_COMPACT)
        snprintf(result.text + n, sizeof(result.text) - n, ",compact");
    return result;
}

bool parse_keep_every(const char *text, uint32_t *n_tokens)
{
    *n_tokens = KVSHM_KEEP_ALL;
    return strcmp(text, "all") == 0 ||
           parse_count("--keep-every, besides \"all\",", text, 0, KVSHM_MAX_TOKENS, n_tokens);
}
