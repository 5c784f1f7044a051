/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A router finds a key's place from its parent and its tokens, and drops an event that lacks
 * either. But a store's events have no tokens, and a key can outlive its parent or arrive before
 * it. So the tree remembers the tokens of the keys that were in the pool, and which keys a router
 * could place. Once one of the others can be placed, it is removed and stored again. Storing alone
 * would not do, because routers count a key's copies.
 */
#include "src/cli/events/key_tree.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "src/cli/common/memory.h"

#define POOL (1U << KVSHM_TIER_POOL)

struct content {
    char *adapter;
    uint32_t n_tokens;
    uint32_t n_peeked;
    uint32_t tokens[];
};

struct node {
    uint8_t key[KVSHM_KEY_BYTES];
    struct content *content; /* this and `parent` are NULL until the pool has had the key */
    struct node *parent;
    struct node *child;
    struct node *sibling;
    uint32_t group;
    uint8_t held;   /* a bit for each tier that has the key */
    uint8_t placed; /* those of them in which a router has it */
    bool is_recent; /* some tier has had it since the last sweep */
};

struct group {
    char *kind;
    uint32_t span_tokens;
};

struct key_tree {
    key_tree_output *output;
    void *context;
    struct node **nodes;
    size_t n_nodes;
    size_t max_nodes;    /* until the next sweep */
    struct node **slots; /* a hash table of 2 * max_nodes */
    struct group *groups;
    uint32_t n_groups;
};

/* ---- The nodes ---- */

static struct node **slot_of(const struct key_tree *tree, const uint8_t *key, uint32_t group)
{
    uint64_t words[KVSHM_KEY_BYTES / sizeof(uint64_t)];
    uint64_t hash = group;

    /* An engine's own digests may differ in only a few bytes. */
    memcpy(words, key, sizeof(words));
    for (size_t i = 0; i < COUNT(words); i++) {
        hash = (hash ^ words[i]) * 0x9e3779b97f4a7c15U;
        hash ^= hash >> 32;
    }
    for (;; hash++) {
        struct node **slot = &tree->slots[hash % (2 * tree->max_nodes)];

        if (!*slot || ((*slot)->group == group && !memcmp((*slot)->key, key, KVSHM_KEY_BYTES)))
            return slot;
    }
}

static struct node *find_or_add(struct key_tree *tree, const uint8_t *key, uint32_t group)
{
    struct node **slot = slot_of(tree, key, group);

    if (!*slot) {
        *slot = tree->nodes[tree->n_nodes++] = must_alloc(1, sizeof(**slot));
        memcpy((*slot)->key, key, KVSHM_KEY_BYTES);
        (*slot)->group = group;
    }
    return *slot;
}

static void join_parent(struct node *node)
{
    node->sibling = node->parent->child;
    node->parent->child = node;
}

static void learn_content(struct key_tree *tree, struct node *node, const struct kvshm_event *event)
{
    size_t token_bytes = ((size_t)event->n_tokens + event->n_peeked) * sizeof(uint32_t);

    node->content = must_alloc(1, sizeof(*node->content) + token_bytes);
    node->content->adapter = event->adapter ? must_exist(strdup(event->adapter)) : NULL;
    node->content->n_tokens = event->n_tokens;
    node->content->n_peeked = event->n_peeked;
    memcpy(node->content->tokens, event->tokens, token_bytes);
    if (event->parent) {
        node->parent = find_or_add(tree, event->parent, event->group);
        join_parent(node);
    }
}

static void forget_content(struct node *node)
{
    if (node->content)
        free(node->content->adapter);
    free(node->content);
    node->content = NULL;
    node->parent = NULL;
}

static void learn_group(struct key_tree *tree, const struct kvshm_event *event)
{
    if (event->group >= tree->n_groups)
        tree->groups = must_resize(tree->groups, (size_t)event->group + 1, sizeof(*tree->groups));
    while (event->group >= tree->n_groups)
        tree->groups[tree->n_groups++] = (struct group){0};
    if (!tree->groups[event->group].kind)
        tree->groups[event->group] =
            (struct group){must_exist(strdup(event->kind)), event->span_tokens};
}

/*
 * Free the nodes that no tier has had since the last sweep, and make room for more. That delay
 * keeps a key's tokens while it moves to another tier, or while a snapshot lists the keys anew.
 */
static void sweep(struct key_tree *tree)
{
    size_t n_kept = 0;

    for (size_t i = 0; i < tree->n_nodes; i++) {
        tree->nodes[i]->child = NULL;
        if (!tree->nodes[i]->is_recent)
            forget_content(tree->nodes[i]);
    }
    for (size_t i = 0; i < tree->n_nodes; i++)
        if (tree->nodes[i]->parent)
            join_parent(tree->nodes[i]);
    for (size_t i = 0; i < tree->n_nodes; i++) {
        struct node *node = tree->nodes[i];

        if (node->is_recent || node->child) {
            node->is_recent = node->held;
            tree->nodes[n_kept++] = node;
        } else {
            free(node);
        }
    }
    tree->n_nodes = n_kept;
    tree->max_nodes = n_kept + n_kept / 4 + 1024;
    tree->nodes = must_resize(tree->nodes, tree->max_nodes, sizeof(struct node *));
    free(tree->slots);
    tree->slots = must_alloc(2 * tree->max_nodes, sizeof(struct node *));
    for (size_t i = 0; i < n_kept; i++)
        *slot_of(tree, tree->nodes[i]->key, tree->nodes[i]->group) = tree->nodes[i];
}

