/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Turns a job into the library's options, and passes it between processes. The memfd holds, in this
 * order: struct replay_job, the trace's requests, ids and splices, and struct replay_progress.
 */
#include "src/cli/replay/job.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/options.h"
#include "src/cli/replay/progress.h"
#include "src/cli/replay/protocol.h"
#include "src/trace/trace.h"

void replay_job_opts(const struct replay_job *job, struct replay_opts *opts)
{
    uint32_t n_samples = job->max_seqs * (1 + job->draft_tokens);

    for (uint32_t g = 0; g < job->n_groups; g++)
        opts->groups[g] = cache_group_opts(&job->groups[g]);
    opts->pool = (struct kvshm_pool_opts){
        .size = sizeof(opts->pool),
        .flags = job->no_caching ? KVSHM_POOL_NO_CACHING : 0,
        .n_blocks = job->n_blocks,
        .block_tokens = job->block_tokens,
        .max_seqs = job->max_seqs,
        .max_seq_tokens = job->max_len,
        .max_step_tokens = job->batch_tokens,
        .n_groups = job->n_groups,
        .groups = opts->groups,
        .eviction = job->eviction[0] ? job->eviction : NULL,
        .hash_tokens = job->hash_tokens,
        .keep_every_tokens = job->keep_every_tokens,
        .host_blocks = job->host_blocks,
        .store = *job->store ? job->store : NULL,
        .kv_format = "32-bit fingerprints",
        .event_slots = job->event_slots,
        .draft_tokens = job->draft_tokens,
        .peek_tokens = job->draft_tokens > 0, /* as for an EAGLE drafter */
    };
    opts->leader = (struct kvshm_leader_opts){
        .size = sizeof(opts->leader),
        .n_ranks = job->n_ranks,
        .n_stages = job->n_stages,
        .steps_in_flight = job->steps_in_flight,
        .payload_bytes = (job->batch_tokens + job->max_seqs) * (uint32_t)sizeof(uint32_t),
        .reply_bytes = (uint32_t)(sizeof(struct replay_reply) + n_samples * sizeof(uint32_t)),
        .stall_ms = REPLAY_TIMEOUT_MS / 2 + replay_job_step_ms(job),
        .pool = &opts->pool,
        .model_id = *job->model_id ? job->model_id : NULL,
    };
}

static bool write_all(int fd, const void *data, size_t bytes)
{
    for (const char *at = data; bytes;) {
        ssize_t written = write(fd, at, bytes);

        if (written < 0)
            return false;
        at += written;
        bytes -= (size_t)written;
    }
    return true;
}

static size_t requests_bytes(const struct trace *trace)
{
    return trace->n_requests * sizeof(*trace->requests);
}

static size_t input_bytes(const struct replay_job *job)
{
    return sizeof(*job) + requests_bytes(&job->trace) + job->trace.n_ids * sizeof(*job->trace.ids) +
           job->trace.n_splices * sizeof(*job->trace.splices);
}

static size_t file_bytes(const struct replay_job *job)
{
    return input_bytes(job) + sizeof(*job->progress) +
           job->trace.n_requests * sizeof(*job->progress->records);
}

/* Map the whole memfd and set job->progress. Returns the start of the mapping, or NULL. */
static char *map_file(struct replay_job *job, int fd)
{
    char *start = mmap(NULL, file_bytes(job), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    if (start == MAP_FAILED)
        return NULL;
    job->progress = (struct replay_progress *)(start + input_bytes(job));
    return start;
}

int replay_job_save(struct replay_job *job, int *fd)
{
    const struct trace *trace = &job->trace;
    int made = memfd_create("kvshm-replay", MFD_CLOEXEC);

    /* The duplicate survives exec, and cannot be 0, 1 or 2 even if one of those is closed. */
    *fd = made < 0 ? -1 : fcntl(made, F_DUPFD, STDERR_FILENO + 1);
    if (*fd < 0 || close(made) != 0 || !write_all(*fd, job, sizeof(*job)) ||
        !write_all(*fd, trace->requests, requests_bytes(trace)) ||
        !write_all(*fd, trace->ids, trace->n_ids * sizeof(*trace->ids)) ||
        !write_all(*fd, trace->splices, trace->n_splices * sizeof(*trace->splices)) ||
        ftruncate(*fd, (off_t)file_bytes(job)) != 0 || !map_file(job, *fd))
        return FAIL(EXIT_FAILED, "cannot hand the trace to the group: %s", strerror(errno));
    return EXIT_OK;
}

int replay_job_load(struct replay_job *job, int argc, char **argv)
{
    struct trace *trace = &job->trace;
    struct stat file;
    uint32_t fd;

    if (argc != 2 || !parse_count(argv[0], argv[1], 0, INT32_MAX, &fd) ||
        pread((int)fd, job, sizeof(*job), 0) != sizeof(*job) || fstat((int)fd, &file) != 0 ||
        (size_t)file.st_size != file_bytes(job))
        return FAIL(EXIT_USAGE, "%s is only for kvshm replay to start", argv[0]);

    char *start = map_file(job, (int)fd);
    if (!start)
        return FAIL(EXIT_FAILED, "cannot map the trace: %s", strerror(errno));
    trace->requests = (struct trace_request *)(start + sizeof(*job));
    trace->ids = (uint64_t *)(trace->requests + trace->n_requests);
    trace->splices = (struct trace_splice *)(trace->ids + trace->n_ids);
    trace->recording = NULL;
    return EXIT_OK;
}
