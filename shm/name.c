/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/name.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "shm/format.h"
#include "shm/liveness.h"
#include "shm/object.h"
#include "src/base/clock.h"
#include "src/base/error.h"
#include "src/base/opts.h"

enum {
    AUTO_DIGITS = 16
};

uint64_t kvs_random(void)
{
    uint64_t value;

    if (getrandom(&value, sizeof(value), GRND_NONBLOCK) == sizeof(value))
        return value;
    return (kvs_now_ns() ^ (uint64_t)getpid() << 40) * UINT64_C(0x9e3779b97f4a7c15);
}

enum kvshm_status kvs_name_choose(const char *given, struct kvs_name *name)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";

    if (!given) {
        snprintf(name->text, sizeof(name->text), KVS_AUTO_PREFIX "%016" PRIx64, kvs_random());
        return KVSHM_OK;
    }

    size_t length = strspn(given, allowed);
    const char *last_dot = strrchr(given, '.');
    if (length == 0 || length > KVSHM_MAX_NAME || given[length] ||
        (last_dot && strcmp(last_dot, KVS_SYNC_SUFFIX) == 0))
        return KVS_FAIL(KVSHM_INVALID,
                        "\"%.80s\" cannot name a group: use 1 to %u letters, digits, '.', '_' or "
                        "'-', not ending in " KVS_SYNC_SUFFIX,
                        given, KVSHM_MAX_NAME);
    memcpy(name->text, given, length + 1);
    return KVSHM_OK;
}

/* A word of the header, or zero if the leader has not written that yet. */
static int32_t header_word(int fd, size_t offset)
{
    int32_t word = 0;

    return pread(fd, &word, sizeof(word), (off_t)offset) == sizeof(word) ? word : 0;
}

static int32_t leader_pid(int fd)
{
    return header_word(fd, offsetof(struct kvs_header, leader_pid));
}

static enum kvshm_status fail_in_use(int fd)
{
    return KVS_FAIL(KVSHM_BUSY, "a live group has that name (its leader is pid %d)",
                    leader_pid(fd));
}

static enum kvshm_status lock_if_linked(int fd)
{
    int error = kvs_liveness_lock(fd, KVS_LOCK_NAME);

    if (error == EAGAIN) {
        if (kvs_liveness_is_held(fd, KVS_LOCK_LEADER))
            return fail_in_use(fd);
        kvs_sleep_ns(KVS_MS); /* somebody is clearing the name, or is about to lead */
        return KVSHM_WAIT;
    }
    if (error)
        return KVS_FAIL_OS(error, "cannot lock the name");
    return kvs_object_is_linked(fd) ? KVSHM_OK : KVSHM_WAIT;
}

enum kvshm_status kvs_name_try_lock(const char *name, int *fd)
{
    enum kvshm_status status = kvs_object_open(name, KVS_MAIN, O_RDWR | O_CREAT, fd);

    if (!status && (status = lock_if_linked(*fd))) {
        close(*fd);
        *fd = -1;
    }
    return status;
}

enum kvshm_status kvs_name_become_leader(int fd, struct kvs_anchor **anchor)
{
    int error = kvs_liveness_lock(fd, KVS_LOCK_LEADER);

    if (error) {
        close(fd);
        return KVS_FAIL_OS(error, "cannot lock the name");
    }
    return kvs_anchor_to_process(fd, anchor);
}

/* The main object goes last, so that if we die in between, a later start finds it and cleans up. */
void kvs_name_unlink(const char *name)
{
    kvs_object_unlink(name, KVS_SYNC);
    kvs_object_unlink(name, KVS_MAIN);
}

bool kvs_name_has_live_rank(const char *name)
{
    int fd;

    if (kvs_object_open(name, KVS_SYNC, O_RDONLY, &fd) != KVSHM_OK || fd < 0)
        return false;

    bool lives = kvs_liveness_any_rank(fd);
    close(fd);
    return lives;
}

/* Read-only, since closing a writable descriptor wakes the members' event loops, as a death does.
 */
static enum kvshm_status check_leaderless(const char *name)
{
    int fd;
    enum kvshm_status status = kvs_object_open(name, KVS_MAIN, O_RDONLY, &fd);

    if (status || fd < 0)
        return status;
    if (kvs_liveness_is_held(fd, KVS_LOCK_LEADER))
        status = KVS_FAIL(KVSHM_BUSY, "it is live (its leader is pid %d)", leader_pid(fd));
    close(fd);
    return status;
}

