/* SPDX-License-Identifier: Apache-2.0 */
/* Prints each KV event as one line of JSON. */
#include "src/cli/events/print.h"

#include <json.h>
#include <stdio.h>
#include <stdlib.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/interrupt.h"
#include "src/cli/events/medium.h"

static json_object *key_json(const uint8_t *key)
{
    char hex[2 * KVSHM_KEY_BYTES];

    for (size_t i = 0; key && i < sizeof(hex); i++)
        hex[i] = "0123456789abcdef"[key[i / 2] >> (i % 2 ? 0 : 4) & 0xf];
    return key ? json_object_new_string_len(hex, sizeof(hex)) : NULL;
}

static json_object *tokens_json(const uint32_t *tokens, uint32_t n_tokens)
{
    json_object *array = json_object_new_array_ext((int)n_tokens);

    for (uint32_t i = 0; i < n_tokens; i++)
        json_object_array_add(array, json_object_new_uint64(tokens[i]));
    return array;
}

static void add_stored(json_object *line, const struct kvshm_event *event)
{
    json_object_object_add(line, "parent", key_json(event->parent));
    json_object_object_add(line, "kind", json_object_new_string(event->kind));
    json_object_object_add(line, "first_token", json_object_new_uint64(event->first_token));
    json_object_object_add(line, "tokens", tokens_json(event->tokens, event->n_tokens));
    if (event->n_peeked)
        json_object_object_add(line, "peeked",
                               tokens_json(event->tokens + event->n_tokens, event->n_peeked));
    if (event->adapter)
        json_object_object_add(line, "adapter", json_object_new_string(event->adapter));
}

static void print_event(const struct kvshm_event *event)
{
    static const char *const types[] = {
        [KVSHM_EVENT_STORED] = "stored",
        [KVSHM_EVENT_REMOVED] = "removed",
        [KVSHM_EVENT_CLEARED] = "cleared",
        [KVSHM_EVENT_SNAPSHOT] = "snapshot",
    };
    json_object *line = json_object_new_object();

    if (!line)
        exit(FAIL(EXIT_FAILED, "out of memory for an event"));
    json_object_object_add(line, "event", json_object_new_string(types[event->type]));
    if (event->type == KVSHM_EVENT_SNAPSHOT)
        json_object_object_add(line, "lost", json_object_new_uint64(event->n_lost));
    if (event->key) {
        json_object_object_add(line, "group", json_object_new_uint64(event->group));
        json_object_object_add(line, "key", key_json(event->key));
        json_object_object_add(line, "medium", json_object_new_string(event_medium(event)));
    }
    if (event->type == KVSHM_EVENT_STORED)
        add_stored(line, event);
    puts(json_object_to_json_string_ext(line,
                                        JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE));
    json_object_put(line);
}

/* Output is buffered while events keep coming, and flushed as soon as none is waiting. */
int events_print(struct kvshm_events *events)
{
    for (uint32_t timeout_ms = 0; !was_interrupted() && !ferror(stdout);) {
        const struct kvshm_event *event;
        enum kvshm_status status = kvshm_events_next(events, timeout_ms, &event);

        if (status == KVSHM_OK)
            print_event(event);
        else if (status == KVSHM_TIMED_OUT)
            fflush(stdout);
        else
            return status == KVSHM_CLOSED ? EXIT_OK : fail_with(status);
        timeout_ms = status ? INTERRUPT_POLL_MS : 0;
    }
    return EXIT_OK;
}
