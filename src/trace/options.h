/* SPDX-License-Identifier: Apache-2.0 */
/* What the user can say about a trace file, and how its reader warns. */
#ifndef KVS_TRACE_OPTIONS_H
#define KVS_TRACE_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

/* What the row of a session's later turn holds. */
enum trace_turns {
    TRACE_TURNS_INFERRED,
    TRACE_TURNS_WHOLE, /* the whole prompt */
    TRACE_TURNS_NEW    /* only what follows the last turn's answer */
};

struct trace_options {
    uint32_t limit;         /* of requests */
    uint32_t tokens_per_id; /* zero to infer it */
    double time_unit_s;     /* of a numeric timestamp; zero to go by the format */
    enum trace_turns turns;
    bool ignores_times;                /* so there is no warning about their unit */
    void (*warn)(const char *message); /* required; the message can quote the input */
};

#endif
