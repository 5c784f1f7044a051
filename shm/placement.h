/* SPDX-License-Identifier: Apache-2.0 */
/*
 * NUMA: putting memory and a thread on a node, and finding out where they are. Whatever the kernel
 * refuses is a warning, and the rest is still done; only in strict mode is it an error.
 */
#ifndef KVS_SHM_PLACEMENT_H
#define KVS_SHM_PLACEMENT_H

#include <sched.h>

#include "shm/format.h"

struct kvs_placer {
    bool is_on; /* it was not turned off, and there are several nodes or one was named */
    bool is_strict;
    uint32_t node;                   /* or KVSHM_NO_NODE */
    char warning[KVS_WARNING_BYTES]; /* the first warning, or empty */
};

/* Parse the option `numa`, or $KVSHM_NUMA if that is NULL. */
enum kvshm_status kvs_placer_open(struct kvs_placer *placer, const char *option);

/*
 * Make a range of an object come from the placer's node, which by default is this CPU's. Call it
 * before the range is reserved.
 */
enum kvshm_status kvs_placer_place_object(struct kvs_placer *placer, int fd, uint64_t offset,
                                          uint64_t bytes);

/*
 * Bind the calling thread, the threads that it starts later, and their allocations to the placer's
 * node. By default that is the node of the PCI device. pci_address is empty if there is no device.
 */
enum kvshm_status kvs_placer_bind_thread(struct kvs_placer *placer, const char *pci_address);

/* Move memory to the placer's node. Another thread may have allocated it, or may touch it first. */
void kvs_placer_place_memory(const struct kvs_placer *placer, void *start, size_t bytes);

/* These give KVSHM_NO_NODE if the kernel does not say. */
uint32_t kvs_node_of_device(const char *pci_address);
uint32_t kvs_node_of_page(const void *address);
uint32_t kvs_node_of_own(void *start, size_t bytes); /* it writes to one byte */

/* Format a set of CPUs like "0-7,16-23". A text that does not fit ends in "...". */
void kvs_cpus_format(const cpu_set_t *cpus, char *text, size_t room);

#endif
