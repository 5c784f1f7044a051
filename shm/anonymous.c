/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/anonymous.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include "shm/name.h"
#include "src/base/error.h"

/* The instance comes first, in room that keeps the rest aligned with any size of page. */
#define HEAD_BYTES 65536U

static char *attach(int id, uint64_t bytes)
{
    char *head = shmat(id, NULL, 0);

    if ((intptr_t)head == -1)
        return NULL;
    madvise(head, HEAD_BYTES + bytes, MADV_DONTFORK);
    return head;
}

enum kvshm_status kvs_anonymous_create(struct kvs_anonymous *memory, uint64_t bytes)
{
    int id = shmget(IPC_PRIVATE, HEAD_BYTES + bytes, 0600);
    char *head = id < 0 ? NULL : attach(id, bytes);
    int error = errno;

    if (id >= 0)
        shmctl(id, IPC_RMID, NULL);
    if (!head) {
        kvs_set_os_error(error,
                         "cannot have %.1f MiB of System V shared memory (see kernel.shmmax and "
                         "kernel.shmall)",
                         (double)bytes / (1 << 20));
        return KVSHM_NO_MEMORY;
    }
    *memory = (struct kvs_anonymous){{kvs_random() | 1, (uint64_t)id}, head + HEAD_BYTES, bytes};
    *(uint64_t *)head = memory->id.instance;
    return KVSHM_OK;
}

bool kvs_anonymous_attach(struct kvs_anonymous *memory, struct kvs_anonymous_id id)
{
    struct shmid_ds segment;

    if (!id.instance || shmctl((int)id.id, IPC_STAT, &segment) != 0 ||
        segment.shm_perm.uid != geteuid() || segment.shm_segsz <= HEAD_BYTES)
        return false;

    char *head = attach((int)id.id, segment.shm_segsz - HEAD_BYTES);
    if (!head)
        return false;
    if (*(const uint64_t *)head != id.instance) {
        shmdt(head);
        return false;
    }
    *memory = (struct kvs_anonymous){id, head + HEAD_BYTES, segment.shm_segsz - HEAD_BYTES};
    return true;
}

void kvs_anonymous_hold(struct kvs_anonymous *memory, struct kvs_anonymous_id id)
{
    if (memory->id.instance == id.instance)
        return;
    kvs_anonymous_detach(memory);
    kvs_anonymous_attach(memory, id);
    memory->id = id; /* even if that failed, so that it is not tried at every step */
}

void kvs_anonymous_detach(struct kvs_anonymous *memory)
{
    if (memory->start)
        shmdt(memory->start - HEAD_BYTES);
    *memory = (struct kvs_anonymous){0};
}
