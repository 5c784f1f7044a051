/* SPDX-License-Identifier: Apache-2.0 */
/* Allocation for the command, which exits with EXIT_FAILED when memory runs out. */
#ifndef KVS_CLI_COMMON_MEMORY_H
#define KVS_CLI_COMMON_MEMORY_H

#include <stddef.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* calloc() and reallocarray() that never return NULL, even for a count of zero. */
void *must_alloc(size_t count, size_t item_bytes);
void *must_resize(void *items, size_t count, size_t item_bytes);

/* Returns an object that another library has allocated, or exits if it is NULL. */
void *must_exist(void *object);

#endif
