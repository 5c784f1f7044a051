/* SPDX-License-Identifier: Apache-2.0 */
/* A hash of one number, for made-up data that is the same on every run. */
#ifndef KVS_TRACE_SCRAMBLE_H
#define KVS_TRACE_SCRAMBLE_H

#include <stdint.h>

/* No two inputs give the same result. */
static inline uint64_t scramble(uint64_t x)
{
    for (int round = 0; round < 3; round++)
        x = (x ^ x >> 31) * UINT64_C(0x9e3779b97f4a7c15);
    return x ^ x >> 32;
}

#endif
