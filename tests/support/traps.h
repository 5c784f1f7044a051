/* SPDX-License-Identifier: Apache-2.0 */
/* Ways to have the kernel kill a test's child at an exact point. */
#ifndef TESTS_SUPPORT_TRAPS_H
#define TESTS_SUPPORT_TRAPS_H

#include "shm/object.h"

/*
 * Let n_stores stores to these mappings through, and raise SIGKILL before the next. They are
 * write-protected and each store is stepped over, which works only on x86-64. The array must last.
 */
void die_after_stores(long n_stores, const struct kvs_mapping *mappings, size_t n_mappings);

/*
 * From now on, any system call kills the process, but for SYS_exit_group and the clock, which some
 * hosts cannot read in user space. Exits with 77 if the host has no seccomp.
 */
void forbid_system_calls(void);

#endif