static void free_nodes(struct key_tree *tree)
{
    for (size_t i = 0; i < tree->n_nodes; i++) {
        forget_content(tree->nodes[i]);
        free(tree->nodes[i]);
    }
    tree->n_nodes = 0;
}

/* Go through the nodes under `top`, depth first. Those under `node` come only if it `descends`. */
static struct node *next_under(const struct node *top, struct node *node, bool descends)
{
    if (descends && node->child)
        return node->child;
    while (node != top && !node->sibling)
        node = node->parent;
    return node == top ? NULL : node->sibling;
}

/* ---- What routers have ---- */

/* Dynamo wants the parent of a pool's key in the pool. Otherwise any tier will do. */
static uint8_t placeable_tiers(const struct node *node)
{
    if (!node->content || (node->parent && !node->parent->placed))
        return 0;
    return !node->parent || node->parent->placed & POOL ? node->held : node->held & (uint8_t)~POOL;
}

static void put_out(const struct key_tree *tree, uint32_t type, const struct node *node,
                    unsigned tiers)
{
    struct kvshm_event event = {.type = type, .group = node->group, .key = node->key};

    if (type == KVSHM_EVENT_STORED && tiers) {
        event.kind = tree->groups[node->group].kind;
        event.span_tokens = tree->groups[node->group].span_tokens;
    }
    if (type == KVSHM_EVENT_STORED && node->content) {
        event.parent = node->parent ? node->parent->key : NULL;
        event.tokens = node->content->tokens;
        event.adapter = node->content->adapter;
        event.n_tokens = node->content->n_tokens;
        event.n_peeked = node->content->n_peeked;
    }
    for (; tiers >> event.tier; event.tier++)
        if (tiers >> event.tier & 1)
            tree->output(tree->context, &event);
}

static void store(struct key_tree *tree, const struct kvshm_event *event)
{
    if (tree->n_nodes + 2 > tree->max_nodes)
        sweep(tree);

    struct node *top = find_or_add(tree, event->key, event->group);
    uint8_t tier = (uint8_t)(1U << event->tier);

    learn_group(tree, event);
    if (event->tier == KVSHM_TIER_POOL && !top->content)
        learn_content(tree, top, event);
    top->held |= tier;
    top->is_recent = true;
    put_out(tree, KVSHM_EVENT_STORED, top, tier);

    for (struct node *node = top; node;) {
        uint8_t gained = placeable_tiers(node) & (uint8_t)~node->placed;
        uint8_t again = node == top ? gained & (uint8_t)~tier : gained;

        node->placed |= gained;
        put_out(tree, KVSHM_EVENT_REMOVED, node, again);
        put_out(tree, KVSHM_EVENT_STORED, node, again);
        node = next_under(top, node, gained);
    }
}

static void remove_key(struct key_tree *tree, const struct kvshm_event *event)
{
    struct node *top = *slot_of(tree, event->key, event->group);
    uint8_t tier = (uint8_t)(1U << event->tier);

    if (!top || !(top->held & tier))
        return;
    top->held &= (uint8_t)~tier;
    put_out(tree, KVSHM_EVENT_REMOVED, top, tier);

    /* With a key of the pool, Dynamo drops all that follow it. */
    for (struct node *node = top; node;) {
        bool descends = node->placed & tier & POOL;

        node->placed &= (uint8_t)~tier;
        node = next_under(top, node, descends);
    }
}

static void put_out_cleared(const struct key_tree *tree)
{
    tree->output(tree->context, &(struct kvshm_event){.type = KVSHM_EVENT_CLEARED});
}

void key_tree_apply(struct key_tree *tree, const struct kvshm_event *event)
{
    if (event->type == KVSHM_EVENT_STORED) {
        store(tree, event);
    } else if (event->type == KVSHM_EVENT_REMOVED) {
        remove_key(tree, event);
    } else if (event->type == KVSHM_EVENT_SNAPSHOT) {
        for (size_t i = 0; i < tree->n_nodes; i++)
            tree->nodes[i]->held = tree->nodes[i]->placed = 0;
        put_out_cleared(tree);
    } else {
        free_nodes(tree);
        sweep(tree);
        put_out_cleared(tree);
    }
}

void key_tree_list(struct key_tree *tree)
{
    put_out_cleared(tree);
    for (size_t i = 0; i < tree->n_nodes; i++) {
        struct node *top = tree->nodes[i];

        for (struct node *node = top; node && !top->parent; node = next_under(top, node, true)) {
            node->placed = placeable_tiers(node);
            put_out(tree, KVSHM_EVENT_STORED, node, node->held);
        }
    }
}

struct key_tree *key_tree_create(key_tree_output *output, void *context)
{
    struct key_tree *tree = must_alloc(1, sizeof(*tree));

    tree->output = output;
    tree->context = context;
    sweep(tree);
    return tree;
}

void key_tree_free(struct key_tree *tree)
{
    free_nodes(tree);
    for (uint32_t i = 0; i < tree->n_groups; i++)
        free(tree->groups[i].kind);
    free(tree->groups);
    free(tree->nodes);
    free(tree->slots);
    free(tree);
}