/* Any process but a leader holds the lock only briefly, so it is worth waiting for. */
enum kvshm_status kvs_name_lock_leaderless(const char *name, int *fd)
{
    enum kvshm_status status = check_leaderless(name);

    *fd = -1;
    if (!status)
        status = kvs_object_open(name, KVS_MAIN, O_RDWR, fd);

    if (status)
        return status;
    if (*fd < 0)
        return KVS_FAIL(KVSHM_STALE, "there is no such group");
    for (int i = 0; !status && kvs_liveness_lock(*fd, KVS_LOCK_NAME) != 0; i++) {
        if (kvs_liveness_is_held(*fd, KVS_LOCK_LEADER) || i == KVS_NAME_TRIES)
            status = KVS_FAIL(KVSHM_BUSY, "it is live (its leader is pid %d)", leader_pid(*fd));
        else
            kvs_sleep_ns(KVS_MS);
    }
    if (!status && !kvs_object_is_linked(*fd))
        status = KVS_FAIL(KVSHM_STALE, "there is no such group");
    if (status) {
        close(*fd);
        *fd = -1;
    }
    return status;
}

enum kvshm_status kvs_name_reclaim(const char *name)
{
    int fd;
    enum kvshm_status status = kvs_name_lock_leaderless(name, &fd);

    if (status)
        return status;
    if (kvs_name_has_live_rank(name)) /* it may be waiting for a new leader */
        status = KVS_FAIL(KVSHM_BUSY, "its leader is gone, but a rank still lives");
    else
        kvs_name_unlink(name);
    close(fd);
    return status;
}

enum kvshm_status kvs_name_list_files(const char *prefix,
                                      void (*visit)(void *context, const char *name), void *context)
{
    DIR *dir = opendir(KVS_SHM_DIR);
    struct kvs_name name;

    if (!dir)
        return KVS_FAIL_OS(errno, "cannot list " KVS_SHM_DIR);
    for (const struct dirent *entry = readdir(dir); entry; entry = readdir(dir))
        if (strncmp(entry->d_name, prefix, strlen(prefix)) == 0 &&
            kvs_name_choose(entry->d_name + strlen(prefix), &name) == KVSHM_OK)
            visit(context, name.text);
    closedir(dir);
    return KVSHM_OK;
}

enum kvshm_status kvs_name_list(void (*visit)(void *context, const char *name), void *context)
{
    return kvs_name_list_files(KVS_OBJECT_PREFIX, visit, context);
}

bool kvs_name_is_made_up(const char *name)
{
    if (strncmp(name, KVS_AUTO_PREFIX, strlen(KVS_AUTO_PREFIX)) != 0)
        return false;

    const char *digits = name + strlen(KVS_AUTO_PREFIX);
    return strspn(digits, "0123456789abcdef") == AUTO_DIGITS && !digits[AUTO_DIGITS];
}

bool kvs_name_may_need_erasing(const char *name)
{
    int fd;

    if (kvs_object_open(name, KVS_MAIN, O_RDONLY, &fd) != KVSHM_OK || fd < 0)
        return false;

    bool may_need = !kvs_liveness_is_held(fd, KVS_LOCK_LEADER) &&
                    !header_word(fd, offsetof(struct kvs_header, is_erased));
    close(fd);
    return may_need && !kvs_name_has_live_rank(name);
}

enum kvs_leftovers kvs_name_leftovers(const char *name)
{
    int fd;

    if (kvs_object_open(name, KVS_MAIN, O_RDONLY, &fd) != KVSHM_OK || fd < 0)
        return KVS_LEFTOVERS_NONE;

    bool closed = header_word(fd, offsetof(struct kvs_header, closed));
    close(fd);
    return closed ? KVS_LEFTOVERS_CLOSED : KVS_LEFTOVERS_OPEN;
}

enum kvshm_status kvs_name_check_free(const char *name)
{
    int fd;
    enum kvshm_status status = kvs_object_open(name, KVS_MAIN, O_RDONLY, &fd);

    if (status || fd < 0)
        return status;
    if (kvs_liveness_is_held(fd, KVS_LOCK_LEADER) && leader_pid(fd) != getpid())
        status = fail_in_use(fd);
    close(fd);
    return status;
}
