/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Inspect a worker group, live or dead, from any process of the same user: kvshm_inspector_open(3).
 * A member can use this too, to learn of deaths and stalls while it waits for something else.
 */
#ifndef KVSHM_INSPECT_H
#define KVSHM_INSPECT_H

#include <kvshm/store.h>
#include <kvshm/types.h>

#ifdef __cplusplus
extern "C" {
#endif

struct kvshm_inspector;

/* Visit the name of each worker group on this host, live or dead, in no order. */
enum kvshm_status kvshm_group_list(void (*visit)(void *context, const char *name), void *context);

/*
 * Remove a dead group's shared memory.
 * KVSHM_BUSY: a member is alive. KVSHM_STALE: there is no such group.
 */
enum kvshm_status kvshm_group_remove(const char *name);

/*
 * Ask the group's launcher to end its leader and start a successor. Does not wait for either.
 * KVSHM_INVALID: the group has no launcher that can restart its leader.
 * KVSHM_WAIT: the group is starting, or in a restart.
 */
enum kvshm_status kvshm_group_hand_over(const char *name);

/* KVSHM_STALE: there is no such group. KVSHM_WAIT: its leader has not set it up. */
enum kvshm_status kvshm_inspector_open(const char *name, struct kvshm_inspector **inspector);

/* Accepts NULL. */
void kvshm_inspector_close(struct kvshm_inspector *inspector);

/*
 * Returns KVSHM_OK, KVSHM_PEER_DEAD, KVSHM_STALLED or KVSHM_CLOSED, and never waits. *culprit, if
 * it is not NULL, is set to the dead or stalled rank, or to KVSHM_THE_LEADER. If a rank and the
 * leader are both dead, it is the rank. A leader that has handed the group over does not count as
 * dead.
 */
enum kvshm_status kvshm_inspector_health(struct kvshm_inspector *inspector, int32_t *culprit);

/*
 * A descriptor to poll, which the inspector owns. It is readable whenever the health may have
 * changed, until kvshm_inspector_health() is called.
 */
enum kvshm_status kvshm_inspector_fd(struct kvshm_inspector *inspector, int *fd);

/* ---- Showing an engine's own workers as ranks: kvshm_beacon_open(3) ---- */

struct kvshm_beacon;

/*
 * Show this process as `rank`, which is below the leader's n_beacons. Never waits.
 * KVSHM_WAIT: the group has no live leader. KVSHM_BUSY: a process is or was that rank.
 */
enum kvshm_status kvshm_beacon_open(const char *name, uint32_t rank, struct kvshm_beacon **beacon);

/* Accepts NULL. */
void kvshm_beacon_close(struct kvshm_beacon *beacon);

/*
 * The worker begins a phase of that step, with a name of up to 31 bytes. All workers must go
 * through the same phases, since a stall is blamed on the one that has gone through the fewest.
 */
enum kvshm_status kvshm_beacon_enter(struct kvshm_beacon *beacon, uint64_t step, const char *phase);

/* The worker is idle, and has finished the steps up to `done`. */
enum kvshm_status kvshm_beacon_leave(struct kvshm_beacon *beacon, uint64_t done);

enum kvshm_beat {
    KVSHM_BEAT_PLAIN = 0,
    KVSHM_BEAT_WAITS = 1, /* it waits for other workers, so those in the same phase are to blame */
    KVSHM_BEAT_BUSY = 2,  /* with work outside the steps, which may take any time */
};

/*
 * Show that the process runs, and what its worker is doing. This call is optional, and is for a
 * second thread. Once it has been made, the rank stalls unless it is repeated within stall_ms.
 */
enum kvshm_status kvshm_beacon_beat(struct kvshm_beacon *beacon, enum kvshm_beat beat);

/* ---- Reports. Their texts are printable UTF-8, and they have no tokens and no keys. ---- */

struct kvshm_rank_report {
    /*
     * "absent", "starting", "idle", "running", "listening", "detached", or the text that the rank
     * gave to kvshm_worker_declare(). For a beacon, see kvshm_beacon_open(3).
     */
    const char *phase;
    const char *failure; /* the error text of failed_step */
    uint64_t step;       /* the last step that it has taken */
    uint64_t done;
    uint64_t failed_step; /* the last step that it failed, or zero */
    uint64_t age_ms;      /* how long it has been in its phase */
    uint32_t pid;         /* in its own pid namespace */
    uint32_t is_alive;
    uint32_t restarts;
    uint32_t gpu_node; /* these three are NUMA nodes, as the kernel gave them, or KVSHM_NO_NODE */
    uint32_t staging_node;
    uint32_t tier_node;
    const char *cpus;    /* its CPU affinity after attaching, such as "8-15" */
    const char *warning; /* about its NUMA placement, or "" */
    const char *host;    /* "" for a rank on this host */
    uint64_t unused[8];
};

/* A cache group. */
struct kvshm_group_report {
    const char *kind;
    uint32_t flags; /* KVSHM_GROUP_* */
    uint32_t span_tokens;
    uint32_t block_tokens; /* over all its cp_ranks */
    uint32_t row_width;
};

/* A sequence's row in one cache group. */
struct kvshm_row_report {
    const int32_t *blocks;
    uint64_t request_id;
    uint64_t step; /* the step that admitted it */
    uint32_t row;
    uint32_t group;
    uint32_t state;         /* enum kvshm_seq_state */
    uint32_t prompt_tokens; /* these two as of that step */
    uint32_t hit_tokens;
    uint32_t n_blocks;
};

struct kvshm_block_report {
    uint64_t written_step; /* if it has a key: its KV is there once this step has committed */
    uint64_t released_at;  /* orders the blocks by their last release */
    uint32_t holds;        /* its reference count */
    uint32_t pins;  /* how many of the holds are by copies, transfers or a pin, not by rows */
    uint32_t group; /* if it has a key */
    uint32_t has_key;
};

/* The blocks that were sampled from one stretch of the pool. */
struct kvshm_map_cell {
    uint32_t active;
    uint32_t cached;
    uint32_t empty;
};

struct kvshm_finding {
    const char *invariant; /* its name, in one word */
    const char *text;      /* the first violation that was found */
};

/* The times that are longer than the previous bucket's bound, up to and including this one's. */
struct kvshm_bucket {
    uint64_t bound_ns;
    uint64_t count;
};

/*
 * The bounds rise, the last is UINT64_MAX, and the counts add up without overflow. It has no
 * buckets if the report has no pool, or is from a dump of release 0.1.
 */
struct kvshm_histogram {
    struct kvshm_bucket *buckets;
    uint64_t sum_ns;
    uint32_t n_buckets;
    uint32_t unused;
};

#define KVSHM_REPORT_MAP   0x1U /* sample the pool */
#define KVSHM_REPORT_WHOLE 0x2U /* copy the cache, for its rows, its blocks and an audit */

struct kvshm_report {
    const char *name;
    const char *version;  /* of the library that made the report */
    const char *trouble;  /* why `health` is not KVSHM_OK, or "" */
    const char *eviction; /* "" until the pool is reserved */
    uint64_t time_ms;     /* since the Unix epoch */
    uint64_t shm_bytes;
    uint32_t format; /* of the segment */
    uint32_t flags;  /* KVSHM_REPORT_* */
    uint32_t health; /* enum kvshm_status, as from kvshm_inspector_health() */
    uint32_t leader_pid;
    uint32_t leader_is_alive;
    uint32_t leader_restarts;
    uint32_t stall_ms;
    uint32_t recovery_ms;
    uint64_t published;
    uint64_t committed;
    const char *warning; /* about the segment's NUMA placement, or "" */
    uint32_t node;       /* the NUMA node of most of its pages, or KVSHM_NO_NODE */
    /* The leader and the pool are on another host, and leader_pid is the relay's. */
    uint32_t is_relayed;

    /* Until the pool is reserved, the fields about it are zero. */
    struct kvshm_pool_info *pool;
    uint64_t epoch;
    uint64_t evictions;
    uint64_t admissions; /* these three count each sequence once */
    uint64_t prompt_tokens;
    uint64_t hit_tokens;
    uint64_t readmissions; /* as after a preemption */
    uint64_t loaded_tokens;
    uint64_t saved_blocks;
    uint64_t pauses;
    uint32_t active_blocks; /* these three add up to pool->n_blocks - 1 */
    uint32_t cached_blocks;
    uint32_t empty_blocks;
    uint32_t pinned_blocks; /* among the active */
    uint32_t min_free_blocks;
    uint32_t host_blocks;
    uint32_t used_rows;
    uint32_t open_transfers;

    /* The lengths of the arrays below. */
    uint32_t n_ranks;
    uint32_t n_groups;
    uint32_t n_cells;
    uint32_t n_rows;
    uint32_t n_blocks;
    uint32_t n_findings;
    struct kvshm_rank_report *ranks;
    struct kvshm_group_report *groups;
    struct kvshm_map_cell *map;        /* in the order of the blocks' ids */
    struct kvshm_row_report *rows;     /* by row, and then by group */
    struct kvshm_block_report *blocks; /* by id, from the null block on */
    struct kvshm_finding *findings;

    const char *model_id; /* "" if no member has stated one */
    const char *awaited;  /* why a healthy group is not ready, or "" */
    uint32_t is_ready;    /* it has its leader, its pool and all its ranks, and can run a step */
    int32_t culprit;      /* who causes `trouble`: a rank, KVSHM_THE_LEADER or KVSHM_NOBODY */

    uint64_t generated_tokens;
    uint64_t preemptions;
    uint64_t waiting_seqs;   /* neither running nor ended: new ones, and preempted ones */
    uint64_t waiting_tokens; /* of those sequences */
    /*
     * From a step's publication, or from the end of the previous one if that is later, to its end.
     * That is its commit, or kvshm_step_ran() if the leader commits early.
     */
    struct kvshm_histogram step_time;
    struct kvshm_histogram first_token_time; /* from a sequence's creation to its first output */

    /* The group's use of a shared store or of host_blocks. */
    const char *store_name;    /* of a shared store, or "" */
    const char *store_trouble; /* why the group cannot use it now, or "" */
    uint64_t dropped_saves;    /* blocks that were not saved, because the store was slow or gone */
    uint64_t fetches;          /* times that a sequence has waited for the disk or the remote */
    uint64_t late_fetches;     /* those of them that were given up */
    /*
     * NULL if there is no store, or it cannot be read. A shared store's figures cover all its
     * clients. host_blocks has only `memory`, in which an object is a block over all ranks.
     */
    struct kvshm_store_report *store;

    const char **request_names; /* for each of `rows`: its sequence's request_name, or "" */
    uint32_t n_request_names;   /* n_rows, or zero in a dump of release 0.1 */
};

/*
 * Without KVSHM_REPORT_WHOLE, this neither waits nor delays the leader, and the figures can be from
 * slightly different moments. With it, a busy leader is asked to pause, for 50 ms at most.
 */
enum kvshm_status kvshm_inspector_report(struct kvshm_inspector *inspector, uint32_t flags,
                                         uint32_t timeout_ms, const struct kvshm_report **report);

/* Write a dump: the file is replaced whole or not at all. */
enum kvshm_status kvshm_report_save(const struct kvshm_report *report, const char *path);

/* KVSHM_CORRUPT: the file is not a dump, is damaged, or has a later format. */
enum kvshm_status kvshm_report_load(const char *path, const struct kvshm_report **report);

/* Accepts NULL. */
void kvshm_report_free(const struct kvshm_report *report);

#ifdef __cplusplus
}
#endif
#endif
