/* SPDX-License-Identifier: Apache-2.0 */
/* Measuring time and sleeping. */
#ifndef KVS_CLI_COMMON_CLOCK_H
#define KVS_CLI_COMMON_CLOCK_H

/* Seconds on the monotonic clock, which all processes of a host share. */
double now_s(void);

/* Makes no system call for zero. A signal can end the sleep early. */
void sleep_ms(double ms);

#endif
