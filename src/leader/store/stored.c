/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/store/stored.h"

#include "src/leader/store/hits.h"
#include "src/leader/store/progress.h"
#include "src/leader/transfer/reports.h"

struct awaited {
    const struct kvs_store_link *link;
    struct kvs_seq *seq;
    enum kvshm_tier tier;
};

static bool has_parked_save(const struct kvs_store_link *link, kvshm_seq handle)
{
    for (uint32_t i = 0; i < link->n_parked; i++)
        if (link->parked[i].seq == handle)
            return true;
    return false;
}

static bool has_open_command(const struct kvs_store_link *link, struct kvs_seq_store *state)
{
    const struct kvs_channel *channel = &link->channel;

    if (link->backlog.n_added - link->backlog.n_waiting < state->queued_end)
        return true;
    if (!state->command_end)
        state->command_end = channel->n_written;
    return channel->n_read < kvs_min64(state->command_end, channel->n_written);
}

/* From the end, where an object that is still on its way is most likely to be. */
static bool is_stored(void *context)
{
    const struct awaited *awaited = context;
    const struct kvs_store_link *link = awaited->link;

    if (has_open_command(link, &awaited->seq->store))
        return false;
    for (uint32_t i = awaited->seq->info.n_keys; i--;) {
        for (uint32_t g = 0; g < link->config->n_groups; g++) {
            const struct kvs_object_name name =
                kvs_store_link_name(link, &awaited->seq->keys[i], g);

            if (kvs_store_will_have(&link->channel.store, awaited->tier, &name.key))
                return false;
        }
    }
    return true;
}

enum kvshm_status kvs_store_wait_stored(struct kvs_store_link *link, kvshm_seq handle,
                                        enum kvshm_tier tier, uint32_t timeout_ms,
                                        uint32_t *n_tokens)
{
    struct awaited awaited = {link, kvs_seq_record(link->seqs, handle), tier};
    const struct kvs_seq *seq = awaited.seq;
    const struct kvs_timeline *timeline = link->seqs->timeline;
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);

    if (!seq->is_finished)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "%s", "call kvshm_seq_finish first");
    for (;;) {
        enum kvshm_status status = kvs_reports_collect(link->tickets);

        if (status)
            return status;
        kvs_store_advance(link);
        if (kvs_seq_is_busy(link->seqs, seq) ||
            (has_parked_save(link, handle) && timeline->published > timeline->committed))
            return KVS_FAIL(KVSHM_WAIT, "some of its KV is still being computed");
        if (!link->is_served || is_stored(&awaited))
            break;
        if (*link->tickets->n_unsent)
            return KVS_FAIL(KVSHM_WAIT, "its saves have yet to reach the ranks");
        if (link->now_ns >= deadline_ns) {
            kvs_alarm_hasten(&link->tickets->ranks->alarm, link->now_ns + KVS_MS);
            return KVS_FAIL_SEQ(KVSHM_TIMED_OUT, seq, "%s", "its KV is still on its way");
        }
        if ((status = kvs_store_sleep(link, is_stored, &awaited, deadline_ns)))
            return status;
    }
    *n_tokens = link->is_usable && !kvs_seq_is_stale(link->seqs, seq)
                    ? kvs_store_lookup_only(link, seq, tier)
                    : 0;
    return KVSHM_OK;
}
