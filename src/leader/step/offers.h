/* SPDX-License-Identifier: Apache-2.0 */
/* Offering a sequence's blocks to the store and to the connector, to be saved. */
#ifndef KVS_LEADER_STEP_OFFERS_H
#define KVS_LEADER_STEP_OFFERS_H

#include "src/leader/step/steps.h"

/* Offer the blocks that committed steps have filled and keyed since the sequence's last offer. */
void kvs_offer_saves(struct kvs_steps *steps, kvshm_seq handle);

#endif
