/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/disk/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shm/anchor.h"
#include "shm/liveness.h"
#include "shm/object.h"
#include "src/base/error.h"

#define PAGE_BYTES (KVS_DISK_PAGE_ENTRIES * sizeof(struct kvs_disk_entry))

static uint32_t count_pages(uint32_t n_records)
{
    return kvs_ceil_div(n_records, KVS_DISK_PAGE_ENTRIES);
}

struct kvs_tier_shape kvs_disk_shape(uint64_t bytes, uint32_t n_records)
{
    uint64_t index_bytes = count_pages(n_records) * PAGE_BYTES;

    return (struct kvs_tier_shape){(uint32_t)((bytes - index_bytes) / KVS_STORE_UNIT_BYTES),
                                   n_records};
}

static enum kvshm_status lock_folder(struct kvs_disk *disk, const char *dir)
{
    int fd;
    enum kvshm_status status = kvs_disk_open_file(dir, KVS_DISK_INDEX_FILE, O_RDWR | O_CREAT, &fd);

    if (status)
        return status;

    int error = kvs_liveness_lock(fd, 0);
    if (!error)
        return kvs_anchor_to_process(fd, &disk->lock);
    close(fd);
    if (error == EAGAIN)
        return KVS_FAIL(KVSHM_BUSY, "another server is using %s", dir);
    return KVS_FAIL_OS(error, "cannot lock %s", dir);
}

enum kvshm_status kvs_disk_open(struct kvs_disk *disk, const char *dir)
{
    *disk = (struct kvs_disk){.index_fd = -1, .data_fd = -1};
    if (mkdir(dir, 0700) != 0 && errno != EEXIST)
        return KVS_FAIL_OS(errno, "cannot create %s", dir);

    enum kvshm_status status = lock_folder(disk, dir);
    if (!status)
        status = kvs_disk_open_file(dir, KVS_DISK_INDEX_FILE, O_RDWR | O_CREAT, &disk->index_fd);
    if (status)
        return status;
    status =
        kvs_disk_read_index(disk->index_fd, (struct kvs_tier_shape){.n_records = 1}, NULL, NULL);
    if (status)
        return KVS_FAIL(status, "cannot use %s: %s", dir, kvshm_last_error());
    return kvs_disk_open_file(dir, KVS_DISK_DATA_FILE, O_RDWR | O_CREAT | O_DIRECT, &disk->data_fd);
}

static void mark_page(struct kvs_disk *disk, uint32_t page)
{
    if (!disk->is_dirty[page])
        disk->dirty[disk->n_dirty++] = page;
    disk->is_dirty[page] = true;
}

/* The index file may have an entry for this record, which has no object. */
static void mark_stale(struct kvs_disk *disk, uint32_t id)
{
    disk->n_freed++;
    mark_page(disk, id / KVS_DISK_PAGE_ENTRIES);
}

static void mark_record(void *context, uint32_t id)
{
    struct kvs_disk *disk = context;

    if (kvs_tier_state(&disk->tier, id) != KVS_OBJECT_RESERVED)
        disk->is_written[id] = false;
    disk->n_freed += kvs_tier_state(&disk->tier, id) == KVS_OBJECT_FREE;
    mark_page(disk, id / KVS_DISK_PAGE_ENTRIES);
}

struct loading {
    struct kvs_disk *disk;
    const struct kvs_store_index *index;
    uint32_t n_units; /* that the data file has */
    uint64_t n_damaged;
};

static void restore(void *context, uint32_t id, const struct kvs_disk_object *object)
{
    struct loading *loading = context;

    /* An entry past the data file's end would look whole once that has been extended again. */
    if (!object || object->first_unit + kvs_store_index_units(loading->index, object->name.bytes) >
                       loading->n_units) {
        loading->n_damaged += !object;
        mark_stale(loading->disk, id);
        return;
    }
    loading->disk->checksums[id] = object->checksum;
    kvs_tier_restore(loading->index, id, &object->name, object->first_unit, object->used_at);
}

enum kvshm_status kvs_disk_load(struct kvs_disk *disk, const struct kvs_store_index *index,
                                const struct kvs_eviction *eviction, uint64_t *n_damaged)
{
    uint32_t n_records = index->shape.n_records;
    struct loading loading = {
        disk, index,
        .n_units = (uint32_t)kvs_min64(kvs_object_bytes(disk->data_fd) / KVS_STORE_UNIT_BYTES,
                                       UINT32_MAX)};

    disk->checksums = calloc(n_records, sizeof(*disk->checksums));
    disk->is_written = calloc(n_records, sizeof(*disk->is_written));
    disk->is_dirty = calloc(count_pages(n_records), sizeof(*disk->is_dirty));
    disk->dirty = calloc(count_pages(n_records), sizeof(*disk->dirty));
    if (!disk->checksums || !disk->is_written || !disk->is_dirty || !disk->dirty)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for the index of the disk");
    kvs_tier_clear(index);

    enum kvshm_status status = kvs_disk_read_index(
        disk->index_fd, (struct kvs_tier_shape){UINT32_MAX, n_records}, restore, &loading);
    *n_damaged = loading.n_damaged;
    if (status || (status = kvs_tier_open(&disk->tier, index, eviction, false)))
        return status;
    for (uint32_t id = 1, end = kvs_store_index_end(index); id < end; id++)
        if (disk->checksums[id] && kvs_tier_state(&disk->tier, id) == KVS_OBJECT_FREE)
            mark_stale(disk, id);
    disk->tier.watch = mark_record;
    disk->tier.context = disk;
    mark_page(disk, 0); /* for the header */
    return KVSHM_OK;
}

