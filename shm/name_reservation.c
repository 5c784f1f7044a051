/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/name_reservation.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "shm/name.h"
#include "shm/object.h"
#include "src/base/clock.h"
#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/base/sha256.h"

enum {
    TRIES = 8
};

/* A name hashes to two bytes. The second is locked too if its launcher can replace a leader. */
static off_t first_byte(const char *name)
{
    return (off_t)(kvs_sha256_short(name) >> 3) * 2;
}

static int open_directory(void)
{
    return open(KVS_SHM_DIR, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static bool is_held_by_another(int fd, off_t byte)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};

    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/*
 * A directory can take only shared locks, so we lock first and then look for other holders. If two
 * launchers come at once, both unlock, and try again after random pauses.
 */
enum kvshm_status kvs_name_reserve(const char *name, bool replaces_leader, int *fd)
{
    struct flock lock = {
        .l_type = F_RDLCK, .l_start = first_byte(name), .l_len = 1 + replaces_leader};

    for (int i = 0; i < TRIES; i++) {
        *fd = open_directory();

        int error = *fd < 0 || fcntl(*fd, F_OFD_SETLK, &lock) != 0 ? errno : 0;
        if (!error && !is_held_by_another(*fd, lock.l_start))
            return KVSHM_OK;
        if (*fd >= 0)
            close(*fd);
        if (error)
            return KVS_FAIL_OS(error, "cannot book the name in " KVS_SHM_DIR);
        kvs_sleep_ns(kvs_random() % KVS_MS);
    }
    return KVS_FAIL(KVSHM_BUSY, "a live group has that name (another launcher started it)");
}

static bool is_locked(off_t byte)
{
    int fd = open_directory();
    bool is_held = is_held_by_another(fd, byte);

    if (fd >= 0)
        close(fd);
    return is_held;
}

bool kvs_name_is_reserved_for_successor(const char *name)
{
    return is_locked(first_byte(name) + 1);
}

bool kvs_name_is_reserved_by_our_launcher(const char *name)
{
    const char *launched_as = kvs_env_text(KVS_ENV_NAME);

    return launched_as && strcmp(launched_as, name) == 0 && is_locked(first_byte(name));
}
