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
    char warning[KVS_WARNING_BYTES]; /* the first, or empty */
};

/* Parse the option `numa`, or $KVSHM_NUMA if that is NULL. */
enum kvshm_status kvs_placer_open(struct kvs_placer *placer, const char *option);

/* Have bytes of an object, which are not reserved yet, come from the node; by default this CPU's.
 */
enum kvshm_status kvs_placer_place_object(struct kvs_placer *placer, int fd, uint64_t offset,
                                          uint64_t bytes);

/*
 * Bind the calling thread, its later threads and their allocations to the node; by default that of
 * the PCI device, whose address may be empty if there is none.
 */
enum kvshm_status kvs_placer_bind_thread(struct kvs_placer *placer, const char *pci_address);

/* For memory that another thread may have allocated, or may be the first to touch. */
void kvs_placer_place_memory(const struct kvs_placer *placer, void *start, size_t bytes);

/* These give KVSHM_NO_NODE if the kernel does not say. */
uint32_t kvs_node_of_device(const char *pci_address);
uint32_t kvs_node_of_page(const void *address);
uint32_t kvs_node_of_own(void *start, size_t bytes); /* which it may write to */

/* Such as "0-7,16-23", cut short with "..." if need be. */
void kvs_cpus_format(const cpu_set_t *cpus, char *text, size_t room);

#endif
