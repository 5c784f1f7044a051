/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/object.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "src/base/error.h"

#define MIB 1048576.0

struct path {
    char text[sizeof("/" KVS_OBJECT_PREFIX KVS_SYNC_SUFFIX) + KVSHM_MAX_NAME];
};

static struct path path_of(const char *name, enum kvs_object object)
{
    struct path path;

    snprintf(path.text, sizeof(path.text), "/" KVS_OBJECT_PREFIX "%s%s", name,
             object == KVS_SYNC ? KVS_SYNC_SUFFIX : "");
    return path;
}

static enum kvshm_status check_owner(int fd, const char *dir, const char *path, bool creating)
{
    struct stat file;

    if (fstat(fd, &file) != 0)
        return KVS_FAIL_OS(errno, "cannot stat %s%s", dir, path);
    if (file.st_uid != geteuid())
        return KVS_FAIL(KVSHM_BUSY, "%s%s belongs to another user (uid %u)", dir, path,
                        file.st_uid);
    if (!S_ISREG(file.st_mode))
        return KVS_FAIL(KVSHM_BUSY, "%s%s is not a %s", dir, path,
                        *dir ? "shared-memory object" : "regular file");
    if (creating && fchmod(fd, 0600) != 0) /* whatever the umask is */
        return KVS_FAIL_OS(errno, "cannot set the mode of %s%s", dir, path);
    return KVSHM_OK;
}

/* *fd is what opening `path` in `dir` has returned. */
static enum kvshm_status check_opened(const char *dir, const char *path, int flags, int *fd)
{
    if (*fd < 0 && errno == ENOENT && !(flags & O_CREAT))
        return KVSHM_OK;
    if (*fd < 0)
        return KVS_FAIL_OS(errno, "cannot open %s%s%s", dir, path,
                           errno == EACCES ? ", which may belong to another user" : "");

    enum kvshm_status status = check_owner(*fd, dir, path, flags & O_CREAT);
    if (status) {
        close(*fd);
        *fd = -1;
    }
    return status;
}

/* Both use O_NONBLOCK, or a FIFO of that name would hang us. */
enum kvshm_status kvs_object_open(const char *name, enum kvs_object object, int flags, int *fd)
{
    struct path path = path_of(name, object);

    *fd = shm_open(path.text, flags | O_NONBLOCK, 0600);
    return check_opened(KVS_SHM_DIR, path.text, flags, fd);
}

enum kvshm_status kvs_file_open(const char *path, int flags, int *fd)
{
    *fd = open(path, flags | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC, 0600);
    return check_opened("", path, flags, fd);
}

void kvs_object_unlink(const char *name, enum kvs_object object)
{
    struct path path = path_of(name, object);

    shm_unlink(path.text);
}

bool kvs_object_is_linked(int fd)
{
    struct stat file;

    return fstat(fd, &file) == 0 && file.st_nlink > 0;
}

uint64_t kvs_object_bytes(int fd)
{
    struct stat file;

    return fstat(fd, &file) == 0 ? (uint64_t)file.st_size : 0;
}

/* A tmpfs without a size limit reports no blocks at all. */
static uint64_t free_bytes(int fd)
{
    struct statvfs mount;

    if (fstatvfs(fd, &mount) != 0 || mount.f_blocks == 0)
        return UINT64_MAX;
    return (uint64_t)mount.f_bavail * mount.f_frsize;
}

enum kvshm_status kvs_object_reserve(int fd, uint64_t bytes, uint64_t needed_bytes)
{
    return kvs_file_reserve(fd, KVS_SHM_DIR, bytes, needed_bytes);
}

enum kvshm_status kvs_file_reserve(int fd, const char *dir, uint64_t bytes, uint64_t needed_bytes)
{
    struct rlimit limit;
    int error = ENOSPC;

    /* Going past this limit would raise SIGXFSZ. */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes)
        return KVS_FAIL(KVSHM_NO_MEMORY, "needs %.1f MiB, but ulimit -f allows %.1f MiB",
                        (double)bytes / MIB, (double)limit.rlim_cur / MIB);

    /* Look first: a hopeless attempt would fill the mount for everyone else until it failed. */
    if (needed_bytes <= free_bytes(fd)) {
        do
            error = posix_fallocate(fd, 0, (off_t)bytes);
        while (error == EINTR);
    }
    if (error == ENOSPC)
        return KVS_FAIL(KVSHM_NO_MEMORY, "needs %.1f MiB, %s has %.1f MiB free%s",
                        (double)needed_bytes / MIB, dir, (double)free_bytes(fd) / MIB,
                        strcmp(dir, KVS_SHM_DIR) == 0 ? " (in Docker, raise --shm-size)" : "");
    if (error) {
        kvs_set_os_error(error, "cannot reserve %.1f MiB in %s", (double)bytes / MIB, dir);
        return error == ENOMEM ? KVSHM_NO_MEMORY : KVSHM_SYSTEM;
    }
    return KVSHM_OK;
}

static enum kvshm_status map(int fd, uint64_t offset, uint64_t bytes, int protection, int flags,
                             struct kvs_mapping *mapping)
{
    if (bytes == 0)
        return KVSHM_OK;

    void *start = mmap(NULL, bytes, protection, MAP_SHARED | flags, fd, (off_t)offset);
    if (start == MAP_FAILED)
        return KVS_FAIL_OS(errno, "cannot map %.1f MiB of shared memory", (double)bytes / MIB);

    *mapping = (struct kvs_mapping){.start = start, .bytes = bytes};
    if (madvise(start, bytes, MADV_DONTFORK) != 0) {
        kvs_set_os_error(errno, "cannot keep shared memory from forked children");
        kvs_object_unmap(mapping);
        return KVSHM_SYSTEM;
    }
    return KVSHM_OK;
}

/* MAP_POPULATE keeps page faults out of the first steps. */
enum kvshm_status kvs_object_map(int fd, uint64_t offset, uint64_t bytes, int protection,
                                 struct kvs_mapping *mapping)
{
    return map(fd, offset, bytes, protection, MAP_POPULATE, mapping);
}

enum kvshm_status kvs_object_map_lazily(int fd, uint64_t offset, uint64_t bytes, int protection,
                                        struct kvs_mapping *mapping)
{
    return map(fd, offset, bytes, protection, 0, mapping);
}

/* A write faults for its page alone, but a read makes Linux map the 64 KiB around it. */
void kvs_object_prefault(const volatile char *start, uint64_t bytes)
{
    for (uint64_t at = 0; at < bytes; at += 65536)
        (void)start[at];
    (void)start[bytes - 1];
}

void kvs_object_unmap(struct kvs_mapping *mapping)
{
    if (mapping->start)
        munmap(mapping->start, mapping->bytes);
    *mapping = (struct kvs_mapping){0};
}
