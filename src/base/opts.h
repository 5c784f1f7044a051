/* SPDX-License-Identifier: Apache-2.0 */
/* Reading a caller's options, from structs and from the environment. */
#ifndef KVS_BASE_OPTS_H
#define KVS_BASE_OPTS_H

#include <stddef.h>
#include <stdint.h>

#include <kvshm/status.h>

#define KVS_ENV_NAME     "KVSHM_NAME"
#define KVS_ENV_RANK     "KVSHM_RANK"
#define KVS_ENV_RANKS    "KVSHM_RANKS"
#define KVS_ENV_RECOVERY "KVSHM_RECOVERY_MS"
#define KVS_ENV_NUMA     "KVSHM_NUMA"
#define KVS_ENV_LINK     "KVSHM_LINK_MS"
#define KVS_ENV_SYSFS    "KVSHM_SYSFS"

/* A name that kvshm made up has this, and 16 hexadecimal digits. */
#define KVS_AUTO_PREFIX "auto-"

/*
 * Copy a struct that starts with its size. Fields that an older caller lacks, and all of them for
 * NULL, become zero. Fields of a newer caller are refused unless they are zero.
 */
enum kvshm_status kvs_opts_copy(void *to, size_t to_bytes, const void *from, const char *type);

/* Likewise for an item of an array. The structs may be of another release, so they give the stride.
 */
enum kvshm_status kvs_opts_copy_item(void *to, size_t to_bytes, const void *array, uint32_t index,
                                     const char *type);

enum kvshm_status kvs_opts_flags(uint32_t flags, uint32_t known, const char *type);

struct kvs_range {
    const char *name;
    uint64_t value;
    uint64_t least;
    uint64_t most;
};

/* KVSHM_INVALID names the first value that is outside its range. */
enum kvshm_status kvs_opts_ranges(const struct kvs_range *ranges, size_t n_ranges);

static inline uint32_t kvs_or_default(uint32_t value, uint32_t fallback)
{
    return value ? value : fallback;
}

/* NULL if the variable is unset or empty. */
const char *kvs_env_text(const char *name);

/* Leaves *value alone if the variable is unset or empty. */
enum kvshm_status kvs_env_number(const char *name, uint32_t *value);

#endif
