/* SPDX-License-Identifier: Apache-2.0 */
/* Letting SIGINT and SIGTERM end a command in good order. */
#ifndef KVS_CLI_COMMON_INTERRUPT_H
#define KVS_CLI_COMMON_INTERRUPT_H

#include <stdbool.h>

/* The longest wait between two calls of was_interrupted(). */
#define INTERRUPT_POLL_MS 20U

/* From now on, the first SIGINT or SIGTERM only sets a flag. A repeat of it kills the process. */
void catch_interrupts(void);

bool was_interrupted(void);

#endif
