/* SPDX-License-Identifier: Apache-2.0 */
/* What the disk's threads run. Their context is the server. */
#ifndef KVS_STORE_SERVER_DISK_IO_H
#define KVS_STORE_SERVER_DISK_IO_H

#include "src/store/server/jobs.h"

extern const struct kvs_job_runner kvs_disk_reader;
extern const struct kvs_job_runner kvs_disk_writer;
extern const struct kvs_job_runner kvs_disk_flusher;

#endif
