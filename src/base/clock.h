/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The monotonic clock, which all processes of a host share. Reading it makes no system call. Tests
 * replace it at link time: see tests/support/clock.h.
 */
#ifndef KVS_BASE_CLOCK_H
#define KVS_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define KVS_US UINT64_C(1000)
#define KVS_MS UINT64_C(1000000)
#define KVS_S  UINT64_C(1000000000)

static inline uint64_t kvs_now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * KVS_S + (uint64_t)now.tv_nsec;
}

static inline uint64_t kvs_deadline_ns(uint64_t timeout_ms)
{
    return kvs_now_ns() + timeout_ms * KVS_MS;
}

static inline struct timespec kvs_timespec(uint64_t ns)
{
    return (struct timespec){.tv_sec = (time_t)(ns / KVS_S), .tv_nsec = (long)(ns % KVS_S)};
}

/* A signal can end the sleep early. */
static inline void kvs_sleep_ns(uint64_t ns)
{
    struct timespec span = kvs_timespec(ns);

    nanosleep(&span, NULL);
}

#endif
