/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Who owns a worker group's name. A process owns it while it holds KVS_LOCK_NAME on a main object
 * that is still linked. Only the owner may fill or unlink the objects, so a starting leader and a
 * sweep for dead worker groups cannot undo each other's work.
 */
#ifndef KVS_SHM_NAME_H
#define KVS_SHM_NAME_H

#include <stdbool.h>

#include <kvshm/types.h>

#include "shm/anchor.h"

struct kvs_name {
    char text[KVSHM_MAX_NAME + 1];
};

/* Check and copy the caller's name. For NULL, generate a random one. */
enum kvshm_status kvs_name_choose(const char *given, struct kvs_name *name);

/* How often a caller tries for the name's lock, a millisecond apart, before it gives up. */
#define KVS_NAME_TRIES 1000

/*
 * Try once to own the name, creating an empty main object if there is none. The caller owns the
 * name until it closes *fd or passes it to kvs_name_become_leader(). KVSHM_BUSY: the name has a
 * live leader. KVSHM_WAIT, without a message: another process is at work on the name, so try again.
 */
enum kvshm_status kvs_name_try_lock(const char *name, int *fd);

/*
 * Count as the name's live leader until kvs_anchor_release(*anchor). fd is from
 * kvs_name_try_lock(), and is closed whatever the outcome.
 */
enum kvshm_status kvs_name_become_leader(int fd, struct kvs_anchor **anchor);

/* Remove both objects. The caller owns the name. */
void kvs_name_unlink(const char *name);

bool kvs_name_has_live_rank(const char *name);

/*
 * Own a leaderless worker group's name until *fd is closed. KVSHM_BUSY: it has a live leader.
 * KVSHM_STALE: there is no such worker group.
 */
enum kvshm_status kvs_name_lock_leaderless(const char *name, int *fd);

/* Remove both objects. KVSHM_BUSY: the leader or a rank lives. KVSHM_STALE: there are none. */
enum kvshm_status kvs_name_reclaim(const char *name);

/* Visit each name for which /dev/shm has a file of `prefix` and that name. */
enum kvshm_status kvs_name_list_files(const char *prefix,
                                      void (*visit)(void *context, const char *name),
                                      void *context);

/* Visit the name of each main object, whoever owns it. */
enum kvshm_status kvs_name_list(void (*visit)(void *context, const char *name), void *context);

enum kvs_leftovers {
    KVS_LEFTOVERS_NONE,
    KVS_LEFTOVERS_CLOSED,
    KVS_LEFTOVERS_OPEN
};

/* Whether there is a worker group of that name, and whether its leader has closed it. */
enum kvs_leftovers kvs_name_leftovers(const char *name);

/* A quick check without the lock: whether the worker group is dead and has not been erased. */
bool kvs_name_may_need_erasing(const char *name);

/* Whether the name looks like one that kvs_name_choose() generates. */
bool kvs_name_is_made_up(const char *name);

/* KVSHM_BUSY if another process is the live leader of a worker group of that name. */
enum kvshm_status kvs_name_check_free(const char *name);

uint64_t kvs_random(void);

#endif
