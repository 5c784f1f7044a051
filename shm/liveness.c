/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/liveness.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shm/object.h"

static struct flock one_byte(uint32_t byte)
{
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

int kvs_liveness_lock(int fd, uint32_t byte)
{
    struct flock lock = one_byte(byte);

    if (fcntl(fd, F_OFD_SETLK, &lock) == 0)
        return 0;
    return errno == EACCES ? EAGAIN : errno;
}

int kvs_liveness_share(int fd, uint32_t byte)
{
    struct flock lock = one_byte(byte);

    lock.l_type = F_RDLCK;
    return fcntl(fd, F_OFD_SETLK, &lock) == 0 ? 0 : errno;
}

/* If the probe itself fails, the lock counts as held, so that nobody is wrongly reported dead. */
static bool probe(int fd, struct flock lock)
{
    return fcntl(fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

bool kvs_liveness_is_held(int fd, uint32_t byte)
{
    return probe(fd, one_byte(byte));
}

bool kvs_liveness_any_rank(int sync_fd)
{
    return probe(sync_fd, (struct flock){.l_type = F_WRLCK, .l_len = KVSHM_MAX_RANKS});
}

enum kvshm_status kvs_liveness_anchor(int fd, void **anchor)
{
    struct kvs_mapping mapping = {0};
    enum kvshm_status status = kvs_object_map(fd, 0, 1, PROT_NONE, &mapping);

    close(fd);
    *anchor = mapping.start;
    return status;
}

void kvs_liveness_end(void *anchor)
{
    kvs_object_unmap(&(struct kvs_mapping){.start = anchor, .bytes = 1});
}

void kvs_liveness_unlock(int fd, uint32_t byte)
{
    fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK, .l_start = byte, .l_len = 1});
}
