/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/disk/disk_format.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
#include <xxhash.h>

#include "shm/object.h"
#include "src/base/arith.h"
#include "src/base/error.h"

enum {
    ENTRIES_AT_ONCE = 1024
};

static const struct kvs_key magic = {"kvshm disk index"};

static uint32_t check_of(struct kvs_disk_entry entry)
{
    entry.check = 0;
    return htole32((uint32_t)XXH3_64bits(&entry, sizeof(entry)));
}

struct kvs_disk_entry kvs_disk_encode(const struct kvs_disk_object *object)
{
    struct kvs_disk_entry entry = {
        .bytes = htole32(object->name.bytes),
        .label = htole32(object->name.label),
        .first_unit = htole32(object->first_unit),
        .checksum = htole64(object->checksum),
        .used_at = htole64(object->used_at),
    };

    memcpy(entry.key, object->name.key.bytes, sizeof(entry.key));
    entry.check = check_of(entry);
    return entry;
}

struct kvs_disk_entry kvs_disk_header(void)
{
    return kvs_disk_encode(&(struct kvs_disk_object){.name = {magic, .label = KVS_DISK_VERSION}});
}

static bool decode(const struct kvs_disk_entry *entry, struct kvs_disk_object *object)
{
    *object = (struct kvs_disk_object){
        .name = {.bytes = le32toh(entry->bytes), .label = le32toh(entry->label)},
        .first_unit = le32toh(entry->first_unit),
        .checksum = le64toh(entry->checksum),
        /* Far above any real count of uses, and far enough below the end that none can wrap. */
        .used_at = kvs_min64(le64toh(entry->used_at), INT64_MAX),
    };
    memcpy(object->name.key.bytes, entry->key, sizeof(entry->key));
    return entry->check == check_of(*entry);
}

/* A damaged header costs nothing, since each entry has its own check. */
static enum kvshm_status check_version(const struct kvs_disk_entry *entry)
{
    struct kvs_disk_object header;

    if (decode(entry, &header) && kvs_key_equal(&header.name.key, &magic) &&
        header.name.label != KVS_DISK_VERSION)
        return KVS_FAIL(KVSHM_INVALID, "it has disk format %u, and this release reads format %u",
                        header.name.label, KVS_DISK_VERSION);
    return KVSHM_OK;
}

static bool lies_within(const struct kvs_disk_object *object, uint32_t n_units)
{
    return object->name.bytes <= KVSHM_MAX_BYTES &&
           (uint64_t)object->first_unit + kvs_ceil_div(object->name.bytes, KVS_STORE_UNIT_BYTES) <=
               n_units;
}

enum kvshm_status kvs_disk_read_index(int fd, struct kvs_tier_shape shape,
                                      void (*visit)(void *context, uint32_t id,
                                                    const struct kvs_disk_object *object),
                                      void *context)
{
    struct kvs_disk_entry entries[ENTRIES_AT_ONCE];
    uint32_t id = 0;

    while (id < shape.n_records) {
        ssize_t bytes = pread(fd, entries, sizeof(entries), (off_t)(id * sizeof(*entries)));

        if (bytes < 0)
            return KVS_FAIL_OS(errno, "cannot read " KVS_DISK_INDEX_FILE);
        if ((size_t)bytes < sizeof(*entries))
            break;
        if (!id && check_version(entries))
            return KVSHM_INVALID;
        for (size_t i = 0; i < (size_t)bytes / sizeof(*entries) && id < shape.n_records;
             i++, id++) {
            struct kvs_disk_object object;

            if (!id || !entries[i].bytes)
                continue;
            if (!decode(&entries[i], &object))
                visit(context, id, NULL);
            else if (lies_within(&object, shape.n_units))
                visit(context, id, &object);
        }
    }
    return KVSHM_OK;
}

enum kvshm_status kvs_disk_open_file(const char *dir, const char *file, int flags, int *fd)
{
    char path[KVS_STORE_PATH_BYTES + 32];

    snprintf(path, sizeof(path), "%.*s/%s", KVS_STORE_PATH_BYTES - 1, dir, file);

    enum kvshm_status status = kvs_file_open(path, flags & ~O_DIRECT, fd);
    if (!status && *fd < 0)
        return KVS_FAIL_OS(ENOENT, "cannot open %s", path);
    if (!status) /* this is refused by a file system without direct I/O, which will do too */
        fcntl(*fd, F_SETFL, flags & O_DIRECT);
    return status;
}
