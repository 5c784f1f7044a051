/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A stand-in for libnccl.so.2, over the stand-in driver. Ranks meet in a memory file that the id
 * names. Every call is in progress for a while, and a collective holds up its stream until all
 * ranks have entered it or its communicator is aborted: it never notices a death by itself.
 *
 * As in the real one, the kernels belong to the GPU's primary context, and before version 2.27 a
 * call's job belongs to the calling thread. $FAKE_NCCL_VERSION sets the version, such as 22501.
 *
 * $FAKE_NCCL plants a fault: slow-init, duplicate, hang, wrong-sum, graph, whose abort never
 * returns, or loopback-only, which gives no id unless NCCL_SOCKET_IFNAME is lo. It can also choose
 * what the real one may do without any fault: with quick, a collective is queued when its call
 * returns, and with linked, ncclCommDestroy waits for the other ranks.
 */
#ifndef TESTS_WORKERS_FAKE_NCCL_H
#define TESTS_WORKERS_FAKE_NCCL_H

/* Exported as `fake_nccl`. */
struct fake_nccl {
    unsigned async_error; /* of every communicator that exists now */
    char log[1024];       /* the names of the calls, but for polls */
};

#endif
