/* SPDX-License-Identifier: Apache-2.0 */
/* Follows a recorder until it is time to stop, and says what was recorded and what was lost. */
#include "src/cli/record/record.h"

#include <math.h>
#include <unistd.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/clock.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/interrupt.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/options.h"
#include "src/cli/record/rows.h"

static const char help[] =
    "usage: kvshm record NAME [OPTION...] >TRACE\n"
    "\n"
    "Write a trace of a live group's requests and steps, for kvshm size and kvshm replay,\n"
    "until Ctrl-C or the group's end. It has times, lengths and which prefixes are equal.\n"
    "It has no tokens, and its ids are made with a secret that is thrown away.\n"
    "\n"
    "  --seconds S           stop after this long\n"
    "  --requests N          stop after this many requests\n"
    "  --wait SECONDS        how long to wait for the group (default: not at all)\n";

struct recording_job {
    struct kvshm_recorder *recorder;
    double end_s;
    uint32_t most_requests;
    uint64_t n_requests;
    uint64_t n_steps;
};

/* Output is buffered while records keep coming, and flushed as soon as none is waiting. */
static enum kvshm_status follow(struct recording_job *job)
{
    const uint32_t hash_tokens = kvshm_recorder_get(job->recorder)->pool->hash_tokens;

    for (uint32_t timeout_ms = 0; job->n_requests < job->most_requests && !ferror(stdout);) {
        const struct kvshm_record *record;

        if (was_interrupted() || now_s() >= job->end_s)
            kvshm_recorder_stop(job->recorder);

        enum kvshm_status status = kvshm_recorder_next(job->recorder, timeout_ms, &record);
        timeout_ms = status ? INTERRUPT_POLL_MS : 0;
        if (status == KVSHM_TIMED_OUT) {
            fflush(stdout);
        } else if (status) {
            return status == KVSHM_CLOSED ? KVSHM_OK : status;
        } else if (record->type == KVSHM_RECORD_STEP) {
            print_step_row(record);
            job->n_steps++;
        } else {
            print_request_row(record, hash_tokens);
            job->n_requests++;
        }
    }
    return KVSHM_OK;
}

static void report(const struct recording_job *job, const struct kvshm_recorder_info *info)
{
    complain("recorded %s requests and %s steps", with_commas(job->n_requests).text,
             with_commas(job->n_steps).text);
    if (info->open_requests)
        complain("requests that were still open are left out: %s",
                 with_commas(info->open_requests).text);
    if (info->leader_restarts)
        complain("warning: the leader was replaced, and the requests that it had open are missing, "
                 "or arrive anew");
    if (info->lost_requests || info->lost_steps)
        complain("warning: %s requests and %s steps are lost, because the recorder fell behind",
                 with_commas(info->lost_requests).text, with_commas(info->lost_steps).text);
}

int cmd_record(int argc, char **argv)
{
    struct recording_job job = {.most_requests = UINT32_MAX};
    double seconds = INFINITY;
    double wait_s = 0;
    const struct option_spec options[] = {
        {"seconds", .real = &seconds, .most = 1e9},
        {"requests", .count = &job.most_requests, .least = 1, .most = UINT32_MAX},
        {"wait", .real = &wait_s, .most = 1000000},
    };
    const struct command_line line = {"record", help, options, COUNT(options), false};
    const char *name = *parse_operands(&line, argc, argv, 1, "the name of one group");

    if (isatty(STDOUT_FILENO))
        return FAIL(EXIT_USAGE, "send the trace to a file, as in: kvshm record NAME >trace.jsonl");

    enum kvshm_status status = kvshm_recorder_open(name, (uint32_t)(wait_s * 1000), &job.recorder);
    if (status)
        return fail_with(status);
    job.end_s = now_s() + seconds;
    catch_interrupts();
    if (kvshm_recorder_get(job.recorder)->pool_flags & KVSHM_POOL_NO_CACHING)
        complain("warning: the group has prefix caching off, so the trace will have no ids");
    print_first_row(kvshm_recorder_get(job.recorder));

    int exit_status = (status = follow(&job)) ? fail_with(status) : EXIT_OK;
    print_last_row(kvshm_recorder_get(job.recorder));
    if (fflush(stdout) == 0 && !ferror(stdout))
        report(&job, kvshm_recorder_get(job.recorder));
    kvshm_recorder_close(job.recorder);
    return exit_status;
}
