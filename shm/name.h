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

/* Own the name and count as its live leader until *anchor ends. The main object is then empty. */
enum kvshm_status kvs_name_claim(const char *name, void **anchor);

/* Remove both objects. The caller owns the name. */
void kvs_name_unlink(const char *name);

/* Remove both objects unless somebody owns the name. */
void kvs_name_reclaim(const char *name);

/* Reclaim every name of this user that kvs_name_choose() made up. */
void kvs_name_sweep(void);

/* KVSHM_BUSY if a live group that another process leads has the name. */
enum kvshm_status kvs_name_check_free(const char *name);

/*
 * Keep other launchers off the name until *fd is closed, for a leader may take long to claim it.
 * KVSHM_BUSY: one has booked it.
 */
enum kvshm_status kvs_name_book(const char *name, int *fd);

uint64_t kvs_random(void);

#endif
