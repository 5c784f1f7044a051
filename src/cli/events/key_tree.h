/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The publisher's copy of what a group has cached, as a tree of prefixes. It turns the group's
 * events into ones that a router can place in an index of its own.
 */
#ifndef KVS_CLI_EVENTS_KEY_TREE_H
#define KVS_CLI_EVENTS_KEY_TREE_H

#include <kvshm/kvshm.h>

struct key_tree;

/* Gets an event for the subscribers, which is valid until it returns. Its first_token is not set.
 */
typedef void key_tree_output(void *context, const struct kvshm_event *event);

struct key_tree *key_tree_create(key_tree_output *output, void *context);
void key_tree_free(struct key_tree *tree);

/* Follow one event of the group. KVSHM_EVENT_SNAPSHOT comes out as KVSHM_EVENT_CLEARED. */
void key_tree_apply(struct key_tree *tree, const struct kvshm_event *event);

/* Put out KVSHM_EVENT_CLEARED and then every key, a prompt at a time. */
void key_tree_list(struct key_tree *tree);

#endif
