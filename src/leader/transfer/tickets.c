/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/transfer/tickets.h"

#include "src/leader/seq/load.h"

static struct kvs_header *header_of(const struct kvs_tickets *tickets)
{
    return tickets->ranks->segment->header;
}

static struct kvs_pool *pool_of(const struct kvs_tickets *tickets)
{
    return kvs_cache_pool(tickets->seqs->cache);
}

void kvs_tickets_init(struct kvs_tickets *tickets, struct kvs_seqs *seqs, struct kvs_ranks *ranks,
                      struct kvs_changes *changes)
{
    *tickets = (struct kvs_tickets){.seqs = seqs, .ranks = ranks, .changes = changes};
}

void kvs_tickets_carve(struct kvs_tickets *tickets, struct kvs_arena *arena,
                       const struct kvs_config *config)
{
    uint32_t n_moves = kvs_tickets_scratch_moves(config);

    if (!config->has_transfers)
        return;
    tickets->table = kvs_arena_take(arena, KVSHM_MAX_TRANSFERS, sizeof(*tickets->table));
    tickets->unused = kvs_arena_take(arena, KVSHM_MAX_TRANSFERS, sizeof(uint32_t));
    tickets->unsent = kvs_arena_take(arena, KVSHM_MAX_TRANSFERS, sizeof(uint32_t));
    tickets->nodes = kvs_arena_take(arena, kvs_tickets_max_moves(config), sizeof(*tickets->nodes));
    tickets->fenced = kvs_arena_take(arena, config->n_blocks, sizeof(*tickets->fenced));
    tickets->scratch = kvs_arena_take(arena, n_moves, sizeof(struct kvshm_move));
    tickets->lent = kvs_arena_take(arena, n_moves, sizeof(struct kvshm_move));
    tickets->receipts = kvs_arena_take(arena, n_moves, sizeof(*tickets->receipts));
}

void kvs_tickets_start(struct kvs_tickets *tickets)
{
    const struct kvs_config *config = &tickets->seqs->cache->config;
    const struct kvs_header *header = header_of(tickets);

    if (!config->has_transfers)
        return;
    for (uint32_t index = 0; index < KVSHM_MAX_TRANSFERS; index++)
        tickets->unused[index] = index;
    for (uint32_t node = 0; node < kvs_tickets_max_moves(config); node++)
        tickets->nodes[node].next = node + 1;
    /* Start where neither an earlier leader nor another worker group has its tickets. */
    tickets->n_issued =
        ((uint64_t)atomic_load(&header->leader_restarts) << 40) + (uint32_t)header->instance;
    tickets->connector = config->connector;
}

void kvs_tickets_end_wait(const struct kvs_tickets *tickets)
{
    atomic_store_explicit(&header_of(tickets)->transfer_wait.first_ns, 0, memory_order_relaxed);
}

/* Call this whenever a transfer has begun or ended. */
static void show_count(const struct kvs_tickets *tickets)
{
    kvs_tickets_end_wait(tickets);
    atomic_store_explicit(&header_of(tickets)->totals.open_transfers, kvs_tickets_count(tickets),
                          memory_order_relaxed);
}

void kvs_tickets_await_store(struct kvs_tickets *tickets, bool awaits)
{
    if (tickets->awaits_store == awaits)
        return;
    tickets->awaits_store = awaits;
    show_count(tickets);
}

/* A ticket takes consecutive nodes of the free list, so they are already linked in its order. */
static void add_move(struct kvs_tickets *tickets, struct kvs_ticket *ticket, uint32_t i)
{
    struct kvs_move_node *node = &tickets->nodes[tickets->free_node];

    node->move = tickets->scratch[i];
    node->receipt = tickets->receipts[i];
    tickets->free_node = node->next;
    tickets->n_used_nodes++;
    ticket->transfer.n_moves++;
    kvs_pool_pin(pool_of(tickets), node->move.block);
}

/* The ticket that is opened next, as yet with no moves. */
static struct kvs_ticket draft(struct kvs_tickets *tickets, enum kvshm_transfer_type type,
                               kvshm_seq seq)
{
    return (struct kvs_ticket){
        .transfer = {.ticket = ++tickets->n_issued * KVSHM_MAX_TRANSFERS +
                               tickets->unused[tickets->n_open],
                     .request_id = seq ? kvs_seq_record(tickets->seqs, seq)->info.request_id : 0,
                     .type = type},
        .seq = seq,
        .first_node = tickets->free_node,
        .valid_tokens = KVSHM_ALL_TOKENS,
    };
}

