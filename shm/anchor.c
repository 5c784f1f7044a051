/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Linux has no close-on-fork flag, so a fork handler closes the child's copies of the anchors. The
 * handler takes no argument, which makes their list the library's one global variable.
 *
 * A classic POSIX lock would need no list, but its process loses it by closing any descriptor of
 * the file. A lock that a thread holds can go while other threads of the dying process still store.
 */
#include "shm/anchor.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "src/base/error.h"

/*
 * Linux releases a dead process's files from the highest descriptor down, so from here an anchor
 * does not wait for a driver's teardown. It is below the usual limit of 1,024 descriptors.
 */
#define FIRST_FD 768

struct kvs_anchor {
    int fd; /* -1 in a forked child */
    struct kvs_anchor *next;
};

static struct {
    pthread_once_t once;
    int error; /* of registering the handlers */
    pthread_mutex_t mutex;
    struct kvs_anchor *first;
} anchors = {.once = PTHREAD_ONCE_INIT, .mutex = PTHREAD_MUTEX_INITIALIZER};

void kvs_anchor_hold_forks(void)
{
    pthread_mutex_lock(&anchors.mutex);
}

void kvs_anchor_allow_forks(void)
{
    pthread_mutex_unlock(&anchors.mutex);
}

static void close_in_child(void)
{
    for (; anchors.first; anchors.first = anchors.first->next) {
        close(anchors.first->fd);
        anchors.first->fd = -1;
    }
    kvs_anchor_allow_forks();
}

static void register_handlers(void)
{
    anchors.error = pthread_atfork(kvs_anchor_hold_forks, kvs_anchor_allow_forks, close_in_child);
}

/* With a lower limit on descriptors it stays where it is, which can only delay the news. */
static int move_up(int fd)
{
    int high = fcntl(fd, F_DUPFD_CLOEXEC, FIRST_FD);

    if (high < 0)
        return fd;
    close(fd);
    return high;
}

enum kvshm_status kvs_anchor_to_process(int fd, struct kvs_anchor **anchor)
{
    pthread_once(&anchors.once, register_handlers);
    *anchor = anchors.error ? NULL : malloc(sizeof(**anchor));
    if (!*anchor) {
        close(fd);
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    }
    kvs_anchor_hold_forks();
    **anchor = (struct kvs_anchor){move_up(fd), anchors.first};
    anchors.first = *anchor;
    kvs_anchor_allow_forks();
    return KVSHM_OK;
}

void kvs_anchor_release(struct kvs_anchor *anchor)
{
    if (anchor && anchor->fd >= 0) {
        struct kvs_anchor **link = &anchors.first;

        kvs_anchor_hold_forks();
        while (*link != anchor)
            link = &(*link)->next;
        *link = anchor->next;
        /* Closing is not enough: a child that has only just been forked still has its copy. */
        fcntl(anchor->fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
        close(anchor->fd);
        kvs_anchor_allow_forks();
    }
    free(anchor);
}

/* A mapping keeps its open file description, and children do not inherit ours. */
enum kvshm_status kvs_anchor_to_memory(int fd, struct kvs_mapping *anchor)
{
    enum kvshm_status status = kvs_object_map(fd, 0, 1, PROT_NONE, anchor);

    close(fd);
    return status;
}
