/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The disk tier's files and its index. The index in shared memory is the one that is used. Its
 * changed pages are written to the index file from time to time, which is called a flush.
 */
#ifndef KVS_STORE_DISK_DISK_H
#define KVS_STORE_DISK_DISK_H

#include "src/store/disk/disk_format.h"
#include "src/store/index/tier.h"

#define KVS_DISK_PAGE_ENTRIES 64U

struct kvs_disk {
    struct kvs_tier tier;    /* all zeros without a disk */
    struct kvs_anchor *lock; /* on the index file: it keeps out a second server */
    int index_fd;
    int data_fd;
    uint64_t *checksums; /* for each record */
    bool *is_written;    /* for each reserved record: its bytes are on the disk */
    bool *is_dirty;      /* for each page of the index file */
    uint32_t *dirty;     /* those pages */
    uint32_t n_dirty;
    uint64_t n_freed;         /* records, ever */
    uint64_t n_freed_in_file; /* as of the last flush that has been written */
};

/* A copy of some pages of the index, which another thread can write. */
struct kvs_disk_flush {
    uint64_t n_freed;
    uint32_t n_pages;
    struct kvs_disk_page {
        uint32_t number;
        struct kvs_disk_entry entries[KVS_DISK_PAGE_ENTRIES];
    } pages[];
};

/* How a disk tier of at most `bytes` is divided, given how many records it should have. */
struct kvs_tier_shape kvs_disk_shape(uint64_t bytes, uint32_t n_records);

/*
 * Create the folder and its files if need be, and lock them. This changes no object.
 * KVSHM_BUSY: another server has them. KVSHM_INVALID: they are of a later release.
 */
enum kvshm_status kvs_disk_open(struct kvs_disk *disk, const char *dir);

/* Fill `index` from the index file. *n_damaged counts the entries that failed their check. */
enum kvshm_status kvs_disk_load(struct kvs_disk *disk, const struct kvs_store_index *index,
                                const struct kvs_eviction *eviction, uint64_t *n_damaged);

/* Give the files their sizes. KVSHM_NO_MEMORY: the file system has too little room. */
enum kvshm_status kvs_disk_reserve(const struct kvs_disk *disk, const char *dir);

/* Sync and close the files. Accepts a disk that kvs_disk_open() has failed on. */
void kvs_disk_close(struct kvs_disk *disk);

/* Whether the index file may still name an object in units that are free, or newly reserved. */
static inline bool kvs_disk_has_stale_entries(const struct kvs_disk *disk)
{
    return disk->n_freed_in_file != disk->n_freed;
}

/* A reserved object's bytes have been written, so the next flush includes it. */
void kvs_disk_note_written(struct kvs_disk *disk, uint32_t id, uint64_t checksum);

/* Copy the dirty pages, which then count as clean. NULL if memory has run out. */
struct kvs_disk_flush *kvs_disk_begin_flush(struct kvs_disk *disk);

/* From any thread. Returns 0 or an errno value. */
int kvs_disk_write_flush(const struct kvs_disk *disk, const struct kvs_disk_flush *flush);

/* Free it. If it has failed, its pages are dirty again. */
void kvs_disk_end_flush(struct kvs_disk *disk, struct kvs_disk_flush *flush, bool has_failed);

#endif