static uint64_t open_ticket(struct kvs_tickets *tickets, const struct kvs_ticket *ticket)
{
    uint32_t index = tickets->unused[tickets->n_open++];

    tickets->table[index] = *ticket;
    show_count(tickets);
    tickets->unsent[(*tickets->n_unsent)++] = index;
    return ticket->transfer.ticket;
}

uint64_t kvs_tickets_begin(struct kvs_tickets *tickets, enum kvshm_transfer_type type,
                           kvshm_seq seq, uint32_t n_moves)
{
    struct kvs_ticket ticket = draft(tickets, type, seq);

    /* Only the places are read back, so no connector can make a ticket pin other blocks. */
    memcpy(tickets->lent, tickets->scratch, n_moves * sizeof(*tickets->lent));
    ticket.transfer.n_moves = n_moves;
    tickets->connector.begin(tickets->connector.context, &ticket.transfer,
                             &kvs_seq_record(tickets->seqs, seq)->info, tickets->lent);
    ticket.transfer.n_moves = 0;
    for (uint32_t i = 0; i < n_moves; i++) {
        tickets->scratch[i].place = tickets->lent[i].place;
        if (type != KVSHM_TRANSFER_SAVE || tickets->scratch[i].place != KVSHM_NO_PLACE)
            add_move(tickets, &ticket, i);
    }
    return type == KVSHM_TRANSFER_SAVE && !ticket.transfer.n_moves ? 0
                                                                   : open_ticket(tickets, &ticket);
}

uint64_t kvs_tickets_begin_for_store(struct kvs_tickets *tickets, enum kvshm_transfer_type type,
                                     kvshm_seq seq, uint32_t n_moves)
{
    struct kvs_ticket ticket = draft(tickets, type, seq);

    ticket.is_of_store = true;
    for (uint32_t i = 0; i < n_moves; i++)
        add_move(tickets, &ticket, i);
    return open_ticket(tickets, &ticket);
}

/* Copy a ticket's moves into an array, and its receipts into `receipts`. Returns its last node. */
static uint32_t copy_moves(const struct kvs_tickets *tickets, const struct kvs_ticket *ticket,
                           struct kvshm_move *moves)
{
    uint32_t last = ticket->first_node;

    for (uint32_t i = 0, node = last; i < ticket->transfer.n_moves;
         node = tickets->nodes[node].next) {
        tickets->receipts[i] = tickets->nodes[node].receipt;
        moves[i++] = tickets->nodes[node].move;
        last = node;
    }
    return last;
}

struct kvs_sent kvs_tickets_send(struct kvs_tickets *tickets, struct kvshm_transfer *transfers,
                                 struct kvshm_move *moves)
{
    uint32_t n_transfers = *tickets->n_unsent;
    struct kvs_sent sent = {0};

    if (tickets->seqs->cache->config.has_transfers)
        kvs_tickets_end_wait(tickets);
    for (int of_store = 0; of_store <= 1; of_store++) {
        for (uint32_t i = 0; i < n_transfers; i++) {
            struct kvs_ticket *ticket = &tickets->table[tickets->unsent[i]];

            if (ticket->is_of_store != of_store)
                continue;
            ticket->published = true;
            *transfers = ticket->transfer;
            transfers++->first_move = sent.n_moves;
            copy_moves(tickets, ticket, moves + sent.n_moves);
            sent.n_moves += ticket->transfer.n_moves;
            sent.n_store_transfers += ticket->is_of_store;
            sent.n_store_moves += ticket->is_of_store ? ticket->transfer.n_moves : 0;
        }
    }
    for (uint32_t r = 0; n_transfers && r < tickets->ranks->n_ranks; r++)
        tickets->n_owed[r] += n_transfers;
    return sent;
}

static void release(struct kvs_tickets *tickets, struct kvs_ticket *ticket)
{
    uint32_t n_moves = ticket->transfer.n_moves;
    uint32_t last = copy_moves(tickets, ticket, tickets->scratch);

    for (uint32_t i = n_moves; i--;) { /* last block first, so that a prefix is evicted last */
        kvs_total_add(&header_of(tickets)->totals.saved_blocks,
                      ticket->transfer.type == KVSHM_TRANSFER_SAVE &&
                          tickets->scratch[i].end_tokens <= ticket->valid_tokens);
        kvs_pool_unpin(pool_of(tickets), tickets->scratch[i].block);
    }
    if (ticket->is_of_store)
        ticket->valid_tokens =
            tickets->store.end(tickets->store.context, ticket, tickets->scratch, tickets->receipts);
    else
        tickets->connector.end(tickets->connector.context, &ticket->transfer, tickets->scratch,
                               ticket->valid_tokens);
    if (n_moves) {
        tickets->nodes[last].next = tickets->free_node;
        tickets->free_node = ticket->first_node;
        tickets->n_used_nodes -= n_moves;
    }
    ticket->transfer.ticket = 0;
    tickets->unused[--tickets->n_open] = (uint32_t)(ticket - tickets->table);
    show_count(tickets);
}

