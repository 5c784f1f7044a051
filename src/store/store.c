/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/store.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shm/liveness.h"
#include "src/base/error.h"

#define MAX_RECORDS (UINT32_C(1) << 29)

struct kvs_store_path kvs_store_control_path(const char *name)
{
    struct kvs_store_path path;

    snprintf(path.text, sizeof(path.text), KVS_SHM_DIR "/" KVS_STORE_PREFIX "%s", name);
    return path;
}

struct kvs_store_path kvs_store_kv_path(const char *dir, const char *name)
{
    struct kvs_store_path path;

    snprintf(path.text, sizeof(path.text), "%.*s/kvshm-store-kv.%s", KVS_STORE_PATH_BYTES - 1, dir,
             name);
    return path;
}

enum kvshm_status kvs_store_read_name(const char *given, struct kvs_name *name)
{
    if (!given)
        return KVS_FAIL(KVSHM_INVALID, "a store needs a name");
    return kvs_name_choose(given, name);
}

static uint64_t carve_control(struct kvs_store *store, char *start)
{
    struct kvs_arena arena = {.base = start};

    store->header = kvs_arena_take(&arena, 1, sizeof(*store->header));
    store->clients = kvs_arena_take(&arena, store->shape.n_clients, sizeof(*store->clients));
    return arena.used;
}

static uint64_t carve_indexes(struct kvs_store *store, char *start)
{
    const struct kvs_store_shape *shape = &store->shape;
    struct kvs_arena arena = {.base = start};

    kvs_arena_take(&arena, 1, sizeof(store->instance));
    kvs_store_index_carve(&store->memory, &arena, shape->memory, shape->unit_bytes,
                          store->instance);
    kvs_store_index_carve(&store->disk, &arena, shape->disk, shape->unit_bytes, store->instance);
    return kvs_round_up(arena.used, shape->page_bytes);
}

uint64_t kvs_store_control_bytes(const struct kvs_store_shape *shape)
{
    return carve_control(&(struct kvs_store){.shape = *shape}, NULL);
}

static uint64_t indexes_bytes(const struct kvs_store_shape *shape)
{
    return carve_indexes(&(struct kvs_store){.shape = *shape}, NULL);
}

static uint64_t kv_bytes(const struct kvs_store_shape *shape)
{
    return kvs_round_up((uint64_t)shape->memory.n_units * shape->unit_bytes, shape->page_bytes);
}

uint64_t kvs_store_kv_file_bytes(const struct kvs_store_shape *shape)
{
    return indexes_bytes(shape) + kv_bytes(shape);
}

void kvs_store_format(struct kvs_store_header *header, const struct kvs_store_shape *shape,
                      uint64_t instance)
{
    struct kvs_store store = {.shape = *shape};

    carve_control(&store, (char *)header);
    header->format = KVS_STORE_FORMAT;
    header->instance = instance;
    header->shape = *shape;
    kvs_wakeup_init(&header->wakeup);
    for (uint32_t c = 0; c < shape->n_clients; c++)
        kvs_wakeup_init(&store.clients[c].wakeup);
    atomic_store_explicit(&header->magic, KVS_STORE_MAGIC, memory_order_release);
}

static enum kvshm_status read_header(struct kvs_store *store, const struct kvs_store_header *header,
                                     uint32_t unit_bytes)
{
    const struct kvs_store_shape *shape = &store->shape;
    uint64_t magic = atomic_load_explicit(&header->magic, memory_order_acquire);

    if (!magic)
        return KVS_FAIL(KVSHM_STALE, "its first server has not finished starting");
    if (magic != KVS_STORE_MAGIC || header->format != KVS_STORE_FORMAT)
        return KVS_FAIL(KVSHM_CORRUPT, "its shared memory is not of this release of kvshm");
    store->shape = header->shape;
    store->instance = header->instance;
    if (shape->unit_bytes != unit_bytes || !shape->n_clients ||
        shape->n_clients > KVS_STORE_CLIENTS || !shape->page_bytes ||
        shape->page_bytes > KVS_STORE_MAX_BYTES || shape->memory.n_records < 2 ||
        shape->memory.n_records > MAX_RECORDS || shape->disk.n_records > MAX_RECORDS)
        return KVS_FAIL(KVSHM_CORRUPT, "the sizes in its header are impossible");
    return KVSHM_OK;
}

static enum kvshm_status map_control(struct kvs_store *store, enum kvs_store_role role)
{
    bool writes = role != KVS_STORE_READER;
    struct stat file;
    int fd;
    enum kvshm_status status = kvs_file_open(kvs_store_control_path(store->name.text).text,
                                             writes ? O_RDWR : O_RDONLY, &fd);

    if (status)
        return status;
    if (fd < 0)
        return KVS_FAIL(KVSHM_STALE, "it does not exist");
    if (fstat(fd, &file) != 0 || (size_t)file.st_size < sizeof(struct kvs_store_header))
        status = KVS_FAIL(KVSHM_STALE, "its first server has not finished starting");
    else
        status = kvs_object_map_lazily(fd, 0, (uint64_t)file.st_size,
                                       PROT_READ | (writes ? PROT_WRITE : 0), &store->control);
    close(fd);
    if (status || (status = read_header(store, (void *)store->control.start, KVS_STORE_UNIT_BYTES)))
        return status;
    store->inode = file.st_ino;
    if (carve_control(store, store->control.start) > store->control.bytes)
        return KVS_FAIL(KVSHM_CORRUPT, "its shared memory has been cut short");
    return KVSHM_OK;
}

