/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The two kernels. Each thread block is a team: see packet.h and copy.h. The tests compile this
 * file as C too, and run it on CPU threads.
 */
#include "workers/device/copy.h"
#include "workers/device/gather.h"

#ifdef __cplusplus
extern "C" {
#endif

__global__ void kvs_apply(const struct kvs_packet *packet, struct kvs_arrays arrays)
{
    struct kvs_packet_item item = kvs_packet_get_item(packet, blockIdx.x);
    struct kvs_team team = {threadIdx.x, blockDim.x};

    kvs_packet_apply_edits(packet, item, arrays, team);
    __syncthreads(); /* a token's cell may have been written by another thread just now */
    kvs_packet_map_items(packet, blockIdx.x, blockIdx.x + 1, arrays, team);
    kvs_gather_item(packet, blockIdx.x, gridDim.x, arrays, team);
}

__global__ void kvs_copy_moves(struct kvs_copy copy)
{
    struct kvs_team team = {threadIdx.x, blockDim.x};

    kvs_copy_pages(copy, blockIdx.x, gridDim.x, team);
}

#ifdef __cplusplus
}
#endif