void kvs_tickets_end(struct kvs_tickets *tickets, struct kvs_ticket *ticket)
{
    struct kvs_seq *seq = kvs_seq_record(tickets->seqs, ticket->seq);
    bool is_awaited = ticket->seq && seq->load.ticket == ticket->transfer.ticket;

    release(tickets, ticket);
    if (is_awaited)
        kvs_seq_end_load(tickets->seqs, seq, ticket->valid_tokens);
}

void kvs_tickets_cancel(struct kvs_tickets *tickets, uint64_t ticket)
{
    struct kvs_ticket *entry = kvs_tickets_entry(tickets, ticket);
    uint32_t n_kept = 0;

    for (uint32_t i = 0; i < *tickets->n_unsent; i++)
        if (&tickets->table[tickets->unsent[i]] != entry)
            tickets->unsent[n_kept++] = tickets->unsent[i];
    *tickets->n_unsent = n_kept;
    entry->valid_tokens = 0;
    release(tickets, entry);
}

void kvs_tickets_cancel_unsent(struct kvs_tickets *tickets)
{
    while (*tickets->n_unsent)
        kvs_tickets_cancel(tickets, tickets->table[tickets->unsent[0]].transfer.ticket);
}

void kvs_tickets_close(struct kvs_tickets *tickets)
{
    for (const struct kvs_ticket *ticket = tickets->table; tickets->n_open; ticket++) {
        if (!ticket->transfer.ticket)
            continue;
        tickets->n_open--;
        if (ticket->is_of_store)
            continue;
        copy_moves(tickets, ticket, tickets->scratch);
        tickets->connector.end(tickets->connector.context, &ticket->transfer, tickets->scratch, 0);
    }
}

/* Without transfers, only copies can have left pins, and they are over before a new step runs. */
void kvs_tickets_raise_fence(struct kvs_tickets *tickets)
{
    const struct kvs_config *config = &tickets->seqs->cache->config;
    struct kvs_pool *pool = pool_of(tickets);

    for (int32_t id = 1; (uint32_t)id < config->n_blocks; id++) {
        if (!kvs_pool_is_pinned(pool, id))
            continue;
        if (config->has_transfers)
            tickets->fenced[tickets->n_fenced++] = id;
        else
            kvs_pool_unpin(pool, id);
    }
    show_count(tickets);
}

void kvs_tickets_lift_fence(struct kvs_tickets *tickets)
{
    while (tickets->n_fenced)
        kvs_pool_unpin(pool_of(tickets), tickets->fenced[--tickets->n_fenced]);
    show_count(tickets);
}

/* Call `visit` for each pin of the fence and the tickets. Returns false as soon as it does. */
static bool visit_pins(const struct kvs_tickets *tickets,
                       bool (*visit)(const struct kvs_pool *, int32_t block, void *), void *state)
{
    const struct kvs_pool *pool = pool_of(tickets);
    const struct kvs_ticket *ticket = tickets->table;

    for (uint32_t i = 0; i < tickets->n_fenced; i++)
        if (!visit(pool, tickets->fenced[i], state))
            return false;
    for (uint32_t n_left = tickets->n_open; n_left; ticket++) {
        if (!ticket->transfer.ticket)
            continue;
        n_left--;
        for (uint32_t i = 0, node = ticket->first_node; i < ticket->transfer.n_moves; i++) {
            if (!visit(pool, tickets->nodes[node].move.block, state))
                return false;
            node = tickets->nodes[node].next;
        }
    }
    return true;
}

static bool count_down_unless_in_row(const struct kvs_pool *pool, int32_t block, void *n_wanted)
{
    return kvs_pool_is_in_a_row(pool, block) || --*(uint64_t *)n_wanted;
}

bool kvs_tickets_will_free(const struct kvs_tickets *tickets, uint64_t n_blocks)
{
    return !visit_pins(tickets, count_down_unless_in_row, &n_blocks);
}

static bool count_pin(const struct kvs_pool *pool, int32_t block, void *pins)
{
    (void)pool;
    ((uint32_t *)pins)[block]++;
    return true;
}

void kvs_tickets_count_pins(const struct kvs_tickets *tickets, uint32_t *pins)
{
    visit_pins(tickets, count_pin, pins);
}