static enum kvshm_status map_kv_file(struct kvs_store *store, enum kvs_store_role role)
{
    const struct kvs_store_path path =
        kvs_store_kv_path(store->header->memory_dir, store->name.text);
    uint64_t bytes = indexes_bytes(&store->shape);
    int fd;
    enum kvshm_status status =
        kvs_file_open(path.text, role >= KVS_STORE_COPIER ? O_RDWR : O_RDONLY, &fd);

    if (status)
        return status;
    if (fd < 0)
        return KVS_FAIL(KVSHM_STALE, "%s does not exist", path.text);
    if (kvs_object_bytes(fd) < kvs_store_kv_file_bytes(&store->shape))
        status = KVS_FAIL(KVSHM_STALE, "%s is too short", path.text);
    if (!status)
        status = kvs_object_map_lazily(
            fd, 0, bytes, PROT_READ | (role == KVS_STORE_SERVER ? PROT_WRITE : 0), &store->indexes);
    if (!status && *(const uint64_t *)store->indexes.start != store->instance)
        status = KVS_FAIL(KVSHM_STALE, "%s is of another store", path.text);
    if (!status && role >= KVS_STORE_COPIER)
        status = kvs_object_map_lazily(fd, bytes, kv_bytes(&store->shape), PROT_READ | PROT_WRITE,
                                       &store->kv);
    close(fd);
    if (!status)
        carve_indexes(store, store->indexes.start);
    return status;
}

enum kvshm_status kvs_store_open(struct kvs_store *store, const struct kvs_name *name,
                                 enum kvs_store_role role)
{
    *store = (struct kvs_store){.name = *name};

    enum kvshm_status status = map_control(store, role);
    if (!status)
        status = map_kv_file(store, role);
    if (!status)
        return KVSHM_OK;
    kvs_set_error("cannot open store \"%s\": %s", store->name.text, kvshm_last_error());
    kvs_store_close(store);
    return status;
}

enum kvshm_status kvs_store_reopen(const struct kvs_store *store, int *fd)
{
    struct stat file;
    enum kvshm_status status =
        kvs_file_open(kvs_store_control_path(store->name.text).text, O_RDWR, fd);

    if (status || (*fd >= 0 && fstat(*fd, &file) == 0 && file.st_ino == store->inode))
        return status;
    if (*fd >= 0)
        close(*fd);
    return KVS_FAIL(KVSHM_STALE, "store \"%s\" has been removed", store->name.text);
}

bool kvs_store_has_server(const struct kvs_store *store)
{
    int fd;

    if (kvs_store_reopen(store, &fd))
        return false;

    bool is_alive = kvs_liveness_is_held(fd, KVS_STORE_LOCK_SERVER);
    close(fd);
    return is_alive;
}

bool kvs_store_is_removed(const struct kvs_store *store)
{
    struct stat file;

    if (stat(kvs_store_control_path(store->name.text).text, &file) != 0)
        return errno == ENOENT;
    return file.st_ino != store->inode;
}

static bool carve_private(struct kvs_store *store)
{
    char *start = store->segment.start;

    if (store->segment.bytes < sizeof(struct kvs_store_header) ||
        read_header(store, (void *)start, 1) ||
        kvs_store_control_bytes(&store->shape) + indexes_bytes(&store->shape) >
            store->segment.bytes) {
        kvs_store_close(store);
        return false;
    }
    carve_indexes(store, start + carve_control(store, start));
    return true;
}

enum kvshm_status kvs_store_create_private(struct kvs_store *store, uint32_t n_blocks)
{
    const struct kvs_store_shape shape = {
        .memory = {n_blocks, n_blocks + 1}, .n_clients = 1, .unit_bytes = 1, .page_bytes = 1};

    *store = (struct kvs_store){0};

    enum kvshm_status status = kvs_anonymous_create(
        &store->segment, kvs_store_control_bytes(&shape) + indexes_bytes(&shape));
    if (status)
        return status;
    kvs_store_format((void *)store->segment.start, &shape, store->segment.id.instance);
    return carve_private(store) ? KVSHM_OK : KVSHM_CORRUPT;
}

bool kvs_store_attach_private(struct kvs_store *store, struct kvs_anonymous_id id)
{
    *store = (struct kvs_store){0};
    return kvs_anonymous_attach(&store->segment, id) && carve_private(store);
}

void kvs_store_close(struct kvs_store *store)
{
    kvs_object_unmap(&store->kv);
    kvs_object_unmap(&store->indexes);
    kvs_object_unmap(&store->control);
    kvs_anonymous_detach(&store->segment);
    *store = (struct kvs_store){0};
}

static unsigned copies_of(const struct kvs_store *store, struct kvs_found found)
{
    return found.record ? atomic_load(&store->memory.records[found.record].copies) : 0;
}

bool kvs_store_has(const struct kvs_store *store, enum kvshm_tier tier, const struct kvs_key *key,
                   uint32_t bytes)
{
    const struct kvs_found found =
        kvs_store_index_hit(tier == KVSHM_TIER_DISK ? &store->disk : &store->memory, key, bytes);

    return tier == KVSHM_TIER_REMOTE ? copies_of(store, found) & KVS_COPY_ON_REMOTE : found.record;
}

bool kvs_store_will_have(const struct kvs_store *store, enum kvshm_tier tier,
                         const struct kvs_key *key)
{
    const struct kvs_found found = kvs_store_index_find(&store->memory, key);

    if (found.record && !kvs_found_is_ready(found))
        return true;
    if (tier == KVSHM_TIER_DISK)
        return copies_of(store, found) & KVS_COPY_TO_DISK;
    return tier == KVSHM_TIER_REMOTE && (copies_of(store, found) & KVS_COPY_TO_REMOTE);
}
