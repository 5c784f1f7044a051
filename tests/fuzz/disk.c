/* SPDX-License-Identifier: Apache-2.0 */
/*
 * For scripts/fuzz: a disk tier's index file, through loading, reservations, a flush and a second
 * load. The input starts with struct choices, and the rest is the file. The data file has only a
 * size, since nothing but a checksum ever looks at its bytes.
 */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include "src/cache/eviction/policies.h"
#include "src/store/disk/disk.h"
#include "src/store/index/tier_audit.h"

#define REQUIRE(condition) ((condition) ? (void)0 : abort())

struct choices {
    uint8_t repairs; /* if odd, every entry gets the right check, so that the fuzzer gets past it */
    uint8_t n_records;
    uint8_t n_units;
    uint8_t n_file_units;
    uint8_t steps[12]; /* one reservation each */
};

static int write_index(const uint8_t *data, size_t bytes, bool repairs)
{
    int fd = memfd_create("index", 0);
    struct kvs_disk_entry entry;
    uint8_t *copy = malloc(bytes + 1);

    memcpy(copy, data, bytes);
    for (size_t at = 0; repairs && at + sizeof(entry) <= bytes; at += sizeof(entry)) {
        memcpy(&entry, copy + at, sizeof(entry));
        entry.check = 0;
        entry.check = htole32((uint32_t)XXH3_64bits(&entry, sizeof(entry)));
        memcpy(copy + at, &entry, sizeof(entry));
    }
    REQUIRE(write(fd, copy, bytes) == (ssize_t)bytes);
    free(copy);
    return fd;
}

/* Bits 0-3 of a step give the size, bits 4-6 the key, and bit 7 whether the object is committed. */
static void reserve(struct kvs_disk *disk, uint8_t step)
{
    const struct kvs_object_name name = {{{step >> 4 & 7}}, .bytes = 1 + (step & 15U) * 3000};
    uint32_t id = kvs_store_index_find(&disk->tier.index, &name.key).record;

    if (id) {
        kvs_tier_touch(&disk->tier, id);
        return;
    }
    id = kvs_tier_reserve(&disk->tier, &name, KVS_OWNER_SERVER, NULL).record;
    if (id && step >> 7) {
        kvs_disk_note_written(disk, id, step);
        kvs_tier_commit(&disk->tier, id);
    }
}

/* After a flush, the file must give just the objects that were ready, and no damage. */
static void assert_reloads(struct kvs_disk *disk, const struct kvs_store_index *index)
{
    struct kvs_disk again = {.index_fd = dup(disk->index_fd), .data_fd = dup(disk->data_fd)};
    struct kvs_disk_flush *flush = kvs_disk_begin_flush(disk);
    uint32_t n_ready = index->head->n_ready;
    uint64_t n_damaged;

    REQUIRE(flush && kvs_disk_write_flush(disk, flush) == 0);
    kvs_disk_end_flush(disk, flush, false);
    REQUIRE(kvs_disk_load(&again, index, &kvs_eviction_adaptive, &n_damaged) == KVSHM_OK &&
            !n_damaged);
    REQUIRE(kvs_tier_audit(&again.tier) == KVSHM_OK && index->head->n_ready == n_ready);
    kvs_disk_close(&again);
}

static void use_disk(struct kvs_disk *disk, const struct kvs_store_index *index,
                     const struct choices *choices)
{
    uint64_t n_damaged;

    REQUIRE(ftruncate(disk->data_fd, (off_t)choices->n_file_units * KVS_STORE_UNIT_BYTES) == 0);
    if (kvs_disk_load(disk, index, &kvs_eviction_adaptive, &n_damaged))
        return;
    REQUIRE(kvs_tier_audit(&disk->tier) == KVSHM_OK);
    REQUIRE(ftruncate(disk->data_fd, (off_t)index->shape.n_units * KVS_STORE_UNIT_BYTES) == 0);
    for (size_t i = 0; i < sizeof(choices->steps); i++)
        reserve(disk, choices->steps[i]);
    REQUIRE(kvs_tier_audit(&disk->tier) == KVSHM_OK);
    assert_reloads(disk, index);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    struct choices choices;
    struct kvs_store_index index;
    struct kvs_arena arena = {0};

    if (bytes < sizeof(choices))
        return 0;
    memcpy(&choices, data, sizeof(choices));

    const struct kvs_tier_shape shape = {1U + choices.n_units, 2U + choices.n_records};
    kvs_store_index_carve(&index, &arena, shape, KVS_STORE_UNIT_BYTES, 1);

    size_t index_bytes = kvs_round_up(arena.used, 64);
    arena = (struct kvs_arena){.base = memset(aligned_alloc(64, index_bytes), 0, index_bytes)};
    kvs_store_index_carve(&index, &arena, shape, KVS_STORE_UNIT_BYTES, 1);

    struct kvs_disk disk = {.index_fd = write_index(data + sizeof(choices), bytes - sizeof(choices),
                                                    choices.repairs & 1),
                            .data_fd = memfd_create("data", 0)};
    use_disk(&disk, &index, &choices);
    kvs_disk_close(&disk);
    free(arena.base);
    return 0;
}
