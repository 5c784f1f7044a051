/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Who owns a store's name. A process owns it while it holds KVS_STORE_LOCK_SERVER on a first file
 * that is still linked. Only the owner creates or unlinks the files.
 */
#ifndef KVS_STORE_OWNERSHIP_H
#define KVS_STORE_OWNERSHIP_H

#include "src/store/store.h"

/*
 * Own the name until *fd is closed. KVSHM_BUSY: a server has it. KVSHM_STALE: there is no such
 * store, and `creates` is not set.
 */
enum kvshm_status kvs_store_lock_name(const struct kvs_name *name, bool creates, int *fd);

/* Remove both files. fd is from kvs_store_lock_name(). Processes that have mapped them go on. */
void kvs_store_unlink(const struct kvs_name *name, int fd);

/*
 * Own the name until kvs_anchor_release(*lock), and open the store as its server. A store of that
 * shape in that folder is adopted, and any other is replaced. *is_new tells which.
 */
enum kvshm_status kvs_store_take_over(struct kvs_store *store, const struct kvs_name *name,
                                      const char *memory_dir, const struct kvs_store_shape *shape,
                                      struct kvs_anchor **lock, bool *is_new);

#endif
