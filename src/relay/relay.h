/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A group on several hosts. Each has a segment with a part for every rank, and one relay.
 *
 * Host 0 has the leader. Its relay, the hub, stands in for all other hosts' ranks: it holds their
 * locks, and writes into their parts what they have written into their own. On each other host the
 * relay stands in for the leader in the same way, in a segment without a cache. So neither the
 * leader nor a rank knows of hosts, and a relay's end looks like that of those it stood in for.
 *
 * A frame or a reply is safe to read while it is sent: its slot is not reused before all ranks are
 * done with it, and the far ones are not before they have got it.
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
    uint32_t host_ranks; /* on each */
    uint32_t link_ms;    /* a host that is silent for this long is cut off */
    const char (*host_names)[KVS_HOST_BYTES];
    const volatile sig_atomic_t *stop;
};

/*
 * Relay until the group has closed. KVSHM_CLOSED: this relay or another was told to stop.
 * Otherwise the message names the host at fault.
 */
enum kvshm_status kvs_relay_run(const struct kvs_relay_opts *opts);

#endif
