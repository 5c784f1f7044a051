/* SPDX-License-Identifier: Apache-2.0 */
/* What the cache knows of a sequence when it looks up its blocks or gives them keys. */
#ifndef KVS_CACHE_KINDS_PREFIX_H
#define KVS_CACHE_KINDS_PREFIX_H

#include "src/cache/config/config.h"

/* A sequence's keys and lengths. */
struct kvs_prefix {
    const void *owner;          /* the sequence, which is passed on to the pool's watcher */
    const struct kvs_key *keys; /* one for each hash unit */
    uint32_t hashed_tokens;     /* how many tokens those keys cover */
    uint32_t n_tokens;
    uint32_t prompt_tokens;
    uint32_t junction_tokens; /* some cache groups hit this many tokens, but not all; or zero */
    bool is_loading;  /* its chunk follows a load in the same step, and so can have no checkpoint */
    bool loads_state; /* a load will bring its recurrent states, so a hit needs none */
    /* It was admitted before the model changed, or its KV rests on a load that may yet fail. */
    bool gets_no_keys;
};

/* One round of giving keys to a row's blocks. */
struct kvs_keying {
    const struct kvs_config *config;
    const struct kvs_prefix *prefix;
    uint32_t limit_tokens; /* only prefixes up to this length get keys */
    bool ends_step;        /* a step ends at exactly limit_tokens, with no drafts after them */
};

#define KVS_MAX_RESUMES 4

/*
 * List the lengths at which a later request is likely to resume this sequence, and return their
 * count. They are where the same prompt would hit if it came again, and the junction.
 */
uint32_t kvs_keying_resumes(const struct kvs_keying *keying, const struct kvs_group *group,
                            uint32_t resumes[KVS_MAX_RESUMES]);

/* From this length on, the margin of kvs_early_resume() is at its widest. */
#define KVS_LONG_PROMPT_TOKENS 4096U

/*
 * The next turn often parts from a prompt shortly before its end, since a chat template or an agent
 * rewrites the last tokens. This is the multiple of `unit` that allows for that. A miss costs the
 * whole prompt, so the margin grows with it: it is an eighth, from 64 tokens up to 512.
 */
static inline uint32_t kvs_early_resume(const struct kvs_config *config,
                                        const struct kvs_prefix *prefix, uint32_t unit)
{
    uint32_t margin = kvs_max(kvs_min(prefix->prompt_tokens, KVS_LONG_PROMPT_TOKENS) / 8, 64);

    margin += config->drops ? config->align_tokens : config->peek_tokens;
    return kvs_round_down(kvs_excess(prefix->prompt_tokens, margin), unit);
}

#endif
