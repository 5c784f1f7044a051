/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A model of the rules in src/store/format.h. The store has room for one object of two words, and
 * one ring. A leader reserves the object under either of two keys, and has its rank write it, or
 * writes it itself as a plain client does. A reader copies it. DEATHS times, the server, the leader
 * or the rank dies between any two statements and is replaced.
 *
 * No reader may accept wrong bytes, no two commands may get the same reservation, and nothing may
 * stay reserved. Stores are seen in their order, so the model says nothing of fences.
 *
 * Each of these flags leaves out one precaution, and must make the search fail:
 *
 *   NO_SECOND_LOOK   the reader does not load the version again after its copy
 *   NO_RANK_LOCK     only the leader holds the lease
 *   NO_LEASE_CHECK   the rank does not check the lease's number once it has the lock
 *   NO_TAKING_BACK   the server ends a lease and leaves its reservation
 *   LATE_RECEIPT     the server stores an answer after the version that makes the reservation count
 *   NO_REPLAY_CHECK  a repeated command does not recognise its own reservation
 *   OLD_VERSIONS     a new server leaves the version of a free record as it is
 */
#ifndef DEATHS
#define DEATHS 2
#endif
#define RESERVES 3 /* that are ever sent */
#define COMMANDS (2 * RESERVES)

#define FREE 0
#define RESERVED 1
#define READY 2
#define STATE (version % 4)
#define ENDED 255

mtype = { RESERVE, COMMIT, ABORT, IDLE, ASKED, WRITTEN, FAILED, SERVER, LEADER, RANK };

/* The record and its bytes. A receipt is just a version, and a whole object is its key twice. */
byte version, key, data[2];

/* The ring, which never wraps. `word` is a key or a receipt. */
mtype op[COMMANDS];
byte word[COMMANDS], answer[COMMANDS], head, tail;

/* The lease, and who has its byte locked. */
byte lease;
bit leader_locks, rank_locks, server_locks;

/* What the leader has told its rank, and the rank's reply. */
mtype copy = IDLE;
byte copy_key, copy_lease;

mtype victim;

inline free_record() {
    version = version - STATE + 4
}

inline reserve(t) {
    if
#ifndef NO_REPLAY_CHECK
    :: STATE == RESERVED && key == word[t] && answer[t] == version
#endif
    :: else ->
        answer[t] = 0;
        if
        :: STATE == RESERVED || (STATE == READY && key == word[t])
        :: else ->
            if
            :: STATE == READY -> free_record()
            :: else
            fi;
            key = word[t];
#ifdef LATE_RECEIPT
            version++;
            answer[t] = version
#else
            answer[t] = version + 1;
            version++
#endif
        fi
    fi
}

inline end_lease() {
    lease = ENDED;
    if
    :: head == tail ->
#ifndef NO_TAKING_BACK
        if
        :: STATE == RESERVED -> free_record()
        :: else
        fi;
#endif
        lease = 0
    :: else
    fi
}

active proctype server() {
    byte t, h;

start:
    {
        if
#ifndef OLD_VERSIONS
        :: STATE == FREE -> free_record()
#endif
        :: else
        fi;
end:
        do
        :: atomic { head != tail -> t = tail; h = head };
            do
            :: t == h -> break
            :: else ->
                if
                :: op[t] == RESERVE -> reserve(t)
                :: atomic { op[t] == COMMIT && word[t] == version -> version++ }
                :: atomic { op[t] == ABORT && word[t] == version -> free_record() }
                :: op[t] != RESERVE && word[t] != version
                fi;
                t++
            od;
            atomic { tail = h; t = 0; h = 0 }
        :: atomic { lease && !leader_locks && !rank_locks -> server_locks = 1 };
            end_lease();
            server_locks = 0
        od
    } unless {
        atomic { victim == SERVER -> victim = 0; server_locks = 0; t = 0; h = 0 }
    };
    goto start
}

/* A command is invisible until `head` passes it, so writing it needs no steps of its own. */
inline send(what, with) {
    op[head] = what;
    word[head] = with;
    head++
}

active proctype leader() {
    byte n_leases, n_reserves, n_read, receipt, receipt_key;

start:
    {
        atomic { !lease && !rank_locks && !server_locks -> leader_locks = 1 };
        atomic { n_leases++; lease = n_leases; n_read = head };
end:
        do
        :: atomic { n_reserves < RESERVES -> n_reserves++; send(RESERVE, 1) }
        :: atomic { n_reserves && n_reserves < RESERVES -> n_reserves++; send(RESERVE, 2) }
        :: atomic {
                n_read < tail ->
                if
                :: answer[n_read] ->
                    assert(!receipt); /* there is room for only one */
                    receipt = answer[n_read];
                    receipt_key = word[n_read]
                :: else
                fi;
                n_read++
            }
        :: atomic { receipt -> send(ABORT, receipt); receipt = 0; receipt_key = 0 }
        :: receipt ->
            data[0] = receipt_key;
            data[1] = receipt_key;
            atomic { send(COMMIT, receipt); receipt = 0; receipt_key = 0 }
        :: atomic { receipt -> copy = ASKED; copy_key = receipt_key; copy_lease = n_leases };
            atomic {
                copy != ASKED ->
                send((copy == WRITTEN -> COMMIT : ABORT), receipt);
                copy = IDLE; copy_key = 0; copy_lease = 0; receipt = 0; receipt_key = 0
            }
        od
    } unless {
        atomic {
            victim == LEADER ->
            victim = 0; leader_locks = 0; n_read = 0; receipt = 0; receipt_key = 0;
            copy = IDLE; copy_key = 0; copy_lease = 0
        }
    };
    goto start
}

/* A reply reaches only the leader that asked. */
inline reply(outcome) {
    copy = (copy == ASKED && copy_lease == number -> outcome : copy);
    rank_locks = 0; number = 0; k = 0
}

active proctype rank() {
    byte number, k;

end:
    {
        atomic { copy == ASKED -> number = copy_lease; k = copy_key };
#ifndef NO_RANK_LOCK
        atomic { !server_locks -> rank_locks = 1 };
#endif
        if
#ifndef NO_LEASE_CHECK
        :: lease != number -> atomic { reply(FAILED) }
#endif
        :: else ->
            data[0] = k;
            data[1] = k;
            atomic { reply(WRITTEN) }
        fi
    } unless {
        atomic { victim == RANK -> victim = 0; reply(FAILED) }
    };
    goto end
}

/* One read is enough, since it may come at any time. */
active proctype reader() {
    byte seen, k, first, second;

end:
    atomic { STATE == READY -> seen = version };
    k = key;
    first = data[0];
    second = data[1];
    atomic {
#ifdef NO_SECOND_LOOK
        seen = version;
#endif
        assert(version != seen || (first == k && second == k));
        seen = 0; k = 0; first = 0; second = 0
    }
}

active proctype fate() {
    byte n_deaths;

    do
    :: atomic {
            !victim && n_deaths < DEATHS ->
            n_deaths++;
            if
            :: victim = SERVER
            :: victim = LEADER
            :: victim = RANK
            fi
        }
    :: break
    od;
    /* Nobody has anything left to do. */
    timeout -> assert(STATE != RESERVED && head == tail && leader_locks)
}
