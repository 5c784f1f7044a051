/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/space.h"

#include "src/base/error.h"
#include "src/base/sha256.h"

void kvs_space_begin(struct kvs_space_builder *builder, const char *user)
{
    sha256_init(&builder->sha);
    kvs_space_add_text(builder, user);
}

void kvs_space_add_number(struct kvs_space_builder *builder, uint64_t number)
{
    uint64_t word = htole64(number);

    sha256_update(&builder->sha, sizeof(word), (const uint8_t *)&word);
}

void kvs_space_add_text(struct kvs_space_builder *builder, const char *text)
{
    kvs_space_add_number(builder, strlen(text));
    sha256_update(&builder->sha, strlen(text), (const uint8_t *)text);
}

struct kvs_key kvs_space_end(struct kvs_space_builder *builder)
{
    struct kvs_key digest;

    kvs_sha256_finish(&builder->sha, digest.bytes);
    return digest;
}

struct kvs_key kvs_space_mask(const struct kvs_key *space, uint32_t group)
{
    struct kvs_space_builder builder;

    kvs_space_begin(&builder, "mask");
    sha256_update(&builder.sha, sizeof(space->bytes), space->bytes);
    kvs_space_add_number(&builder, group);
    return kvs_space_end(&builder);
}

enum kvshm_status kvs_space_check_text(const char *what, const char *text, const char *example)
{
    if (!text || !*text)
        return KVS_FAIL(KVSHM_INVALID, "a shared store needs a %s, which names %s", what, example);
    if (strnlen(text, KVSHM_MAX_MODEL_ID + 1) > KVSHM_MAX_MODEL_ID)
        return KVS_FAIL(KVSHM_INVALID, "%s has over %u bytes", what, KVSHM_MAX_MODEL_ID);
    return KVSHM_OK;
}
