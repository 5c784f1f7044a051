/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/booking.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "shm/name.h"
#include "shm/object.h"
#include "src/base/clock.h"
#include "src/base/error.h"
#include "src/base/sha256.h"

enum {
    TRIES = 8
};

static struct flock bytes_of(const char *name, short type)
{
    return (struct flock){
        .l_type = type, .l_start = (off_t)(kvs_sha256_short(name) >> 2), .l_len = 1};
}

static bool is_held_by_another(int fd, struct flock lock)
{
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/*
 * A directory takes only shared locks, so we lock first and look for others then. Two that come at
 * once both step back, and try again after pauses of different lengths.
 */
enum kvshm_status kvs_booking_take(const char *name, int *fd)
{
    struct flock lock = bytes_of(name, F_RDLCK);

    for (int i = 0; i < TRIES; i++) {
        *fd = open(KVS_SHM_DIR, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

        int error = *fd < 0 || fcntl(*fd, F_OFD_SETLK, &lock) != 0 ? errno : 0;
        if (!error && !is_held_by_another(*fd, bytes_of(name, F_WRLCK)))
            return KVSHM_OK;
        if (*fd >= 0)
            close(*fd);
        if (error)
            return KVS_FAIL_OS(error, "cannot book the name in " KVS_SHM_DIR);
        kvs_sleep_ns(kvs_random() % KVS_MS);
    }
    return KVS_FAIL(KVSHM_BUSY, "a live group has that name (another launcher started it)");
}
