/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A model of recovery (shm/recovery.h), with a leader and two ranks. DEATHS times, any process dies
 * between any two statements and is replaced. No rank may run a step that hits KV which it lacks,
 * no step may commit unless every rank ran it, and the leader must reach COMMITS commits.
 *
 * Each of these flags leaves out one precaution, and must make the search fail:
 *
 *   NO_ADMISSION     a replacement takes steps once it has joined, without being admitted
 *   NO_SECOND_LOOK   a rank does not load the generation again after reading `published`
 *   LATE_DROP        the leader updates `admitted` before it sets `must_drop_cache`
 */
#define DEATHS 3
#define COMMITS 2
#define LEADER 2

/* The header. has_keys: the prefix cache is not empty. step_hits: the newest step reuses it. */
byte published, committed, generation;
byte admitted[2];
bit must_drop_cache, has_keys, step_hits;

/* The ranks' parts, where `joined` is recovery_generation, and the liveness locks. */
byte done[2], joined[2], restarts[2];
bit dead[3];

/* For the assertions alone. */
byte ran[2], n_commits;
bit has_kv[2];

#define GONE(r) (dead[r] || restarts[r] != admitted[r])

active proctype leader() {
    byte counted[2], r; /* counted: each rank's `restarts`, as read after it joined */
    bit recovers;

start:
    {
        do
        :: recovers ->
            generation = generation + 1 + generation % 2;
            joined[0] == generation; joined[1] == generation;
            recovers = 0;
            for (r : 0 .. 1) {
                counted[r] = restarts[r];
                recovers = recovers || joined[r] != generation || dead[r]
            }
            if
            :: recovers
            :: else ->
                for (r : 0 .. 1) {
                    if
#ifdef LATE_DROP
                    :: counted[r] != admitted[r] -> admitted[r] = counted[r]; must_drop_cache = 1
#else
                    :: counted[r] != admitted[r] -> must_drop_cache = 1; admitted[r] = counted[r]
#endif
                    :: else
                    fi
                }
                generation++;
                committed = published;
                if :: must_drop_cache -> has_keys = 0; must_drop_cache = 0 :: else fi
            fi;
            atomic { counted[0] = 0; counted[1] = 0; r = 0 }
        :: !recovers && n_commits < COMMITS ->
            step_hits = has_keys;
            published++;
            if
            :: done[0] >= published && done[1] >= published ->
                atomic {
                    assert(ran[0] == published && ran[1] == published);
                    committed = published; has_keys = 1; n_commits++
                }
            :: GONE(0) || GONE(1) -> recovers = 1
            fi
        :: !recovers && n_commits == COMMITS -> break
        od
    } unless {
        atomic {
            dead[LEADER] -> dead[LEADER] = 0; recovers = 1; counted[0] = 0; counted[1] = 0; r = 0
        }
        goto start
    }
}

proctype rank(byte r) {
    byte own_generation, seen, frozen;
    bit is_replacement;

start:
    {
        if :: is_replacement -> joined[r] = 0; restarts[r]++ :: else fi;
end:    do
        :: atomic {
               generation % 2 && generation != own_generation &&
               (is_replacement || done[r] == published) -> seen = generation
           }
            if :: is_replacement && restarts[r] == admitted[r] -> is_replacement = 0 :: else fi;
            if
            :: is_replacement || done[r] == published ->
                frozen = published;
                if
#ifdef NO_SECOND_LOOK
                :: true ->
#else
                :: generation == seen ->
#endif
                    own_generation = seen; done[r] = frozen; joined[r] = seen
                :: else
                fi
            :: else
            fi;
            atomic { seen = 0; frozen = 0 }
#ifdef NO_ADMISSION
        :: is_replacement && own_generation -> is_replacement = 0
#else
        :: is_replacement && restarts[r] == admitted[r] -> is_replacement = 0
#endif
        :: !is_replacement && published > done[r] ->
            atomic { assert(!step_hits || has_kv[r]); has_kv[r] = 1; ran[r] = done[r] + 1 }
            done[r]++
        od
    } unless {
        atomic {
            dead[r] -> has_kv[r] = 0; own_generation = 0; seen = 0; frozen = 0;
            is_replacement = 1; dead[r] = 0
        }
        goto start
    }
}

init {
    byte n;

    atomic { run rank(0); run rank(1) }
    for (n : 1 .. DEATHS) {
        if :: dead[0] = 1 :: dead[1] = 1 :: dead[LEADER] = 1 fi
    }
}
