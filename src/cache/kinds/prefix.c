/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/kinds/prefix.h"

uint32_t kvs_keying_resumes(const struct kvs_keying *keying, const struct kvs_group *group,
                            uint32_t resumes[KVS_MAX_RESUMES])
{
    const struct kvs_config *config = keying->config;
    const struct kvs_prefix *prefix = keying->prefix;
    uint32_t common = config->common_tokens;
    uint32_t n = 0;

    if (config->drops) { /* for the same prompt, and for one that goes on from it */
        resumes[n++] = kvs_excess(kvs_round_down(prefix->prompt_tokens - 1, common), common);
        resumes[n++] = kvs_excess(kvs_round_down(prefix->prompt_tokens, common), common);
    } else {
        resumes[n++] = prefix->prompt_tokens - 1;
    }
    if (prefix->junction_tokens)
        resumes[n++] = prefix->junction_tokens;
    if (group->drops && prefix->junction_tokens >= group->block_tokens)
        resumes[n++] = prefix->junction_tokens - group->block_tokens;
    for (uint32_t i = 0; i < n; i++)
        resumes[i] = kvs_round_down(resumes[i], config->align_tokens);
    return n;
}
