/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The kernel decides who is alive. The leader and each rank hold an open-file-description lock on
 * one byte of an object (shm/format.h says which). The kernel drops the lock when the process ends,
 * however it ends, so nothing has to be cleaned up. A probe needs only a read-only descriptor. It
 * needs no pid, which may have been reused or belong to another container. A lock that is held for
 * long needs an anchor, or a forked child would make its dead parent look alive: see shm/anchor.h.
 *
 * The lock is exclusive, so it also makes its holder the one writer of the header, or of a rank's
 * part. It is dropped only after the holder's last store, so a process that finds it free and then
 * loads the holder's counters sees their final values.
 *
 * "Alive" can be out of date as soon as the probe returns. That costs one more sleep, since every
 * wait probes again. A stopped or hung process counts as alive; shm/stall.h finds those. "Dead"
 * stays true of that process, but another may take the lock between two probes. So the lock alone
 * does not show that nobody has died, and `restarts` and `leader_restarts` count the replacements.
 */
#ifndef KVS_SHM_LIVENESS_H
#define KVS_SHM_LIVENESS_H

#include <stdbool.h>
#include <stdint.h>

/* Returns 0, EAGAIN if another holds the byte, or another errno value. */
int kvs_liveness_lock(int fd, uint64_t byte);

/* Take a shared lock, for which a read-only descriptor is enough. Returns 0 or an errno value. */
int kvs_liveness_share(int fd, uint64_t byte);

void kvs_liveness_unlock(int fd, uint64_t byte);

/* Whether the byte is locked. A lock that was taken through fd itself does not count. */
bool kvs_liveness_is_held(int fd, uint64_t byte);

/* The same for any of a range of bytes, which may be empty. */
bool kvs_liveness_any_is_held(int fd, uint64_t first_byte, uint32_t n_bytes);

/* Whether any rank's byte of a sync object is locked. */
bool kvs_liveness_any_rank(int sync_fd);

#endif
