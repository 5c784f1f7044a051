/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The format of a store's shared memory. It has two files:
 *
 *   /dev/shm/kvshm-store.NAME    header | client 0 | client 1 | ...
 *   DIR/kvshm-store-kv.NAME      instance | the memory's index | the disk's index || KV
 *
 * A group's private store has one client, no disk and no KV, since each rank has its own. All the
 * rest is in one anonymous segment, and its leader is both the server and the client.
 *
 * Any process may die or stop between two stores, so nobody takes a lock that another would wait
 * for. These rules do instead, and tests/store/store.pml is a model of them:
 *
 *   1. Only the server writes the indexes. Clients read them, and send it commands.
 *   2. An object's bytes are written only while it is reserved, and only by its owner. It becomes
 *      ready when the owner commits it, and then never changes.
 *   3. Readers pin nothing. A reader notes an object's version, copies its bytes, and uses them
 * only if the version is still the same. The server changes the version before it gives the bytes
 *      to another object.
 *   4. A reservation ends only by its owner's command, or once the kernel says that no process
 *      holds the owner's lease, and that no dead holder's GPU can write (src/store/lease.h).
 *   5. A new server trusts only the records' keys, places, owners and versions, and the rings. It
 *      derives all else, and executes the commands from each ring's `tail` again. Each command has
 *      the same effect when it is repeated.
 */
#ifndef KVS_STORE_FORMAT_H
#define KVS_STORE_FORMAT_H

#include <stdalign.h>

#include "shm/wakeup.h"
#include "src/cache/pool/key.h"

#define KVS_STORE_MAGIC  UINT64_C(0x65726f747373766b) /* "kvsstore" */
#define KVS_STORE_FORMAT 2U

#define KVS_STORE_CLIENTS    64U
#define KVS_STORE_COMMANDS   4096U /* in a client's ring */
#define KVS_STORE_FETCH_TAGS 256U
#define KVS_STORE_CHANGES    16384U
#define KVS_STORE_PATH_BYTES 1024U
#define KVS_STORE_TEXT_BYTES 512U

/* Objects start at multiples of this, in memory and on disk, so that direct I/O needs no copy. */
#define KVS_STORE_UNIT_BYTES 4096U
#define KVS_STORE_MAX_BYTES  ((uint64_t)UINT32_MAX * KVS_STORE_UNIT_BYTES) /* in a tier: 16 TiB */

/* A server whose heartbeat is older than this counts as stopped. */
#define KVS_STORE_PATIENCE_NS (500 * KVS_MS)

/* Offsets in the first file that serve as byte-range locks. Client c's lease is byte c. */
#define KVS_STORE_LOCK_SERVER     KVS_STORE_CLIENTS
#define KVS_STORE_LOCK_DEVICES(c) (KVS_STORE_CLIENTS + 1 + (c)) /* see src/store/lease.h */

/* The sizes of one tier. */
struct kvs_tier_shape {
    uint32_t n_units;
    uint32_t n_records; /* with record 0, which stands for none; zero if there is no such tier */
};

/* Written once, before `magic`. Readers use only a copy that they have checked. */
struct kvs_store_shape {
    struct kvs_tier_shape memory;
    struct kvs_tier_shape disk;
    uint32_t n_clients;
    uint32_t unit_bytes; /* KVS_STORE_UNIT_BYTES; or 1 in a private store, which counts blocks */
    uint64_t page_bytes; /* the KV starts at a multiple of this */
};

/* Statistics. Only the server writes them, and nothing in the protocol depends on them. */
struct kvs_tier_totals {
    _Atomic uint64_t writes;
    _Atomic uint64_t reads;
    _Atomic uint64_t dropped_writes;
    _Atomic uint64_t corrupt_objects;
    _Atomic uint64_t errors;
};

/*
 * The holder of KVS_STORE_LOCK_SERVER writes this, and `magic` announces what precedes the
 * heartbeat. Any client signals the wakeup. `disk_dir` and `warning` may be seen half written, so a
 * reader never goes past their size.
 */
struct kvs_store_header {
    _Atomic uint64_t magic;
    uint32_t format;
    uint32_t unused;
    uint64_t instance; /* tells this store from an earlier one of its name, and seeds its hashes */
    struct kvs_store_shape shape;
    char memory_dir[KVS_STORE_PATH_BYTES];

    alignas(64) _Atomic uint64_t heartbeat_ns; /* zero once a server has closed */
    _Atomic uint32_t is_polling; /* the server looks at the rings soon, even if nobody wakes it */
    _Atomic uint32_t has_remote;
    _Atomic uint32_t remote_is_up;

    alignas(64) struct kvs_wakeup wakeup;

    alignas(64) _Atomic int32_t server_pid;
    _Atomic uint32_t server_starts;
    _Atomic uint64_t queued_objects;
    struct kvs_tier_totals memory;
    struct kvs_tier_totals disk;
    struct kvs_tier_totals remote;
    char disk_dir[KVS_STORE_PATH_BYTES];
    char warning[KVS_STORE_TEXT_BYTES];
};

