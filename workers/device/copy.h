/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The device's half of the host tier's copies. Like packet.h, this file is compiled both as C and
 * as CUDA.
 *
 * On the device, a block has one page in each of the engine's buffers. On the host those pages lie
 * one after another, and are called a "part". A "move" copies one block to or from one part.
 *
 * A read across PCIe takes a microsecond or two, so the speed depends on how many bytes are being
 * read at once. The parts of all moves, end to end, are therefore cut into chunks, and each warp
 * takes an equal run of them. That keeps every warp busy whatever the size of a page, even for one
 * move, and a warp reads a move from the ring, which is in host memory too, only once for all its
 * pages. Warps never wait for each other, so the bytes are copied in no particular order.
 *
 * The code here checks no index, since the rank has checked each move before adding it.
 */
#ifndef KVS_WORKERS_DEVICE_COPY_H
#define KVS_WORKERS_DEVICE_COPY_H

#include <string.h>

#include "workers/device/packet.h"

/*
 * 256 warps, on at most 16 SMs, with a chunk each: 512 KiB. PCIe 5 needs about 128 KiB in flight,
 * and a warp has nothing in flight while it stores or finds its next page. Much more would only
 * lengthen the queue in front of a step's upload.
 */
enum {
    KVS_COPY_TEAMS = 16,
    KVS_COPY_TEAM_THREADS = 512,
    KVS_COPY_WARP_THREADS = 32,
    KVS_COPY_CHUNK_BYTES = 2048 /* four vectors for each thread of a warp */
};

struct kvs_move {
    uint64_t offset; /* of the part in the host region, in bytes */
    int32_t block;
    uint32_t is_save; /* from the device to the host */
};

struct kvs_copy_buffer {
    char *pages;
    uint64_t page_bytes; /* less than 4 GiB */
    uint64_t offset;     /* of this buffer's page in a part */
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
KVS_PORTABLE void kvs_copy_vectors(struct kvs_copy_vector *to, const struct kvs_copy_vector *from,
                                   uint32_t n_vectors, struct kvs_team warp)
{
    const uint32_t stride = warp.n_threads;

    for (uint32_t i = warp.thread; i < n_vectors; i += 4 * stride) {
        /* A store waits for its load, so all four loads come first. */
        struct kvs_copy_vector a = from[i];
        struct kvs_copy_vector b = {{0}};
        struct kvs_copy_vector c = {{0}};
        struct kvs_copy_vector d = {{0}};

        if (i + stride < n_vectors)
            b = from[i + stride];
        if (i + 2 * stride < n_vectors)
            c = from[i + 2 * stride];
        if (i + 3 * stride < n_vectors)
            d = from[i + 3 * stride];
        to[i] = a;
        if (i + stride < n_vectors)
            to[i + stride] = b;
        if (i + 2 * stride < n_vectors)
            to[i + 2 * stride] = c;
        if (i + 3 * stride < n_vectors)
            to[i + 3 * stride] = d;
    }
}

KVS_PORTABLE void kvs_copy_bytes(char *to, const char *from, uint32_t bytes, struct kvs_team warp)
{
#ifndef __CUDACC__
    if (warp.n_threads == 1) {
        memcpy(to, from, bytes);
        return;
    }
#endif
    const uint32_t vector_bytes = sizeof(struct kvs_copy_vector);
    uint32_t n_vectors = 0;

    if (((uintptr_t)to | (uintptr_t)from) % vector_bytes == 0) {
        n_vectors = bytes / vector_bytes;
        kvs_copy_vectors((struct kvs_copy_vector *)to, (const struct kvs_copy_vector *)from,
                         n_vectors, warp);
    }
    for (size_t i = (size_t)n_vectors * vector_bytes + warp.thread; i < bytes; i += warp.n_threads)
        to[i] = from[i];
}

KVS_PORTABLE struct kvs_move kvs_copy_get_move(struct kvs_copy copy, uint32_t index)
{
    uint32_t until_wrap = copy.ring_moves - copy.first_move;

    return copy.ring[index < until_wrap ? copy.first_move + index : index - until_wrap];
}

/* The buffer whose page holds that byte of a part. */
KVS_PORTABLE uint32_t kvs_copy_find_buffer(struct kvs_copy copy, uint64_t offset)
{
    uint32_t low = 0;

    for (uint32_t high = copy.n_buffers; offset && high - low > 1;) {
        uint32_t middle = (low + high) / 2;

        if (copy.buffers[middle].offset <= offset)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* Copy the bytes of a move's part from `start` up to `end`. */
KVS_PORTABLE void kvs_copy_range(struct kvs_copy copy, struct kvs_move move, uint64_t start,
                                 uint64_t end, struct kvs_team warp)
{
    for (uint32_t i = kvs_copy_find_buffer(copy, start); start < end; i++) {
        const struct kvs_copy_buffer buffer = copy.buffers[i];
        uint64_t page_end = buffer.offset + buffer.page_bytes;
        uint64_t stop = page_end < end ? page_end : end;
        char *on_host = copy.region + move.offset + start;
        char *on_device =
            buffer.pages + (uint64_t)move.block * buffer.page_bytes + (start - buffer.offset);

        kvs_copy_bytes(move.is_save ? on_host : on_device, move.is_save ? on_device : on_host,
                       (uint32_t)(stop - start), warp);
        start = stop;
    }
}

/* Copy the run of chunks that falls to warp number `index` of n_warps. */
KVS_PORTABLE void kvs_copy_run(struct kvs_copy copy, uint64_t index, uint64_t n_warps,
                               struct kvs_team warp)
{
    const struct kvs_copy_buffer last = copy.buffers[copy.n_buffers - 1];
    const uint64_t part_bytes = last.offset + last.page_bytes;
    const uint64_t part_chunks = (part_bytes + KVS_COPY_CHUNK_BYTES - 1) / KVS_COPY_CHUNK_BYTES;
    const uint64_t run_chunks = (copy.n_moves * part_chunks + n_warps - 1) / n_warps;
    uint64_t start = index * run_chunks % part_chunks * KVS_COPY_CHUNK_BYTES;
    uint64_t end = start + run_chunks * KVS_COPY_CHUNK_BYTES; /* from the start of move i's part */

    for (uint64_t i = index * run_chunks / part_chunks; i < copy.n_moves; i++) {
        kvs_copy_range(copy, kvs_copy_get_move(copy, (uint32_t)i), start,
                       end < part_bytes ? end : part_bytes, warp);
        if (end <= part_chunks * KVS_COPY_CHUNK_BYTES)
            return;
        start = 0;
        end -= part_chunks * KVS_COPY_CHUNK_BYTES;
    }
}

/* Copy what falls to team number `index` of n_teams. Its last warp may be short of threads. */
KVS_PORTABLE void kvs_copy_pages(struct kvs_copy copy, uint32_t index, uint32_t n_teams,
                                 struct kvs_team team)
{
    const uint32_t team_warps = (team.n_threads - 1) / KVS_COPY_WARP_THREADS + 1;
    const uint32_t own_warp = team.thread / KVS_COPY_WARP_THREADS;
    struct kvs_team warp = {team.thread % KVS_COPY_WARP_THREADS, KVS_COPY_WARP_THREADS};

    if (own_warp == team_warps - 1)
        warp.n_threads = team.n_threads - own_warp * KVS_COPY_WARP_THREADS;
    kvs_copy_run(copy, (uint64_t)index * team_warps + own_warp, (uint64_t)n_teams * team_warps,
                 warp);
}

#endif
