/* SPDX-License-Identifier: Apache-2.0 */
#include "src/base/clock.h"
#include "src/leader/peers/ranks.h"

/* How long a wait heeds one rank alone, though another's report may be the last that is missing. */
#define SLICE_NS (5 * KVS_MS)

void kvs_tickets_carve(struct kvs_tickets *tickets, struct kvs_arena *arena,
                       const struct kvs_config *config)
{
    uint64_t row_cells = kvs_config_row_cells(config);

    if (!config->has_connector)
        return;
    tickets->slots = kvs_arena_take(arena, KVSHM_MAX_TRANSFERS, sizeof(*tickets->slots));
    tickets->free_slots = kvs_arena_take(arena, KVSHM_MAX_TRANSFERS, sizeof(uint32_t));
    tickets->unsent = kvs_arena_take(arena, KVSHM_MAX_TRANSFERS, sizeof(uint32_t));
    tickets->nodes = kvs_arena_take(arena, kvs_tickets_max_moves(config), sizeof(*tickets->nodes));
    tickets->fenced = kvs_arena_take(arena, config->n_blocks, sizeof(*tickets->fenced));
    tickets->scratch = kvs_arena_take(arena, row_cells, sizeof(struct kvshm_move));
    tickets->lent = kvs_arena_take(arena, row_cells, sizeof(struct kvshm_move));
}

enum kvshm_status kvs_tickets_start(struct kvshm_leader *leader)
{
    const struct kvs_config *config = &leader->cache.config;
    struct kvs_tickets *tickets = &leader->tickets;

    if (!config->has_connector)
        return KVSHM_OK;
    for (uint32_t slot = 0; slot < KVSHM_MAX_TRANSFERS; slot++)
        tickets->free_slots[slot] = slot;
    for (uint32_t node = 0; node < kvs_tickets_max_moves(config); node++)
        tickets->nodes[node].next = node + 1;
    /* So that no ticket has the number of an orphan, or of another group's ticket. */
    tickets->n_issued = ((uint64_t)atomic_load(&leader->segment.header->leader_restarts) << 40) +
                        (uint32_t)leader->segment.header->instance;
    tickets->connector = config->connector;
    if (!config->host_blocks)
        return KVSHM_OK;
    return kvs_host_tier_open(&tickets->host_tier, config, kvs_random(), &tickets->connector);
}

/* A transfer has begun or ended, so any wait for one starts afresh. */
static void show_count(const struct kvshm_leader *leader)
{
    atomic_store_explicit(&leader->segment.header->transfer_wait.first_ns, 0, memory_order_relaxed);
    atomic_store_explicit(&leader->segment.header->totals.open_transfers,
                          kvs_tickets_count(&leader->tickets), memory_order_relaxed);
}

/* Without a connector the pins are of copies, which are over before any new step runs. */
void kvs_tickets_fence(struct kvshm_leader *leader)
{
    struct kvs_tickets *tickets = &leader->tickets;
    struct kvs_pool *pool = &leader->cache.pool;

    for (int32_t id = 1; (uint32_t)id < pool->n_blocks; id++) {
        if (pool->pins[id] && leader->cache.config.has_connector)
            tickets->fenced[tickets->n_fenced++] = id;
        else if (pool->pins[id])
            kvs_pool_unpin(pool, id);
    }
    show_count(leader);
}

static struct kvs_ticket *slot_of(const struct kvs_tickets *tickets, uint64_t ticket)
{
    return &tickets->slots[ticket % KVSHM_MAX_TRANSFERS];
}

/* A ticket takes the first nodes of the free list as they are linked, and n_moves bounds its walk.
 */
static void add_move(struct kvshm_leader *leader, struct kvs_ticket *ticket, struct kvshm_move move)
{
    struct kvs_tickets *tickets = &leader->tickets;

    tickets->nodes[tickets->free_node].move = move;
    tickets->free_node = tickets->nodes[tickets->free_node].next;
    tickets->n_used_nodes++;
    ticket->transfer.n_moves++;
    kvs_pool_pin(&leader->cache.pool, move.block);
}

