/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A model of the step ring and its wakeups (shm/wakeup.c), with a leader and two ranks. Any one of
 * them can die between any two statements. No rank may see a torn or a wrong frame, the leader may
 * see no wrong reply, and every process must end. Here a sleep times out only after a death, so a
 * lost wakeup shows as a deadlock.
 *
 * spin interleaves statements, but does not reorder them. Each of these flags puts in a reordering
 * that a fence or a release store forbids, and must make the search fail:
 *
 *   NO_FENCE     a sleeper checks its counter before it sets `sleeping`
 *   NO_RELEASE   the leader stores `published` before the end of the frame
 *   EARLY_DONE   a rank stores `done` before it has read the end of the frame
 */
#define ENTRIES 2
#define STEPS 3
#define LEADER 2

byte published;
byte frame[2 * ENTRIES]; /* two words each */
byte done[2];
byte reply[2 * ENTRIES];
bit sleeping[4]; /* the ranks' wakeups, then the leader's for each rank */
byte posts[4];
bit dead[3];

inline signal_wakeup(w) {
    if
    :: sleeping[w] ->
        atomic { was = sleeping[w]; sleeping[w] = 0 }
        if :: was -> posts[w]++; assert(posts[w] <= 2); was = 0 :: else fi
    :: else
    fi
}

inline wait(w, is_over, peer_is_dead) {
    do
    :: is_over -> break
    :: else ->
#ifdef NO_FENCE
        was = is_over; sleeping[w] = 1;
#else
        sleeping[w] = 1; was = is_over;
#endif
        if
        :: was
        :: atomic { !was && posts[w] > 0 -> posts[w]--; took_post = 1 }
        :: !was && peer_is_dead
        fi;
        atomic { was = sleeping[w]; sleeping[w] = 0 }
        atomic {
            if :: !was && !took_post && posts[w] > 0 -> posts[w]-- :: else fi;
            was = 0; took_post = 0
        }
        if :: peer_is_dead -> if :: is_over -> break :: else -> goto gone fi :: else fi
    od
}

active proctype leader() {
    byte committed, r;
    bit was, took_post;

    {
        do
        :: published < STEPS && published - committed < ENTRIES ->
            frame[(published + 1) % ENTRIES * 2] = published + 1;
#ifdef NO_RELEASE
            published++; frame[published % ENTRIES * 2 + 1] = published;
#else
            frame[(published + 1) % ENTRIES * 2 + 1] = published + 1; published++;
#endif
            signal_wakeup(0); signal_wakeup(1)
        :: committed < published ->
            for (r : 0 .. 1) {
                wait(2 + r, (done[r] > committed), (dead[0] || dead[1]));
                assert(reply[r * ENTRIES + (committed + 1) % ENTRIES] == committed + 1)
            }
            committed++
        :: committed == STEPS -> break
        od;
gone:   skip
    } unless { dead[LEADER] }
    dead[LEADER] = dead[LEADER] || committed < STEPS
}

proctype rank(byte r) {
    byte step;
    bit was, took_post;

    {
        for (step : 1 .. STEPS) {
            wait(r, (published >= step), dead[LEADER]);
            assert(frame[step % ENTRIES * 2] == step);
            reply[r * ENTRIES + step % ENTRIES] = step;
#ifdef EARLY_DONE
            done[r] = step; assert(frame[step % ENTRIES * 2 + 1] == step);
#else
            assert(frame[step % ENTRIES * 2 + 1] == step); done[r] = step;
#endif
            signal_wakeup(2 + r)
        }
gone:   skip
    } unless { dead[r] }
}

init {
    atomic { run rank(0); run rank(1) }
    if :: dead[0] = 1 :: dead[1] = 1 :: dead[LEADER] = 1 :: skip fi
}
