/* SPDX-License-Identifier: Apache-2.0 */
/* One POSIX shared-memory object: opening, reserving and mapping it. */
#ifndef KVS_SHM_OBJECT_H
#define KVS_SHM_OBJECT_H

#include <stdbool.h>

#include <kvshm/types.h>

#define KVS_SHM_DIR       "/dev/shm"
#define KVS_OBJECT_PREFIX "kvshm."
#define KVS_SYNC_SUFFIX   ".sync"

enum kvs_object {
    KVS_MAIN,
    KVS_SYNC
};

struct kvs_mapping {
    char *start;
    size_t bytes;
};

/*
 * flags are those of shm_open(). Succeeds with *fd at -1 if there is no such object.
 * One that another user owns is refused.
 */
enum kvshm_status kvs_object_open(const char *name, enum kvs_object object, int flags, int *fd);

/* The same for any file. It does not follow a symbolic link. */
enum kvshm_status kvs_file_open(const char *path, int flags, int *fd);

void kvs_object_unlink(const char *name, enum kvs_object object);

/* False once the name has been removed. */
bool kvs_object_is_linked(int fd);

uint64_t kvs_object_bytes(int fd);

/*
 * Grow the object to `bytes` and allocate every page now, so that no later access is a SIGBUS.
 * needed_bytes is all the room that the caller still needs, for this call and later ones. If
 * /dev/shm has less, the result is KVSHM_NO_MEMORY with that figure.
 */
enum kvshm_status kvs_object_reserve(int fd, uint64_t bytes, uint64_t needed_bytes);

/* The same for a file in `dir`. */
enum kvshm_status kvs_file_reserve(int fd, const char *dir, uint64_t bytes, uint64_t needed_bytes);

/* Forked children do not inherit the mapping. If `bytes` is zero, *mapping is left alone. */
enum kvshm_status kvs_object_map(int fd, uint64_t offset, uint64_t bytes, int protection,
                                 struct kvs_mapping *mapping);

/* The same, but each page is mapped when it is first used. */
enum kvshm_status kvs_object_map_lazily(int fd, uint64_t offset, uint64_t bytes, int protection,
                                        struct kvs_mapping *mapping);

/* Map the pages of a part of such a mapping now, which is faster than a fault for each write. */
void kvs_object_prefault(const volatile char *start, uint64_t bytes);

/* Accepts an empty mapping. */
void kvs_object_unmap(struct kvs_mapping *mapping);

#endif
