/* SPDX-License-Identifier: Apache-2.0 */
/* How every call reports its outcome. */
#ifndef KVSHM_STATUS_H
#define KVSHM_STATUS_H

#ifdef __cplusplus
extern "C" {
#endif

/* Unless a call says otherwise, any status but KVSHM_OK means that it changed nothing. */
enum kvshm_status {
    KVSHM_OK = 0,
    KVSHM_WAIT = 1,         /* try again once a step in flight has committed */
    KVSHM_NO_ROOM = 2,      /* too few blocks or rows are free now */
    KVSHM_NEVER_FITS = 3,   /* too large even for an empty pool */
    KVSHM_ROW_FULL = 4,     /* the sequence has reached the end of its table row */
    KVSHM_STALE = 5,        /* the sequence, transfer or group is gone, or never existed */
    KVSHM_INVALID = 6,      /* a bad argument, or a call out of order */
    KVSHM_TOO_LARGE = 7,    /* over a limit that an option sets */
    KVSHM_TIMED_OUT = 8,    /* the call may be repeated */
    KVSHM_PEER_DEAD = 9,    /* the leader or a rank is gone */
    KVSHM_CLOSED = 10,      /* the leader closed the group, and nothing is left to read */
    KVSHM_MESSAGE = 11,     /* a message comes first: call kvshm_worker_recv() */
    KVSHM_STEP_FAILED = 12, /* a rank failed the step: call kvshm_step_discard() */
    KVSHM_BUSY = 13,        /* the name, the rank or the blocks are in use */
    KVSHM_NO_MEMORY = 14,   /* private or shared memory ran out */
    KVSHM_CORRUPT = 15,     /* shared memory breaks its format or an invariant */
    KVSHM_DEVICE = 16,      /* the device or its driver is missing, or failed */
    KVSHM_SYSTEM = 17,      /* the operating system refused */
    KVSHM_STALLED = 18,     /* a member has held up the others for stall_ms */
};

/* A few fixed words for a status, such as "no room". */
const char *kvshm_status_name(enum kvshm_status status);

/*
 * One line that explains this thread's last status other than KVSHM_OK, with the object and the
 * numbers. It has no control characters, and is valid until the thread's next call.
 */
const char *kvshm_last_error(void);

/* The library's release, such as "0.1.0". */
const char *kvshm_version(void);

#ifdef __cplusplus
}
#endif
#endif
