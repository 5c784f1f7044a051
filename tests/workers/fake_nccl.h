/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A stand-in for libnccl.so.2, over the stand-in driver. Ranks meet in a memory file that the id
 * names. Every call is in progress for a while, and a collective holds up its stream until all
 * ranks have entered it or its communicator is aborted: it never notices a death by itself.
 *
 * $FAKE_NCCL plants a fault: slow-init, duplicate, hang, wrong-sum, or graph, whose abort never
 * returns.
 */
#ifndef TESTS_WORKERS_FAKE_NCCL_H
#define TESTS_WORKERS_FAKE_NCCL_H

/* Exported as `fake_nccl`. */
struct fake_nccl {
    unsigned async_error; /* of every communicator that exists now */
    char log[1024];       /* the names of the calls, but for polls */
};

#endif
