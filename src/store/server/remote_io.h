/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the remote's threads run. Their context is the server. Probes have threads of their own, so
 * that a request that the remote has nothing for does not wait behind another's bytes.
 */
#ifndef KVS_STORE_SERVER_REMOTE_IO_H
#define KVS_STORE_SERVER_REMOTE_IO_H

#include "src/store/server/jobs.h"

extern const struct kvs_job_runner kvs_remote_prober;
extern const struct kvs_job_runner kvs_remote_getter;
extern const struct kvs_job_runner kvs_remote_putter;

#endif
