/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The device's half of the host tier's copies. Like packet.h, this file is compiled both as C and
 * as CUDA.
 *
 * On the device, a block has one page in each of the engine's buffers. On the host those pages lie
 * one after another, and are called a "part". A "move" copies one block to or from one part. The
 * pages of all moves are dealt out to the teams in turn, so they are copied in no particular order.
 *
 * The code here checks no index, since the rank has checked each move before adding it.
 */
#ifndef KVS_WORKERS_DEVICE_COPY_H
#define KVS_WORKERS_DEVICE_COPY_H

#include <string.h>

#include "workers/device/packet.h"

/* 128 KiB in flight: about what PCIe 5 carries in a round trip. It takes at most 16 SMs. */
enum {
    KVS_COPY_TEAMS = 16,
    KVS_COPY_TEAM_THREADS = 512
};

struct kvs_move {
    uint64_t offset; /* of the part in the host region, in bytes */
    int32_t block;
    uint32_t is_save; /* from the device to the host */
};

struct kvs_copy_buffer {
    char *pages;
    uint64_t page_bytes;
    uint64_t offset; /* of this buffer's page in a part */
};

/* The work of one launch. Every pointer is an address that the device can use. */
struct kvs_copy {
    const struct kvs_copy_buffer *buffers;
    const struct kvs_move *ring;
    char *region;
    uint32_t n_buffers;
    uint32_t ring_moves; /* the size of the ring */
    uint32_t first_move; /* its index in the ring */
    uint32_t n_moves;
};

struct __attribute__((aligned(16), may_alias)) kvs_copy_vector {
    uint32_t words[4];
};

/* Neighbouring threads take neighbouring addresses, which a GPU joins into large transactions. */
KVS_PORTABLE void kvs_copy_bytes(char *to, const char *from, size_t bytes, struct kvs_team team)
{
#ifndef __CUDACC__
    if (team.n_threads == 1) {
        memcpy(to, from, bytes);
        return;
    }
#endif
    const size_t vector_bytes = sizeof(struct kvs_copy_vector);
    size_t n_vectors = ((uintptr_t)to | (uintptr_t)from) % vector_bytes ? 0 : bytes / vector_bytes;

    for (size_t i = team.thread; i < n_vectors; i += team.n_threads)
        ((struct kvs_copy_vector *)to)[i] = ((const struct kvs_copy_vector *)from)[i];
    for (size_t i = n_vectors * vector_bytes + team.thread; i < bytes; i += team.n_threads)
        to[i] = from[i];
}

KVS_PORTABLE struct kvs_move kvs_copy_get_move(struct kvs_copy copy, uint64_t index)
{
    return copy.ring[(copy.first_move + index) % copy.ring_moves];
}

/* Copy the pages that fall to team number `index` of n_teams. */
KVS_PORTABLE void kvs_copy_pages(struct kvs_copy copy, uint32_t index, uint32_t n_teams,
                                 struct kvs_team team)
{
    for (uint64_t page = index; page < (uint64_t)copy.n_moves * copy.n_buffers; page += n_teams) {
        const struct kvs_move move = kvs_copy_get_move(copy, page / copy.n_buffers);
        const struct kvs_copy_buffer buffer = copy.buffers[page % copy.n_buffers];
        char *on_device = buffer.pages + (uint64_t)move.block * buffer.page_bytes;
        char *on_host = copy.region + move.offset + buffer.offset;

        kvs_copy_bytes(move.is_save ? on_host : on_device, move.is_save ? on_device : on_host,
                       buffer.page_bytes, team);
    }
}

#endif
