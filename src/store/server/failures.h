/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Counting and telling of the tiers' failures. A remote that does not answer counts as down, so
 * that no request waits for it, until it answers the probe that the server sends each second.
 */
#ifndef KVS_STORE_SERVER_FAILURES_H
#define KVS_STORE_SERVER_FAILURES_H

#include "src/store/server/server.h"

/* Put the thread's error message into the header, and tell the operator at most once in 10 s. */
void kvs_failures_warn(struct kvshm_store_server *server);

/* Take note of a job's outcome. Returns true if it was the server's own probe, and has freed it. */
bool kvs_failures_note_job(struct kvshm_store_server *server, struct kvs_job *job);

/* Send that probe if it is due. */
void kvs_failures_probe_remote(struct kvshm_store_server *server, uint64_t now_ns);

#endif
