/* SPDX-License-Identifier: Apache-2.0 */
/* Turns a frame into a packet, reading the ids from the frame's tables. */
#ifndef KVS_WORKERS_DEVICE_PACKER_H
#define KVS_WORKERS_DEVICE_PACKER_H

#include "shm/layout.h"
#include "workers/device/packet.h"

#define KVS_NO_GROUP UINT8_MAX

struct kvs_packer {
    const struct kvs_shape *shape;
    /* The cache groups of this rank's stage. A packet has only those, and numbers them from 0. */
    uint32_t n_groups;
    struct kvs_packet_group groups[KVSHM_MAX_GROUPS];
    uint8_t pool_groups[KVSHM_MAX_GROUPS]; /* for each of them, its number in the pool */
    uint8_t own_groups[KVSHM_MAX_GROUPS];  /* the inverse; KVS_NO_GROUP for another stage's */
    uint32_t copies_cell; /* where the lists of blocks to copy and to clear begin */
    uint32_t clears_cell;
    uint32_t n_cells;
    uint32_t max_ids;        /* that the tables of a packet can have */
    uint32_t *edit_of_row;   /* KVS_NO_EDIT between packets */
    struct kvs_edit *chosen; /* the edits of a full upload, or those of this stage's groups */
};

struct kvs_packed {
    size_t bytes;
    uint32_t n_items;
};

enum kvshm_status kvs_packer_open(struct kvs_packer *packer, const struct kvs_shape *shape,
                                  uint32_t rank, uint32_t stage);
void kvs_packer_close(struct kvs_packer *packer);

/* The largest packet: every stored cell of every table, full lists, and a full batch. */
size_t kvs_packer_max_bytes(const struct kvs_packer *packer);

/* Make a packet that has no edits, and whose items can follow. */
void kvs_packer_begin(const struct kvs_packer *packer, struct kvs_packet *packet);

/*
 * The frame has passed kvs_frame_check(). With `whole`, every row is sent in place of its edits.
 * KVSHM_CORRUPT: a table holds an id beyond its cache group's blocks.
 */
enum kvshm_status kvs_packer_pack(struct kvs_packer *packer, const struct kvs_frame *frame,
                                  bool whole, struct kvs_packet *packet, struct kvs_packed *packed);

#endif