uint64_t kvs_tickets_begin(struct kvshm_leader *leader, enum kvshm_transfer_type type,
                           kvshm_seq seq, uint32_t n_moves)
{
    struct kvs_tickets *tickets = &leader->tickets;
    const struct kvshm_seq_info *info = &kvs_seq_record(leader, seq)->info;
    uint32_t slot = tickets->free_slots[tickets->n_open];
    struct kvs_ticket ticket = {
        .transfer = {++tickets->n_issued * KVSHM_MAX_TRANSFERS + slot, info->request_id, type,
                     .n_moves = n_moves},
        .seq = seq,
        .first_node = tickets->free_node,
        .valid_tokens = KVSHM_ALL_TOKENS,
    };

    /* Only the places are read back, so no connector can make a ticket hold another block. */
    memcpy(tickets->lent, tickets->scratch, n_moves * sizeof(*tickets->lent));
    tickets->connector.begin(tickets->connector.context, &ticket.transfer, info, tickets->lent);
    ticket.transfer.n_moves = 0;
    for (uint32_t i = 0; i < n_moves; i++) {
        tickets->scratch[i].place = tickets->lent[i].place;
        if (type != KVSHM_TRANSFER_SAVE || tickets->scratch[i].place != KVSHM_NO_PLACE)
            add_move(leader, &ticket, tickets->scratch[i]);
    }
    if (type == KVSHM_TRANSFER_SAVE && !ticket.transfer.n_moves)
        return 0;

    tickets->slots[slot] = ticket;
    tickets->n_open++;
    show_count(leader);
    tickets->unsent[leader->plan->view.n_transfers++] = slot;
    return ticket.transfer.ticket;
}

/* Returns the ticket's last node. */
static uint32_t gather(const struct kvs_tickets *tickets, const struct kvs_ticket *ticket,
                       struct kvshm_move *moves)
{
    uint32_t last = ticket->first_node;

    for (uint32_t i = 0, node = last; i < ticket->transfer.n_moves;
         node = tickets->nodes[node].next) {
        moves[i++] = tickets->nodes[node].move;
        last = node;
    }
    return last;
}

static void release_ticket(struct kvshm_leader *leader, struct kvs_ticket *ticket)
{
    struct kvs_tickets *tickets = &leader->tickets;
    uint32_t n_moves = ticket->transfer.n_moves;
    uint32_t last = gather(tickets, ticket, tickets->scratch);

    for (uint32_t i = n_moves; i--;) { /* so that a prefix outlives its suffixes */
        kvs_total_add(&leader->segment.header->totals.saved_blocks,
                      ticket->transfer.type == KVSHM_TRANSFER_SAVE &&
                          tickets->scratch[i].end_tokens <= ticket->valid_tokens);
        kvs_pool_unpin(&leader->cache.pool, tickets->scratch[i].block);
    }
    tickets->connector.end(tickets->connector.context, &ticket->transfer, tickets->scratch,
                           ticket->valid_tokens);
    if (n_moves) {
        tickets->nodes[last].next = tickets->free_node;
        tickets->free_node = ticket->first_node;
        tickets->n_used_nodes -= n_moves;
    }
    ticket->transfer.ticket = 0;
    tickets->free_slots[--tickets->n_open] = (uint32_t)(ticket - tickets->slots);
    show_count(leader);
}

static void end_ticket(struct kvshm_leader *leader, struct kvs_ticket *ticket)
{
    struct kvs_seq *seq = kvs_seq_record(leader, ticket->seq);
    bool is_awaited = seq->load.ticket == ticket->transfer.ticket;

    release_ticket(leader, ticket);
    if (!is_awaited)
        return;
    seq->load.ticket = 0;
    seq->load.valid_tokens = ticket->valid_tokens;
    if (seq->last_step <= leader->committed)
        kvs_seq_settle_load(leader, seq);
}

void kvs_tickets_cancel(struct kvshm_leader *leader, uint64_t ticket)
{
    struct kvs_tickets *tickets = &leader->tickets;
    uint32_t n_kept = 0;

    for (uint32_t i = 0; i < leader->plan->view.n_transfers; i++)
        if (tickets->unsent[i] != ticket % KVSHM_MAX_TRANSFERS)
            tickets->unsent[n_kept++] = tickets->unsent[i];
    leader->plan->view.n_transfers = n_kept;
    slot_of(tickets, ticket)->valid_tokens = 0;
    release_ticket(leader, slot_of(tickets, ticket));
}

void kvs_tickets_cancel_unsent(struct kvshm_leader *leader)
{
    const struct kvs_tickets *tickets = &leader->tickets;

    while (leader->plan->view.n_transfers)
        kvs_tickets_cancel(leader, tickets->slots[tickets->unsent[0]].transfer.ticket);
}

void kvs_tickets_close(struct kvshm_leader *leader)
{
    struct kvs_tickets *tickets = &leader->tickets;

    for (const struct kvs_ticket *ticket = tickets->slots; tickets->n_open; ticket++) {
        if (!ticket->transfer.ticket)
            continue;
        gather(tickets, ticket, tickets->scratch);
        tickets->connector.end(tickets->connector.context, &ticket->transfer, tickets->scratch, 0);
        tickets->n_open--;
    }
    kvs_host_tier_close(tickets->host_tier);
}

