/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A worker group on several hosts. Each host has one relay, and a segment with a part for every
 * rank.
 *
 * Host 0 has the leader. Its relay, the "hub", stands in for all other hosts' ranks: it holds their
 * liveness locks, and copies into their parts what they write on their own hosts. On each other
 * host the relay stands in for the leader in the same way, in a segment without a cache. So neither
 * the leader nor a rank knows of hosts, and every field still has one writer. If a relay dies, its
 * locks go with it, so it looks as if the processes that it stood in for had died.
 *
 * A frame cannot change while the hub sends it, since its ring entry is not reused before every
 * rank has finished the step, and the remote ranks have yet to get it. Likewise a reply cannot
 * change while it is sent, since the leader must get it before the rank can have another step in
 * that ring entry.
 */
#ifndef KVS_RELAY_RELAY_H
#define KVS_RELAY_RELAY_H

#include <signal.h>

#include "shm/segment.h"
#include "src/relay/wire.h"

/* Carries whole messages in order between host 0 and each other. Neither call may block. */
struct kvs_host_link {
    enum kvshm_status (*send)(void *context, uint32_t host, const void *data, size_t bytes);
    /* KVSHM_WAIT if nothing has come from that host. The message lasts until the next call. */
    enum kvshm_status (*receive)(void *context, uint32_t host, struct kvs_reader *message);
    void *context;
};

struct kvs_relay_opts {
    struct kvs_host_link link;
    struct kvs_name name; /* of this host's segment */
    uint32_t host;
    uint32_t n_hosts;
    uint32_t host_ranks; /* the number of ranks on each host */
    uint32_t link_ms;    /* a host that is silent for this long is cut off */
    const char (*host_names)[KVS_HOST_BYTES];
    const volatile sig_atomic_t *stop;
};

/*
 * Relay until the worker group has closed. KVSHM_CLOSED: this relay or another was told to stop.
 * After any other failure, the message names the host at fault.
 */
enum kvshm_status kvs_relay_run(const struct kvs_relay_opts *opts);

#endif
