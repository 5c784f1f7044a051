/* SPDX-License-Identifier: Apache-2.0 */
/* The paths of kvshm's own programs, for starting them as members of a worker group. */
#ifndef KVS_CLI_COMMON_PROGRAMS_H
#define KVS_CLI_COMMON_PROGRAMS_H

#include <limits.h>
#include <stdbool.h>

/* The path of this program, in static memory. */
char *own_program(void);

/* Store the path at which kvshm-relay should be, and return whether it is there. */
bool find_relay(char path[PATH_MAX]);

#endif
