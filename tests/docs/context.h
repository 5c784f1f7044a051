/* SPDX-License-Identifier: Apache-2.0 */
/* What the manual's fragments of C take for granted. */
#include <poll.h>

#include <kvshm/kvshm.h>

enum {
    N_KEYS = 16,
    STEP_TOKENS = 64,
    TIMEOUT_MS = 60000
};

extern enum kvshm_status status;
extern struct kvshm_leader *leader;
extern struct kvshm_sched *sched;
extern struct kvshm_worker *worker;
extern const struct kvshm_step *step;
extern const struct kvshm_view *view;
extern const struct kvshm_output *outputs;
extern const void *reply;
extern const uint32_t *inputs;
extern uint32_t tokens[STEP_TOKENS], sampled[STEP_TOKENS], last_sampled[STEP_TOKENS], n_outputs;
extern size_t bytes, page_bytes, n, i;
extern void *stream, *comm, *keys, *values, *hidden;

extern kvshm_seq seq;
extern uint32_t n_stored;
extern const uint8_t *block_keys;
extern void *blocks[N_KEYS];
extern int clients_fd;

void run_a_step(struct kvshm_sched *);
void wait_for_a_request(struct kvshm_sched *);
void submit_and_abort_requests(struct kvshm_sched *);
void stream_outputs(const struct kvshm_output *, uint32_t);
void run_model(const struct kvshm_step *, const struct kvshm_view *, void *, uint32_t *);

/* NCCL's header need not be installed. */
extern enum {
    ncclInProgress,
    ncclHalf,
    ncclSum
} state;
int ncclAllReduce(const void *, void *, size_t, int, int, void *, void *);
int ncclCommGetAsyncError(void *, void *);
