/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/server/releases.h"

#include <stdlib.h>

#include "src/base/error.h"
#include "src/store/index/finishing.h"

#define MAX_KEYS    (1U << 20)
#define MAX_HELD_UP 64U /* sequences behind one whose writer is slow */

struct kvs_released_key {
    uint64_t word;
    uint32_t n_uses; /* that the disk must have followed first, modulo 2^32 */
    uint32_t flags;
};

enum kvshm_status kvs_releases_open(struct kvshm_store_server *server)
{
    if (server->has_disk &&
        !(server->releases.keys = calloc(MAX_KEYS, sizeof(struct kvs_released_key))))
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    return KVSHM_OK;
}

void kvs_releases_close(struct kvshm_store_server *server)
{
    free(server->releases.keys);
}

static void pass_on_first(struct kvshm_store_server *server)
{
    struct kvs_releases *releases = &server->releases;
    const struct kvs_released_key *key = &releases->keys[releases->first];

    kvs_tier_release(&server->disk.tier, key->word, key->flags);
    releases->n_sequences -= (key->flags & KVS_RELEASE_ENDS) != 0;
    /* Starting over when it is empty leaves most of its pages untouched. */
    releases->first = --releases->n_keys ? (releases->first + 1) % MAX_KEYS : 0;
}

void kvs_releases_add(struct kvshm_store_server *server, uint64_t key_word, uint32_t flags)
{
    struct kvs_releases *releases = &server->releases;

    if (!server->has_disk)
        return;
    if (releases->n_keys == MAX_KEYS)
        pass_on_first(server);
    releases->keys[(releases->first + releases->n_keys++) % MAX_KEYS] =
        (struct kvs_released_key){key_word, (uint32_t)server->writes.n_added, flags};
    releases->n_sequences += (flags & KVS_RELEASE_ENDS) != 0;
}

static bool is_on_its_way(const struct kvshm_store_server *server, uint64_t key_word)
{
    uint32_t id = kvs_tier_find_word(&server->memory, key_word);

    return id && !kvs_tier_find_word(&server->disk.tier, key_word) &&
           (kvs_tier_state(&server->memory, id) == KVS_OBJECT_RESERVED ||
            (server->store.memory.records[id].copies & KVS_COPY_TO_DISK));
}

void kvs_releases_pass_on(struct kvshm_store_server *server)
{
    struct kvs_releases *releases = &server->releases;

    while (releases->n_keys) {
        const struct kvs_released_key *key = &releases->keys[releases->first];

        if ((int32_t)(key->n_uses - (uint32_t)server->writes.n_taken) > 0 ||
            (releases->n_sequences <= MAX_HELD_UP && is_on_its_way(server, key->word)))
            return;
        pass_on_first(server);
    }
}
