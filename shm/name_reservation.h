/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A launcher's reservation of a worker group's name. The leader that it starts may take minutes to
 * create the objects, and in that time a second launcher must not start ranks under the same name.
 *
 * A reservation is a lock on a byte of the directory /dev/shm. So it leaves no file, ends with its
 * holder, and is seen by exactly the processes that could see the worker group, in any container.
 */
#ifndef KVS_SHM_NAME_RESERVATION_H
#define KVS_SHM_NAME_RESERVATION_H

#include <stdbool.h>

#include <kvshm/status.h>

/* Reserve the name until *fd is closed. KVSHM_BUSY: another launcher has it. */
enum kvshm_status kvs_name_reserve(const char *name, bool replaces_leader, int *fd);

/* Whether a launcher has reserved the name, and will start a new leader after a hand-over. */
bool kvs_name_is_reserved_for_successor(const char *name);

/* Whether a launcher has started this process under the name, and so cleans up after its exit. */
bool kvs_name_is_reserved_by_our_launcher(const char *name);

#endif
