/* SPDX-License-Identifier: Apache-2.0 */
/*
 * For scripts/fuzz: a remote's replies, through hiredis and the client. The first byte selects the
 * URL. The rest is split at each '\f', and each part is all that one connection receives.
 *
 * The linker replaces the client's only way to connect, so no address in a reply is ever used.
 */
#include <hiredis.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "src/base/clock.h"
#include "src/store/remote/remote.h"

enum {
    N_ITEMS = 3,
    MAX_CONNECTIONS = 32,
    MAX_PART_BYTES = 100000, /* a socket takes that much without a reader */
};

/* Item 0 is the object of tests/store/remote-format-1.value, and no other value is whole. */
static const char object[] = "the bytes of a page of KV";

static const uint8_t *input, *input_end;
static int peers[MAX_CONNECTIONS], n_peers;
static uint64_t now_ns;

int __real_clock_gettime(clockid_t id, struct timespec *now);

int __wrap_clock_gettime(clockid_t id, struct timespec *now)
{
    if (id != CLOCK_MONOTONIC || !now_ns)
        return __real_clock_gettime(id, now);
    *now = kvs_timespec(now_ns);
    return 0;
}

redisContext *__wrap_redisConnectNonBlock(const char *host, int port)
{
    const uint8_t *end = memchr(input, '\f', (size_t)(input_end - input));
    size_t bytes = (size_t)((end ? end : input_end) - input);
    redisContext *connection;
    int pair[2];

    if (!*host || port < 1 || port > UINT16_MAX)
        abort();
    if (n_peers == MAX_CONNECTIONS || bytes > MAX_PART_BYTES)
        return NULL;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) != 0 ||
        write(pair[1], input, bytes) != (ssize_t)bytes)
        abort();
    shutdown(pair[1], SHUT_WR);
    peers[n_peers++] = pair[1];
    input = end ? end + 1 : input_end;
    connection = redisConnectFd(pair[0]);
    connection->flags &= ~REDIS_BLOCK;
    return connection;
}

static void check(void (*call)(struct kvs_remote_link *, struct kvs_remote_item *, uint32_t),
                  struct kvs_remote_link *link)
{
    static const char untouched[sizeof(object)];
    uint8_t keys[N_ITEMS][KVSHM_KEY_BYTES];
    char data[N_ITEMS][sizeof(object)] = {0};
    struct kvs_remote_item items[N_ITEMS];

    for (int i = 0; i < N_ITEMS; i++) {
        for (int at = 0; at < KVSHM_KEY_BYTES; at++)
            keys[i][at] = (uint8_t)(i * 31 + at * 7);
        items[i] =
            (struct kvs_remote_item){keys[i], data[i], sizeof(object) - 1, KVS_REMOTE_FAILED + 1};
    }
    call(link, items, N_ITEMS);
    for (int i = 0; i < N_ITEMS; i++) {
        bool hit = call == kvs_remote_get && items[i].outcome == KVS_REMOTE_DONE;

        if (items[i].outcome > KVS_REMOTE_FAILED || (hit && i != 0) ||
            memcmp(data[i], hit ? object : untouched, sizeof(object)) != 0)
            abort();
    }
    now_ns += 600 * KVS_MS;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    static const char *const urls[] = {"redis://a", "redis://a,b", "redis://u@a,[::1]:2/1"};
    struct kvs_remote_link *link;
    struct kvs_remote *remote;

    if (bytes == 0)
        return 0;
    input = data + 1;
    input_end = data + bytes;
    now_ns = KVS_S;
    if (kvs_remote_open(urls[data[0] % 3], &remote) || !(link = kvs_remote_link_open(remote)))
        abort();
    check(kvs_remote_get, link);
    check(kvs_remote_put, link);
    check(kvs_remote_probe, link);
    check(kvs_remote_get, link);
    kvs_remote_link_close(link);
    kvs_remote_close(remote);
    while (n_peers > 0)
        close(peers[--n_peers]);
    now_ns = 0;
    return 0;
}
