/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The disk tier's format, version 1. Every later release must open it: tests/store/disk-1/ has one.
 *
 *   DIR/kvshm.index   entries of 64 bytes: the header, and then one for each record of the tier
 *   DIR/kvshm.data    the objects, each at a multiple of 4,096 bytes
 *
 * Nothing depends on the order in which writes reach the disk. An entry that fails its own check is
 * ignored, and an object that fails its checksum is dropped when it is read. So after a power loss,
 * whatever is whole is kept. Numbers are little-endian.
 */
#ifndef KVS_STORE_DISK_DISK_FORMAT_H
#define KVS_STORE_DISK_DISK_FORMAT_H

#include "src/store/format.h"

#define KVS_DISK_INDEX_FILE "kvshm.index"
#define KVS_DISK_DATA_FILE  "kvshm.data"
#define KVS_DISK_VERSION    1U

struct kvs_disk_entry {
    uint8_t key[KVSHM_KEY_BYTES]; /* in the header: "kvshm disk index", and zeros */
    uint32_t bytes;               /* zero if there is no object */
    uint32_t label;               /* in the header: the version */
    uint32_t first_unit;
    uint32_t check;    /* the low half of the XXH3-64 of the entry, taken with this field zero */
    uint64_t checksum; /* of the object: see src/store/checksum.h */
    uint64_t used_at;
};

_Static_assert(sizeof(struct kvs_disk_entry) == 64, "format");

/* An entry in this host's byte order. */
struct kvs_disk_object {
    struct kvs_object_name name;
    uint32_t first_unit;
    uint64_t checksum;
    uint64_t used_at;
};

struct kvs_disk_entry kvs_disk_encode(const struct kvs_disk_object *object);
struct kvs_disk_entry kvs_disk_header(void);

/*
 * Call `visit` for each sound entry among the first shape.n_records of an index file, whose object
 * lies within shape.n_units. For an entry that is not sound, `object` is NULL.
 * KVSHM_INVALID, before any visit: it is of a later version.
 */
enum kvshm_status kvs_disk_read_index(int fd, struct kvs_tier_shape shape,
                                      void (*visit)(void *context, uint32_t id,
                                                    const struct kvs_disk_object *object),
                                      void *context);

/* Open a file of the folder, for direct I/O if it is asked for and the file system has it. */
enum kvshm_status kvs_disk_open_file(const char *dir, const char *file, int flags, int *fd);

#endif
