/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The step ring and its bells (shm/wakeup.c), with a leader and two ranks of which any one can die
 * between any two statements. No rank may see a torn or a wrong frame, the leader no wrong reply,
 * and everyone must end. A sleep times out only after a death, so a lost wake-up is a deadlock.
 *
 * spin interleaves statements, and does not reorder them. Each of these puts in a reordering that
 * a fence or a release store forbids, and must fail: NO_FENCE, NO_RELEASE, EARLY_DONE.
 */
#define SLOTS 2
#define STEPS 3
#define LEADER 2

byte published;
byte frame[2 * SLOTS]; /* two words each */
byte done[2];
byte reply[2 * SLOTS];
bit sleeping[4]; /* the ranks' bells, then the leader's for each rank */
byte posts[4];
bit dead[3];

inline ring(b) {
    if
    :: sleeping[b] ->
        atomic { was = sleeping[b]; sleeping[b] = 0 }
        if :: was -> posts[b]++; assert(posts[b] <= 2); was = 0 :: else fi
    :: else
    fi
}

inline wait(b, is_over, has_loss) {
    do
    :: is_over -> break
    :: else ->
#ifdef NO_FENCE
        was = is_over; sleeping[b] = 1;
#else
        sleeping[b] = 1; was = is_over;
#endif
        if
        :: was
        :: atomic { !was && posts[b] > 0 -> posts[b]--; rung = 1 }
        :: !was && has_loss
        fi;
        atomic { was = sleeping[b]; sleeping[b] = 0 }
        atomic {
            if :: !was && !rung && posts[b] > 0 -> posts[b]-- :: else fi;
            was = 0; rung = 0
        }
        if :: has_loss -> if :: is_over -> break :: else -> goto gone fi :: else fi
    od
}

active proctype leader() {
    byte committed, r;
    bit was, rung;

    {
        do
        :: published < STEPS && published - committed < SLOTS ->
            frame[(published + 1) % SLOTS * 2] = published + 1;
#ifdef NO_RELEASE
            published++; frame[published % SLOTS * 2 + 1] = published;
#else
            frame[(published + 1) % SLOTS * 2 + 1] = published + 1; published++;
#endif
            ring(0); ring(1)
        :: committed < published ->
            for (r : 0 .. 1) {
                wait(2 + r, (done[r] > committed), (dead[0] || dead[1]));
                assert(reply[r * SLOTS + (committed + 1) % SLOTS] == committed + 1)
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
    bit was, rung;

    {
        for (step : 1 .. STEPS) {
            wait(r, (published >= step), dead[LEADER]);
            assert(frame[step % SLOTS * 2] == step);
            reply[r * SLOTS + step % SLOTS] = step;
#ifdef EARLY_DONE
            done[r] = step; assert(frame[step % SLOTS * 2 + 1] == step);
#else
            assert(frame[step % SLOTS * 2 + 1] == step); done[r] = step;
#endif
            ring(2 + r)
        }
gone:   skip
    } unless { dead[r] }
}

init {
    atomic { run rank(0); run rank(1) }
    if :: dead[0] = 1 :: dead[1] = 1 :: dead[LEADER] = 1 :: skip fi
}