enum kvs_command_op {
    KVS_COMMAND_RESERVE = 1, /* room for a key; the answer is its receipt, or zero for none */
    KVS_COMMAND_COMMIT = 2,  /* the words are receipts of objects that are now whole */
    KVS_COMMAND_ABORT = 3,   /* or that never will be */
    KVS_COMMAND_TOUCH = 4,   /* the words are the first words of keys that were used */
    KVS_COMMAND_FETCH = 5,   /* bring a key into memory, from the disk or the remote */
    KVS_COMMAND_AUDIT = 6,   /* the answer is a status, and its message is in `warning` */
    /* As a touch, for all keys of a sequence that has finished, the last one first. */
    KVS_COMMAND_RELEASE = 7,
};

/* Bits of a release's tag. */
#define KVS_RELEASE_OUTPUT 0x1U /* the keys are of the sequence's output */
#define KVS_RELEASE_ENDS   0x2U /* every word in the command ends a sequence */
#define KVS_RELEASE_NO_KEY 0x4U /* the word stands for no key; only the server uses this */

#define KVS_COMMAND_WORDS 6U

/* What an object is called, and how large it is. */
struct kvs_object_name {
    struct kvs_key key;
    uint32_t bytes;
    uint32_t label; /* see kvs_space_label() */
};

/*
 * The client writes a command, with `answer` zero, and announces it with `head`. The server copies
 * and checks it, writes `answer`, and announces that with `tail`.
 */
struct kvs_command {
    union {
        struct kvs_object_name name;
        uint64_t words[KVS_COMMAND_WORDS];
    };
    uint16_t op;
    uint16_t n_words;
    uint32_t tag; /* of a fetch: which of `fetching` counts it; or KVS_RELEASE_* */
    _Atomic uint64_t answer;
};

/* `lease` once its holders are gone, until the server has taken back what they had reserved. */
#define KVS_LEASE_ENDED UINT64_MAX

/*
 * A client's ring. The counters go on from one client to the next. `lease` is written under the
 * exclusive lock of the client's byte.
 */
struct kvs_store_client {
    _Atomic uint64_t lease; /* zero while the ring is unused */
    _Atomic uint64_t head;  /* the commands ever sent */

    alignas(64) _Atomic uint64_t tail; /* the commands ever executed */
    /* The fetches under way with each tag. One is counted before `tail` passes its command. */
    alignas(64) _Atomic uint32_t fetching[KVS_STORE_FETCH_TAGS];
    alignas(64) struct kvs_wakeup wakeup;

    alignas(64) struct kvs_command commands[KVS_STORE_COMMANDS];
};

/* The two low bits of a version. It goes up by one at a commit, and never goes back. */
enum kvs_object_state {
    KVS_OBJECT_FREE = 0,
    KVS_OBJECT_RESERVED = 1,
    KVS_OBJECT_READY = 2,
    KVS_OBJECT_STATES = 4
};

/* Bits of a record's `copies`, which say how far an object in memory has got in the lower tiers. */
#define KVS_COPY_TO_DISK   0x1U /* it is queued or being written */
#define KVS_COPY_TO_REMOTE 0x2U
#define KVS_COPY_ON_REMOTE 0x4U /* it was there when the server last knew */

/* For a record's owner: the server is filling it. */
#define KVS_OWNER_SERVER UINT16_MAX

/*
 * One object. `version` is a sequence lock over `name`, `first_unit` and `owner`: the server writes
 * them only while the record is free, and then stores the version with release order.
 */
struct kvs_record {
    struct kvs_object_name name;
    uint32_t first_unit;
    _Atomic uint32_t version;
    _Atomic uint32_t next; /* in its hash chain */
    uint16_t owner;        /* the client that has reserved it */
    _Atomic uint16_t copies;
    uint64_t used_at; /* orders the objects by their last use */
};

/*
 * The start of a tier's index. The heads of the hash chains follow, then the records, and then what
 * the eviction policy has learned. A reader
 * that walks a chain while it changes can miss an object, but cannot find a wrong one.
 *
 * `changes` is a ring of the records that have become ready or ceased to be, for the readers of KV
 * events. It only says where to look. A reader that it has overtaken looks at all records.
 */
struct kvs_index_head {
    _Atomic uint32_t n_touched; /* the records from this one on have never been used */
    _Atomic uint32_t n_ready;
    _Atomic uint32_t n_reserved;
    _Atomic uint32_t used_units;
    _Atomic uint64_t evictions;
    _Atomic uint64_t n_changes;
    alignas(64) _Atomic uint32_t changes[KVS_STORE_CHANGES];
};

_Static_assert(sizeof(struct kvs_store_header) == 2944, "format");
_Static_assert(sizeof(struct kvs_command) == 64 && sizeof(struct kvs_record) == 64, "format");
_Static_assert(sizeof(struct kvs_store_client) == 1216 + 64 * KVS_STORE_COMMANDS, "format");
_Static_assert(sizeof(struct kvs_index_head) == 64 + 4 * KVS_STORE_CHANGES, "format");

#endif
