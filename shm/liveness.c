/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/liveness.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include <kvshm/types.h>

static struct flock one_byte(uint64_t byte)
{
    return (struct flock){
        .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)byte, .l_len = 1};
}

int kvs_liveness_lock(int fd, uint64_t byte)
{
    struct flock lock = one_byte(byte);

    if (fcntl(fd, F_OFD_SETLK, &lock) == 0)
        return 0;
    return errno == EACCES ? EAGAIN : errno;
}

int kvs_liveness_share(int fd, uint64_t byte)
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

bool kvs_liveness_is_held(int fd, uint64_t byte)
{
    return probe(fd, one_byte(byte));
}

bool kvs_liveness_any_is_held(int fd, uint64_t first_byte, uint32_t n_bytes)
{
    struct flock lock = one_byte(first_byte);

    lock.l_len = n_bytes;
    return n_bytes && probe(fd, lock);
}

bool kvs_liveness_any_rank(int sync_fd)
{
    return kvs_liveness_any_is_held(sync_fd, 0, KVSHM_MAX_RANKS);
}

void kvs_liveness_unlock(int fd, uint64_t byte)
{
    struct flock lock = one_byte(byte);

    lock.l_type = F_UNLCK;
    fcntl(fd, F_OFD_SETLK, &lock);
}