void kvs_tickets_send(struct kvshm_leader *leader)
{
    struct kvs_batch *plan = leader->plan;

    if (leader->cache.config.has_connector) /* a leader that publishes is not held up by one */
        atomic_store_explicit(&leader->segment.header->transfer_wait.first_ns, 0,
                              memory_order_relaxed);
    for (uint32_t i = 0; i < plan->view.n_transfers; i++) {
        struct kvs_ticket *ticket = &leader->tickets.slots[leader->tickets.unsent[i]];

        ticket->published = true;
        plan->transfers[i] = ticket->transfer;
        plan->transfers[i].first_move = plan->view.n_moves;
        gather(&leader->tickets, ticket, plan->moves + plan->view.n_moves);
        plan->view.n_moves += ticket->transfer.n_moves;
    }
    for (uint32_t r = 0; plan->view.n_transfers && r < leader->segment.params.n_ranks; r++)
        leader->tickets.n_owed[r] += plan->view.n_transfers;
}

static bool take_report(struct kvshm_leader *leader, uint32_t rank, struct kvs_report report)
{
    struct kvs_ticket *ticket = slot_of(&leader->tickets, report.ticket);
    uint64_t bit = UINT64_C(1) << rank % 64;

    if (!ticket->transfer.ticket || (uint32_t)ticket->transfer.ticket != report.ticket ||
        !ticket->published || (ticket->reported[rank / 64] & bit))
        return false;

    KVS_CHANGING(leader);
    leader->tickets.n_owed[rank]--;
    ticket->reported[rank / 64] |= bit;
    ticket->valid_tokens = kvs_min(ticket->valid_tokens, report.valid_tokens);
    if (++ticket->n_reports == leader->segment.params.n_ranks)
        end_ticket(leader, ticket);
    return true;
}

void kvs_tickets_write_off(struct kvshm_leader *leader, uint32_t r)
{
    struct kvs_tickets *tickets = &leader->tickets;

    for (uint32_t slot = 0; tickets->n_owed[r] && slot < KVSHM_MAX_TRANSFERS; slot++)
        take_report(leader, r,
                    (struct kvs_report){(uint32_t)tickets->slots[slot].transfer.ticket, 0});
    tickets->n_read[r] = atomic_load(&kvs_segment_rank(&leader->segment, r)->n_reports);
}

/* A rank that keeps the fence up, or n_ranks. */
static uint32_t rank_with_orphans(const struct kvshm_leader *leader)
{
    uint32_t r = 0;

    while (r < leader->segment.params.n_ranks &&
           !atomic_load_explicit(&kvs_segment_rank(&leader->segment, r)->n_orphans,
                                 memory_order_acquire))
        r++;
    return r;
}

static void lift_fence(struct kvshm_leader *leader)
{
    KVS_CHANGING(leader);

    while (leader->tickets.n_fenced)
        kvs_pool_unpin(&leader->cache.pool, leader->tickets.fenced[--leader->tickets.n_fenced]);
    show_count(leader);
}

enum kvshm_status kvs_tickets_collect(struct kvshm_leader *leader)
{
    if (leader->tickets.n_fenced && rank_with_orphans(leader) == leader->segment.params.n_ranks)
        lift_fence(leader);
    for (uint32_t r = 0; leader->tickets.n_open && r < leader->segment.params.n_ranks; r++) {
        struct kvs_rank *rank = kvs_segment_rank(&leader->segment, r);
        uint64_t n_reports = atomic_load_explicit(&rank->n_reports, memory_order_acquire);

        for (uint64_t *n_read = &leader->tickets.n_read[r]; *n_read < n_reports; ++*n_read) {
            if (!take_report(leader, r, rank->reports[*n_read % KVSHM_MAX_TRANSFERS])) {
                kvs_set_error("reports a transfer that is not open for it");
                return kvs_ranks_blame(leader, r, KVSHM_CORRUPT);
            }
        }
    }
    return KVSHM_OK;
}

static struct kvs_goal next_report_of_slowest(const struct kvshm_leader *leader)
{
    const struct kvs_tickets *tickets = &leader->tickets;
    uint32_t r = 0;

    for (uint32_t other = 1; other < leader->segment.params.n_ranks; other++)
        r = tickets->n_owed[other] > tickets->n_owed[r] ? other : r;
    if (tickets->n_owed[r])
        return (struct kvs_goal){KVS_GOAL_TRANSFERRED, tickets->n_read[r] + 1, r, r + 1, false};
    return (struct kvs_goal){KVS_GOAL_UNFENCED, .end_rank = leader->segment.params.n_ranks};
}

