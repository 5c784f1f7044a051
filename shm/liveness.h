/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The kernel decides who is alive. A member holds an open-file-description lock on one byte, which
 * ends with its process, can be probed through a read-only descriptor and needs no pid.
 */
#ifndef KVS_SHM_LIVENESS_H
#define KVS_SHM_LIVENESS_H

#include <stdbool.h>
#include <stdint.h>

#include <kvshm/status.h>

/* Returns 0, EAGAIN if another holds the byte, or another errno value. */
int kvs_liveness_lock(int fd, uint32_t byte);

/* The same for a lock that many can hold, which a read-only descriptor can take. */
int kvs_liveness_share(int fd, uint32_t byte);

void kvs_liveness_unlock(int fd, uint32_t byte);

/* Whether anyone holds the byte through another description than fd's. */
bool kvs_liveness_is_held(int fd, uint32_t byte);

/* Likewise for any rank's byte of a sync object. */
bool kvs_liveness_any_rank(int sync_fd);

/*
 * Close fd, whatever the outcome, and let *anchor keep its locks. A forked child would inherit a
 * descriptor and make a dead member look alive; an anchor is a mapping that it does not inherit.
 */
enum kvshm_status kvs_liveness_anchor(int fd, void **anchor);

/* Give up the locks. Accepts NULL. */
void kvs_liveness_end(void *anchor);

#endif
