/* SPDX-License-Identifier: Apache-2.0 */
/* The list of cache kinds. A new kind is a file in this folder and an entry here. */
#include "src/base/error.h"
#include "src/cache/kinds/kind.h"

extern const struct kvs_kind kvs_kind_full, kvs_kind_window, kvs_kind_chunked, kvs_kind_mamba,
    kvs_kind_cross, kvs_kind_compressed, kvs_kind_circular;

/* The first is the default. */
static const struct kvs_kind *const kinds[] = {
    &kvs_kind_full,  &kvs_kind_window,     &kvs_kind_chunked, &kvs_kind_mamba,
    &kvs_kind_cross, &kvs_kind_compressed, &kvs_kind_circular};

enum kvshm_status kvs_kind_find(const char *name, const struct kvs_kind **kind)
{
    for (size_t i = 0; i < KVS_COUNT(kinds); i++) {
        *kind = kinds[i];
        if (!name || strcmp(name, kinds[i]->name) == 0)
            return KVSHM_OK;
    }
    kvs_set_error("there is no cache kind \"%.40s\"; choose from:", name);
    for (size_t i = 0; i < KVS_COUNT(kinds); i++)
        kvs_set_error("%s %s", kvshm_last_error(), kinds[i]->name);
    return KVSHM_INVALID;
}