static uint64_t missing_bytes(int fd, uint64_t bytes)
{
    struct stat file;
    uint64_t allocated = fstat(fd, &file) == 0 ? (uint64_t)file.st_blocks * 512 : 0;

    return bytes - kvs_min64(bytes, allocated);
}

enum kvshm_status kvs_disk_reserve(const struct kvs_disk *disk, const char *dir)
{
    const struct kvs_tier_shape shape = disk->tier.index.shape;
    const int fds[] = {disk->index_fd, disk->data_fd};
    const uint64_t sizes[] = {count_pages(shape.n_records) * PAGE_BYTES,
                              (uint64_t)shape.n_units * KVS_STORE_UNIT_BYTES};
    enum kvshm_status status = KVSHM_OK;

    for (size_t i = 0; i < KVS_COUNT(fds); i++)
        if (kvs_object_bytes(fds[i]) > sizes[i] && ftruncate(fds[i], (off_t)sizes[i]) != 0)
            return KVS_FAIL_OS(errno, "cannot shrink the files in %s", dir);
    for (size_t i = 0; !status && i < KVS_COUNT(fds); i++)
        status =
            kvs_file_reserve(fds[i], dir, sizes[i],
                             missing_bytes(fds[0], sizes[0]) + missing_bytes(fds[1], sizes[1]));
    return status;
}

void kvs_disk_close(struct kvs_disk *disk)
{
    const int fds[] = {disk->data_fd, disk->index_fd};

    for (size_t i = 0; i < KVS_COUNT(fds); i++) {
        if (fds[i] >= 0) {
            fdatasync(fds[i]);
            close(fds[i]);
        }
    }
    kvs_anchor_release(disk->lock);
    kvs_tier_close(&disk->tier);
    free(disk->checksums);
    free(disk->is_written);
    free(disk->is_dirty);
    free(disk->dirty);
}

void kvs_disk_note_written(struct kvs_disk *disk, uint32_t id, uint64_t checksum)
{
    disk->checksums[id] = checksum;
    disk->is_written[id] = true;
    mark_page(disk, id / KVS_DISK_PAGE_ENTRIES);
}

static struct kvs_disk_entry entry_of(const struct kvs_disk *disk, uint32_t id)
{
    if (!id)
        return kvs_disk_header();
    if (id >= kvs_store_index_end(&disk->tier.index) ||
        (kvs_tier_state(&disk->tier, id) != KVS_OBJECT_READY && !disk->is_written[id]))
        return (struct kvs_disk_entry){0};

    const struct kvs_record *record = &disk->tier.index.records[id];
    return kvs_disk_encode(&(struct kvs_disk_object){record->name, record->first_unit,
                                                     disk->checksums[id], record->used_at});
}

struct kvs_disk_flush *kvs_disk_begin_flush(struct kvs_disk *disk)
{
    struct kvs_disk_flush *flush = malloc(sizeof(*flush) + disk->n_dirty * sizeof(*flush->pages));

    if (!flush)
        return NULL;
    for (flush->n_pages = 0; flush->n_pages < disk->n_dirty; flush->n_pages++) {
        struct kvs_disk_page *page = &flush->pages[flush->n_pages];

        page->number = disk->dirty[flush->n_pages];
        disk->is_dirty[page->number] = false;
        for (uint32_t i = 0; i < KVS_DISK_PAGE_ENTRIES; i++)
            page->entries[i] = entry_of(disk, page->number * KVS_DISK_PAGE_ENTRIES + i);
    }
    disk->n_dirty = 0;
    flush->n_freed = disk->n_freed;
    return flush;
}

int kvs_disk_write_flush(const struct kvs_disk *disk, const struct kvs_disk_flush *flush)
{
    for (const struct kvs_disk_page *page = flush->pages; page < flush->pages + flush->n_pages;
         page++) {
        ssize_t bytes =
            pwrite(disk->index_fd, page->entries, PAGE_BYTES, (off_t)(page->number * PAGE_BYTES));

        if (bytes != PAGE_BYTES)
            return bytes < 0 ? errno : ENOSPC;
    }
    return 0;
}

void kvs_disk_end_flush(struct kvs_disk *disk, struct kvs_disk_flush *flush, bool has_failed)
{
    for (uint32_t i = 0; has_failed && i < flush->n_pages; i++)
        mark_page(disk, flush->pages[i].number);
    if (!has_failed)
        disk->n_freed_in_file = flush->n_freed;
    free(flush);
}
