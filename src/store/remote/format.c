/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/remote/format.h"

#include <endian.h>
#include <string.h>

#include "src/store/checksum.h"

struct kvs_format_name kvs_format_name(const uint8_t *key)
{
    static const char digits[] = "0123456789abcdef";
    struct kvs_format_name name = {KVS_FORMAT_PREFIX};
    char *at = name.text + strlen(KVS_FORMAT_PREFIX);

    for (size_t i = 0; i < KVSHM_KEY_BYTES; i++) {
        *at++ = digits[key[i] >> 4];
        *at++ = digits[key[i] & 15];
    }
    return name;
}

struct kvs_format_header kvs_format_header(const uint8_t *key, const void *data, uint32_t bytes)
{
    return (struct kvs_format_header){
        .magic = {'k', 'v', 's', 'h', 'm', 'o', 'b', 'j'},
        .version = htole32(1),
        .bytes = htole32(bytes),
        .checksum = htole64(kvs_object_checksum(key, data, bytes)),
    };
}

bool kvs_format_unpack(const char *value, size_t value_bytes, const struct kvs_remote_item *item)
{
    struct kvs_format_header expected;

    if (value_bytes != sizeof(expected) + item->bytes)
        return false;
    expected = kvs_format_header(item->key, value + sizeof(expected), item->bytes);
    if (memcmp(value, &expected, sizeof(expected)) != 0)
        return false;
    if (item->bytes)
        memcpy(item->data, value + sizeof(expected), item->bytes);
    return true;
}
