/* SPDX-License-Identifier: Apache-2.0 */
/* The public calls that give the ranks work and take their results: steps, transfers, messages. */
#include "shm/stages.h"
#include "src/base/clock.h"
#include "src/base/opts.h"
#include "src/leader/recover.h"
#include "src/leader/step/flight.h"
#include "src/leader/step/plan.h"
#include "src/leader/step/publish.h"
#include "src/leader/store/progress.h"
#include "src/leader/store/stored.h"
#include "src/leader/transfer/reports.h"

/* There is a pool, and no recovery is running. */
static enum kvshm_status check_serving(const struct kvshm_leader *leader)
{
    enum kvshm_status status = kvs_leader_check(leader);

    return status ? status : kvs_recover_check(leader);
}

static enum kvshm_status check_in_flight(const struct kvshm_leader *leader)
{
    enum kvshm_status status = kvs_leader_check(leader);

    return status ? status : kvs_steps_check_in_flight(&leader->steps);
}

/* A step is in flight, and the leader knows of nothing that would keep it from committing. */
static enum kvshm_status check_can_commit(const struct kvshm_leader *leader)
{
    enum kvshm_status status = check_in_flight(leader);

    if (!status)
        status = kvs_recover_check(leader);
    return status ? status : kvs_steps_check_not_aborted(&leader->steps);
}

enum kvshm_status kvshm_step_publish(struct kvshm_leader *leader, const void *payload,
                                     size_t payload_bytes)
{
    KVS_LEADER_CHANGING(leader);
    enum kvshm_status status = check_serving(leader);

    if (status)
        return status;
    if (payload_bytes && !payload)
        return KVS_FAIL_NULL("payload");

    const struct kvs_frame_extras extras = {payload, payload_bytes, leader->identity.model.id,
                                            leader->identity.id_bytes};
    status = kvs_steps_publish(&leader->steps, &extras);
    if (!status && leader->seqs.timing.commits_early)
        kvs_timing_note_published(&leader->seqs.timing, leader->steps.timeline.published);
    return status;
}

enum kvshm_status kvshm_step_wait(struct kvshm_leader *leader, uint32_t timeout_ms,
                                  const struct kvshm_batch **batch)
{
    enum kvshm_status status = check_can_commit(leader);

    return status ? status : kvs_steps_wait(&leader->steps, kvs_deadline_ns(timeout_ms), batch);
}

enum kvshm_status kvshm_step_reply(struct kvshm_leader *leader, uint32_t rank, const void **data,
                                   size_t *bytes)
{
    enum kvshm_status status = check_can_commit(leader);

    if (status)
        return status;
    if (!data || !bytes)
        return KVS_FAIL_NULL("data or bytes");
    if (rank == KVSHM_LAST_STAGE) {
        const struct kvs_params *params = &leader->segment.params;

        rank = kvs_stage_at(params, params->n_stages - 1).first_rank;
    }
    return kvs_steps_reply(&leader->steps, rank, data, bytes);
}

enum kvshm_status kvshm_step_commit(struct kvshm_leader *leader, const uint32_t *tokens,
                                    uint32_t n_tokens)
{
    KVS_LEADER_CHANGING(leader);
    enum kvshm_status status = check_can_commit(leader);

    if (!status)
        status = kvs_steps_commit(&leader->steps, tokens, n_tokens);
    if (!status && kvs_tape_writer_is_on(&leader->tape_writer))
        kvs_tape_writer_add_step(&leader->tape_writer,
                                 kvs_steps_batch(&leader->steps, leader->steps.timeline.committed));
    return status;
}

enum kvshm_status kvshm_step_ran(struct kvshm_leader *leader)
{
    enum kvshm_status status = kvs_leader_check(leader);

    if (status)
        return status;

