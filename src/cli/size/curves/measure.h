/* SPDX-License-Identifier: Apache-2.0 */
/* Measuring the hits of every eviction policy at one pool size. */
#ifndef KVS_CLI_SIZE_CURVES_MEASURE_H
#define KVS_CLI_SIZE_CURVES_MEASURE_H

#include <kvshm/kvshm.h>

#include "src/cli/size/curves/curves.h"
#include "src/cli/size/curves/prompts.h"

/* Fill in the point, whose n_blocks is set. Fails if, for example, /dev/shm is too small for it. */
enum kvshm_status measure_point(const struct prompts *prompts, struct point *point);

#endif