/* Calls that follow each other within a second are one wait. */
static void show_wait(const struct kvshm_leader *leader, const struct kvs_goal *goal)
{
    struct kvs_transfer_wait *wait = &leader->segment.header->transfer_wait;
    uint64_t now_ns = kvs_now_ns();

    atomic_store(&wait->rank,
                 goal->counter == KVS_GOAL_UNFENCED ? rank_with_orphans(leader) : goal->first_rank);
    if (!atomic_load(&wait->first_ns) || now_ns - atomic_load(&wait->last_ns) > KVS_S)
        atomic_store(&wait->first_ns, now_ns);
    atomic_store(&wait->last_ns, now_ns);
}

enum kvshm_status kvshm_transfer_wait(struct kvshm_leader *leader, uint32_t timeout_ms)
{
    enum kvshm_status status = kvs_leader_check(leader);

    if (!status)
        status = kvs_recover_check(leader);
    if (status)
        return status;

    uint32_t n_open = kvs_tickets_count(&leader->tickets);
    if (n_open == leader->plan->view.n_transfers || !leader->segment.params.n_ranks)
        return KVS_FAIL(KVSHM_INVALID, "group \"%s\" has no transfer that ranks could report",
                        leader->segment.name.text);

    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    while (!(status = kvs_tickets_collect(leader)) &&
           kvs_tickets_count(&leader->tickets) == n_open) {
        const struct kvs_goal goal = next_report_of_slowest(leader);
        uint64_t slice_end_ns = kvs_min64(deadline_ns, kvs_now_ns() + SLICE_NS);

        if (timeout_ms) /* a poll holds nobody up */
            show_wait(leader, &goal);
        status = kvs_ranks_wait(leader, &goal, slice_end_ns);
        if (status && (status != KVSHM_TIMED_OUT || slice_end_ns == deadline_ns))
            break;
    }
    return status;
}

enum kvshm_status kvshm_transfer_end(struct kvshm_leader *leader, uint64_t ticket,
                                     uint32_t valid_tokens)
{
    KVS_CHANGING(leader);
    enum kvshm_status status = kvs_leader_check(leader);

    if (status)
        return status;
    if (leader->segment.params.n_ranks)
        return KVS_FAIL(KVSHM_INVALID, "only the ranks of group \"%s\" can end its transfers",
                        leader->segment.name.text);

    struct kvs_ticket *open =
        ticket && leader->tickets.n_open ? slot_of(&leader->tickets, ticket) : NULL;
    if (!open || open->transfer.ticket != ticket || !open->published)
        return KVS_FAIL(KVSHM_STALE, "transfer %" PRIu64 " has ended, or was never published",
                        ticket);
    open->valid_tokens = valid_tokens;
    end_ticket(leader, open);
    return KVSHM_OK;
}

/* Returns false as soon as `visit` does. */
static bool visit_blocks(const struct kvshm_leader *leader,
                         bool (*visit)(const struct kvshm_leader *, int32_t block, void *),
                         void *state)
{
    const struct kvs_tickets *tickets = &leader->tickets;
    const struct kvs_ticket *ticket = tickets->slots;

    for (uint32_t i = 0; i < tickets->n_fenced; i++)
        if (!visit(leader, tickets->fenced[i], state))
            return false;
    for (uint32_t n_left = tickets->n_open; n_left; ticket++) {
        if (!ticket->transfer.ticket)
            continue;
        n_left--;
        for (uint32_t i = 0, node = ticket->first_node; i < ticket->transfer.n_moves; i++) {
            if (!visit(leader, tickets->nodes[node].move.block, state))
                return false;
            node = tickets->nodes[node].next;
        }
    }
    return true;
}

static bool count_down_if_alone(const struct kvshm_leader *leader, int32_t block, void *n_wanted)
{
    return leader->cache.pool.blocks[block].refs > leader->cache.pool.pins[block] ||
           --*(uint64_t *)n_wanted;
}

bool kvs_tickets_hold_alone(const struct kvshm_leader *leader, uint64_t n_blocks)
{
    return !visit_blocks(leader, count_down_if_alone, &n_blocks);
}

static bool count_hold(const struct kvshm_leader *leader, int32_t block, void *refs)
{
    (void)leader;
    ((uint32_t *)refs)[block]++;
    return true;
}

void kvs_tickets_count_holds(const struct kvshm_leader *leader, uint32_t *refs)
{
    visit_blocks(leader, count_hold, refs);
}