    struct kvs_timing *timing = &leader->seqs.timing;
    if (!timing->commits_early)
        return KVS_FAIL(KVSHM_INVALID, "the leader was made without KVSHM_LEADER_COMMITS_EARLY");
    if (timing->ran == leader->steps.timeline.committed)
        return KVS_FAIL(KVSHM_INVALID, "all %" PRIu64 " committed steps have run", timing->ran);
    kvs_timing_note_ran(timing, leader->steps.timeline.published);
    if (kvs_tape_writer_is_on(&leader->tape_writer))
        kvs_tape_writer_add_ran(&leader->tape_writer, timing->ran);
    return KVSHM_OK;
}

enum kvshm_status kvshm_step_discard(struct kvshm_leader *leader, uint32_t timeout_ms)
{
    enum kvshm_status status = check_in_flight(leader);

    return status ? status : kvs_steps_discard(&leader->steps, kvs_deadline_ns(timeout_ms));
}

enum kvshm_status kvshm_transfer_wait(struct kvshm_leader *leader, uint32_t timeout_ms)
{
    enum kvshm_status status = check_serving(leader);

    return status ? status
                  : kvs_store_wait_for_transfer(&leader->store, &leader->tickets, timeout_ms);
}

enum kvshm_status kvshm_seq_wait_stored(struct kvshm_leader *leader, kvshm_seq seq,
                                        enum kvshm_tier tier, uint32_t timeout_ms,
                                        uint32_t *n_tokens)
{
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    if (status || (status = kvs_recover_check(leader)))
        return status;
    if (!n_tokens)
        return KVS_FAIL_NULL("n_tokens");
    if (!leader->cache.config.has_store || tier < KVSHM_TIER_MEMORY || tier > KVSHM_TIER_REMOTE)
        return KVS_FAIL_SEQ(KVSHM_INVALID, record, "its pool has no store with a tier %u", tier);
    status = kvs_store_wait_stored(&leader->store, seq, tier, timeout_ms, n_tokens);
    if (status == KVSHM_WAIT)
        return kvs_plan_fail_wait(
            &leader->steps, record,
            leader->steps.plan->view.n_transfers
                ? 0
                : kvs_max64(record->last_step, leader->steps.timeline.published));
    return status;
}

enum kvshm_status kvshm_transfer_end(struct kvshm_leader *leader, uint64_t ticket,
                                     uint32_t valid_tokens)
{
    KVS_LEADER_CHANGING(leader);
    enum kvshm_status status = kvs_leader_check(leader);

    if (!status && !(status = kvs_reports_take_own(&leader->tickets, ticket, valid_tokens)))
        kvs_store_advance(&leader->store);
    return status;
}

enum kvshm_status kvshm_message_send(struct kvshm_leader *leader, const void *data, size_t bytes,
                                     uint32_t flags, uint32_t timeout_ms)
{
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);

    if (!leader || (bytes && !data))
        return KVS_FAIL_NULL("leader or data");
    if (bytes > KVSHM_MAX_BYTES)
        return KVS_FAIL(KVSHM_TOO_LARGE, "a message has at most %u bytes, not %zu", KVSHM_MAX_BYTES,
                        bytes);

    enum kvshm_status status = kvs_opts_flags(flags, KVSHM_MESSAGE_WANTS_REPLY, "the message");
    if (status || !leader->ranks.n_ranks)
        return status;
    if (leader->recovery.is_running)
        status = kvs_recover(leader, deadline_ns);
    if (status)
        return status;
    return kvs_mail_send(&leader->mail, data, (uint32_t)bytes, flags & KVSHM_MESSAGE_WANTS_REPLY,
                         leader->steps.timeline.published, deadline_ns);
}

enum kvshm_status kvshm_message_reply(struct kvshm_leader *leader, uint32_t rank,
                                      uint32_t timeout_ms, const void **data, size_t *bytes)
{
    if (!leader || !data || !bytes)
        return KVS_FAIL_NULL("leader, data or bytes");
    return kvs_mail_reply(&leader->mail, rank, kvs_deadline_ns(timeout_ms), data, bytes);
}
