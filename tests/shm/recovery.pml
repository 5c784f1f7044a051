/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Recovery (shm/recovery.h), with a leader and two ranks. There are DEATHS deaths, of anyone and between
 * any two statements, and each is followed by a successor. No rank may run a step that hits KV
 * which it lacks, no step may commit that a rank did not run, and the group must go on to the end.
 *
 * Each of these leaves out one precaution, and must fail: NO_ADMISSION, NO_SECOND_LOOK, LATE_VOID.
 */
#define DEATHS 3
#define COMMITS 2
#define LEADER 2

byte published, committed, era;
byte admitted[2];
bit is_void, has_keys, step_hits;

byte done[2], joined[2], restarts[2];
bit dead[3];

/* For the assertions alone. */
byte ran[2], n_commits;
bit has_kv[2];

#define GONE(r) (dead[r] || restarts[r] != admitted[r])

active proctype leader() {
    byte roll[2], r;
    bit recovers;

start:
    {
        do
        :: recovers ->
            era = era + 1 + era % 2;
            joined[0] == era; joined[1] == era;
            recovers = 0;
            for (r : 0 .. 1) {
                roll[r] = restarts[r];
                recovers = recovers || joined[r] != era || dead[r]
            }
            if
            :: recovers
            :: else ->
                for (r : 0 .. 1) {
                    if
#ifdef LATE_VOID
                    :: roll[r] != admitted[r] -> admitted[r] = roll[r]; is_void = 1
#else
                    :: roll[r] != admitted[r] -> is_void = 1; admitted[r] = roll[r]
#endif
                    :: else
                    fi
                }
                era++;
                committed = published;
                if :: is_void -> has_keys = 0; is_void = 0 :: else fi
            fi;
            atomic { roll[0] = 0; roll[1] = 0; r = 0 }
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
        atomic { dead[LEADER] -> dead[LEADER] = 0; recovers = 1; roll[0] = 0; roll[1] = 0; r = 0 }
        goto start
    }
}

proctype rank(byte r) {
    byte own_era, seen, frozen;
    bit is_newcomer;

start:
    {
        if :: is_newcomer -> joined[r] = 0; restarts[r]++ :: else fi;
end:    do
        :: atomic { era % 2 && era != own_era && (is_newcomer || done[r] == published) -> seen = era }
            if :: is_newcomer && restarts[r] == admitted[r] -> is_newcomer = 0 :: else fi;
            if
            :: is_newcomer || done[r] == published ->
                frozen = published;
                if
#ifdef NO_SECOND_LOOK
                :: true ->
#else
                :: era == seen ->
#endif
                    own_era = seen; done[r] = frozen; joined[r] = seen
                :: else
                fi
            :: else
            fi;
            atomic { seen = 0; frozen = 0 }
#ifdef NO_ADMISSION
        :: is_newcomer && own_era -> is_newcomer = 0
#else
        :: is_newcomer && restarts[r] == admitted[r] -> is_newcomer = 0
#endif
        :: !is_newcomer && published > done[r] ->
            atomic { assert(!step_hits || has_kv[r]); has_kv[r] = 1; ran[r] = done[r] + 1 }
            done[r]++
        od
    } unless {
        atomic { dead[r] -> has_kv[r] = 0; own_era = 0; seen = 0; frozen = 0; is_newcomer = 1; dead[r] = 0 }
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
