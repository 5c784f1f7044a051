/* SPDX-License-Identifier: Apache-2.0 */
/* Copies and checks option structs, and parses environment variables. */
#include "src/base/opts.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"

enum {
    MAX_STRUCT_BYTES = 4096
};

enum kvshm_status kvs_opts_copy(void *to, size_t to_bytes, const void *from, const char *type)
{
    uint32_t size;

    memset(to, 0, to_bytes);
    if (!from)
        return KVSHM_OK;

    memcpy(&size, from, sizeof(size));
    /* A size that ends inside a pointer would leave half an address. */
    if (size == 0 || size > MAX_STRUCT_BYTES || size % sizeof(void *))
        return KVS_FAIL(KVSHM_INVALID, "%s has size %u: set it to sizeof(struct %s)", type, size,
                        type);

    for (size_t at = to_bytes; at < size; at++)
        if (((const char *)from)[at])
            return KVS_FAIL(KVSHM_INVALID, "%s sets a field at byte %zu, unknown to kvshm %s", type,
                            at, kvshm_version());
    memcpy(to, from, size < to_bytes ? size : to_bytes);
    return KVSHM_OK;
}

enum kvshm_status kvs_opts_copy_item(void *to, size_t to_bytes, const void *array, uint32_t index,
                                     const char *type)
{
    enum kvshm_status status = kvs_opts_copy(to, to_bytes, array, type);

    if (status || !array)
        return status;

    uint32_t stride = *(const uint32_t *)array;
    const void *item = (const char *)array + (size_t)index * stride;
    if (*(const uint32_t *)item != stride)
        return KVS_FAIL(KVSHM_INVALID, "%s has size %u, but the first of its array has %u", type,
                        *(const uint32_t *)item, stride);
    return kvs_opts_copy(to, to_bytes, item, type);
}

enum kvshm_status kvs_opts_flags(uint32_t flags, uint32_t known, const char *type)
{
    if (flags & ~known)
        return KVS_FAIL(KVSHM_INVALID, "%s has unknown flags %#x", type, flags & ~known);
    return KVSHM_OK;
}

enum kvshm_status kvs_opts_ranges(const struct kvs_range *ranges, size_t n_ranges)
{
    for (const struct kvs_range *range = ranges; range < ranges + n_ranges; range++)
        if (range->value < range->least || range->value > range->most)
            return KVS_FAIL(KVSHM_INVALID,
                            "%s is %" PRIu64 ", but must be from %" PRIu64 " to %" PRIu64,
                            range->name, range->value, range->least, range->most);
    return KVSHM_OK;
}

const char *kvs_env_text(const char *name)
{
    const char *text = getenv(name);

    return text && *text ? text : NULL;
}

enum kvshm_status kvs_env_number(const char *name, uint32_t *value)
{
    const char *text = kvs_env_text(name);

    if (!text)
        return KVSHM_OK;

    size_t digits = strspn(text, "0123456789");
    if (text[digits] || digits > 9)
        return KVS_FAIL(KVSHM_INVALID, "$%s is \"%.40s\", not a small whole number", name, text);
    *value = (uint32_t)strtoul(text, NULL, 10);
    return KVSHM_OK;
}
