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
#define KVS_ENV_STALL    "KVSHM_STALL_MS"
#define KVS_ENV_NUMA     "KVSHM_NUMA"
#define KVS_ENV_LINK     "KVSHM_LINK_MS"
#define KVS_ENV_SYSFS    "KVSHM_SYSFS"

/* A generated name of a worker group is this prefix and 16 hexadecimal digits. */
#define KVS_AUTO_PREFIX "auto-"

/*
 * Copy a caller's struct whose first field is its size. Fields that an older caller lacks become
 * zero, and so do all if `from` is NULL. KVSHM_INVALID: the size is impossible, or a newer caller
 * has set a field that this release does not know. `type` names the struct in messages.
 */
enum kvshm_status kvs_opts_copy(void *to, size_t to_bytes, const void *from, const char *type);

/* Like kvs_opts_copy(), for array[index]. The first item's size is the array's stride. */
enum kvshm_status kvs_opts_copy_item(void *to, size_t to_bytes, const void *array, uint32_t index,
                                     const char *type);

/* KVSHM_INVALID if `flags` has a bit that `known` lacks. */
enum kvshm_status kvs_opts_flags(uint32_t flags, uint32_t known, const char *type);

struct kvs_range {
    const char *name;
    uint64_t value;
    uint64_t least;
    uint64_t most;
};

/* KVSHM_INVALID if a value is outside its range. The message names the first such value. */
enum kvshm_status kvs_opts_ranges(const struct kvs_range *ranges, size_t n_ranges);

static inline uint32_t kvs_or_default(uint32_t value, uint32_t fallback)
{
    return value ? value : fallback;
}

/* NULL if the variable is unset or empty. */
const char *kvs_env_text(const char *name);

/* Parse up to 9 digits. Leaves *value alone if the variable is unset or empty. */
enum kvshm_status kvs_env_number(const char *name, uint32_t *value);

#endif
