/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Who owns a group's name. Only the holder of KVS_LOCK_NAME on an object that is still linked may
 * fill or unlink it, so a starting group and a sweep for dead ones cannot undo each other's work.
 */
#ifndef KVS_SHM_NAME_H
#define KVS_SHM_NAME_H

#include <stdbool.h>

#include <kvshm/types.h>

struct kvs_name {
    char text[KVSHM_MAX_NAME + 1];
};

/* Check the caller's name. For NULL, make one that no live group has. */
enum kvshm_status kvs_name_choose(const char *given, struct kvs_name *name);

/* Decides, with the name locked, what becomes of the objects that an earlier leader has left. */
struct kvs_heir {
    /* KVSHM_OK keeps them, KVSHM_STALE replaces them, and any other status ends the claim. */
    enum kvshm_status (*adopt)(void *context);
    void *context;
};

/*
 * Own the name and count as its live leader until *anchor ends. The main object is then empty,
 * unless the heir has adopted it.
 */
enum kvshm_status kvs_name_claim(const char *name, const struct kvs_heir *heir, void **anchor);

/* Remove both objects. The caller owns the name. */
void kvs_name_unlink(const char *name);

bool kvs_name_has_live_rank(const char *name);

/* Own the name of a group without a leader until *fd is closed. Refuses as the next does. */
enum kvshm_status kvs_name_lock_leaderless(const char *name, int *fd);

/* Remove both objects. KVSHM_BUSY: a member lives. KVSHM_STALE: there are none. */
enum kvshm_status kvs_name_reclaim(const char *name);

/* Visit the name of each main object, whoever owns it. */
enum kvshm_status kvs_name_list(void (*visit)(void *context, const char *name), void *context);

enum kvs_leftovers {
    KVS_LEFTOVERS_NONE,
    KVS_LEFTOVERS_CLOSED,
    KVS_LEFTOVERS_OPEN
};

/* Whether there is a group of that name, and whether its leader has closed it. */
enum kvs_leftovers kvs_name_leftovers(const char *name);

/* A first look that locks nothing: whether the group has no member, and has not been erased. */
bool kvs_name_may_need_erasing(const char *name);

/* Whether it has the form of those that kvs_name_choose() makes. */
bool kvs_name_is_made_up(const char *name);

/* KVSHM_BUSY if a live group that another process leads has the name. */
enum kvshm_status kvs_name_check_free(const char *name);

uint64_t kvs_random(void);

#endif
