/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A launcher's booking of a group's name. A leader may take minutes to claim its name, and in that
 * time a second launcher's ranks must not start under it.
 *
 * A booking is a lock on a byte of the directory /dev/shm. So it leaves no file, ends with its
 * holder, and is seen by exactly the processes that could see the group, in any container.
 */
#ifndef KVS_SHM_NAME_RESERVATION_H
#define KVS_SHM_NAME_RESERVATION_H

#include <stdbool.h>

#include <kvshm/status.h>

/* It lasts until *fd is closed. KVSHM_BUSY: another launcher has the name. */
enum kvshm_status kvs_name_reserve(const char *name, bool replaces_leader, int *fd);

/* Whether a launcher has the name, and has said that it starts a successor after a hand-over. */
bool kvs_name_is_reserved_for_successor(const char *name);

#endif
