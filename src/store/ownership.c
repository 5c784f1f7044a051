/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/ownership.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shm/liveness.h"
#include "src/base/error.h"

enum kvshm_status kvs_store_lock_name(const struct kvs_name *name, bool creates, int *fd)
{
    for (;;) {
        enum kvshm_status status = kvs_file_open(kvs_store_control_path(name->text).text,
                                                 O_RDWR | (creates ? O_CREAT : 0), fd);

        if (status)
            return status;
        if (*fd < 0)
            return KVS_FAIL(KVSHM_STALE, "it does not exist");

        int error = kvs_liveness_lock(*fd, KVS_STORE_LOCK_SERVER);
        if (!error && kvs_object_is_linked(*fd))
            return KVSHM_OK;
        close(*fd);
        if (error == EAGAIN)
            return KVS_FAIL(KVSHM_BUSY, "it has a server that is running");
        if (error)
            return KVS_FAIL_OS(error, "cannot lock it");
    }
}

/* The second file goes first, so that no crash leaves it without the header that names it. */
void kvs_store_unlink(const struct kvs_name *name, int fd)
{
    char dir[KVS_STORE_PATH_BYTES] = "";

    if (pread(fd, dir, sizeof(dir) - 1, offsetof(struct kvs_store_header, memory_dir)) > 0 && *dir)
        unlink(kvs_store_kv_path(dir, name->text).text);
    unlink(kvs_store_control_path(name->text).text);
}

static enum kvshm_status create_kv_file(const struct kvs_name *name, const char *dir,
                                        const struct kvs_store_shape *shape, uint64_t instance)
{
    const struct kvs_store_path path = kvs_store_kv_path(dir, name->text);
    uint64_t bytes = kvs_store_kv_file_bytes(shape);
    struct kvs_mapping start = {0};
    int fd;

    unlink(path.text);

    enum kvshm_status status = kvs_file_open(path.text, O_RDWR | O_CREAT | O_EXCL, &fd);
    if (status)
        return status;
    status = kvs_file_reserve(fd, dir, bytes, bytes);
    if (!status) /* a hugetlbfs has no write() */
        status = kvs_object_map_lazily(fd, 0, shape->page_bytes, PROT_READ | PROT_WRITE, &start);
    if (!status)
        *(uint64_t *)start.start = instance;
    kvs_object_unmap(&start);
    close(fd);
    return status;
}

static enum kvshm_status create(int fd, const struct kvs_name *name, const char *dir,
                                const struct kvs_store_shape *shape)
{
    uint64_t bytes = kvs_store_control_bytes(shape);
    uint64_t instance = kvs_random();
    struct kvs_mapping control = {0};
    enum kvshm_status status = kvs_object_reserve(fd, bytes, bytes);

    if (status || (status = kvs_object_map_lazily(fd, 0, bytes, PROT_READ | PROT_WRITE, &control)))
        return status;

    struct kvs_store_header *header = (void *)control.start;
    snprintf(header->memory_dir, sizeof(header->memory_dir), "%s", dir);
    status = create_kv_file(name, dir, shape, instance);
    if (!status)
        kvs_store_format(header, shape, instance);
    kvs_object_unmap(&control);
    return status;
}

static bool adopt(struct kvs_store *store, const struct kvs_name *name, const char *dir,
                  const struct kvs_store_shape *shape)
{
    if (kvs_store_open(store, name, KVS_STORE_SERVER))
        return false;
    if (memcmp(&store->shape, shape, sizeof(*shape)) == 0 &&
        strncmp(store->header->memory_dir, dir, KVS_STORE_PATH_BYTES) == 0)
        return true;
    atomic_store(&store->header->heartbeat_ns, 0); /* so that its clients look for the new one */
    kvs_store_close(store);
    return false;
}

enum kvshm_status kvs_store_take_over(struct kvs_store *store, const struct kvs_name *name,
                                      const char *memory_dir, const struct kvs_store_shape *shape,
                                      struct kvs_anchor **lock, bool *is_new)
{
    enum kvshm_status status;
    int fd;

    while (!(status = kvs_store_lock_name(name, true, &fd))) {
        *is_new = !kvs_object_bytes(fd);
        if (*is_new || adopt(store, name, memory_dir, shape))
            break;
        kvs_store_unlink(name, fd);
        close(fd);
    }
    if (status)
        return status;
    if (*is_new && ((status = create(fd, name, memory_dir, shape)) ||
                    (status = kvs_store_open(store, name, KVS_STORE_SERVER)))) {
        kvs_store_unlink(name, fd);
        close(fd);
        return status;
    }
    return kvs_anchor_to_process(fd, lock);
}
