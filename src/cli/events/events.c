/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm events: follow a group's KV events, and print or publish them. */
#include "src/cli/events/events.h"

#include <json.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static const char help[] =
    "usage: kvshm events NAME [OPTION...]\n"
    "\n"
    "Follow which keys a group has cached, until it ends. The first events are a\n"
    "snapshot. They go to standard output as JSON lines, or to ZeroMQ subscribers in\n"
    "vLLM's format. Events carry the prompts' token ids.\n"
    "\n"
    "  --wait SECONDS        how long to wait for the group (default: not at all)\n"
    "  --zmq                 publish; each of the options below implies it\n"
    "  --endpoint ADDRESS    to bind for subscribers (default: tcp://127.0.0.1:5557)\n"
    "  --replay-endpoint ADDRESS\n"
    "                        to bind for replays (default: tcp://127.0.0.1:5558)\n"
    "  --topic TOPIC         of every message (default: none)\n"
    "  --dp-rank N           the data-parallel rank to report (default: 0)\n"
    "  --whole-hashes        send each key's 32 bytes, not its last 8 as a number\n";

static volatile sig_atomic_t interrupted;

static void note_signal(int signo)
{
    (void)signo;
    interrupted = true;
}

bool events_interrupted(void)
{
    return interrupted;
}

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
    }
    if (event->type == KVSHM_EVENT_STORED)
        add_stored(line, event);
    puts(json_object_to_json_string_ext(line,
                                        JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE));
    json_object_put(line);
}

/* Output is flushed whenever the group pauses. */
static int print_events(struct kvshm_events *events)
{
    for (uint32_t timeout_ms = 0; !interrupted && !ferror(stdout);) {
        const struct kvshm_event *event;
        enum kvshm_status status = kvshm_events_next(events, timeout_ms, &event);

        if (status == KVSHM_OK)
            print_event(event);
        else if (status == KVSHM_TIMED_OUT)
            fflush(stdout);
        else
            return status == KVSHM_CLOSED ? EXIT_OK : fail_with(status);
        timeout_ms = status ? EVENTS_SLICE_MS : 0;
    }
    return EXIT_OK;
}

static int publish_events(struct kvshm_events *events, struct events_wire_opts *opts)
{
    opts->endpoint = opts->endpoint ? opts->endpoint : "tcp://127.0.0.1:5557";
    opts->replay_endpoint = opts->replay_endpoint ? opts->replay_endpoint : "tcp://127.0.0.1:5558";
    opts->topic = opts->topic ? opts->topic : "";
#ifdef HAVE_ZMQ
    return events_publish(events, opts);
#else
    (void)events;
    return FAIL(EXIT_FAILED, "this kvshm was built without libzmq and msgpack-c (Debian: "
                             "libzmq3-dev libmsgpack-dev), so it can only print events");
#endif
}

int cmd_events(int argc, char **argv)
{
    struct events_wire_opts wire = {0};
    double wait_s = 0;
    bool publishes = false;
    const struct option_spec options[] = {
        {"wait", .real = &wait_s, .most = 1000000},
        {"zmq", .flag = &publishes},
        {"endpoint", .text = &wire.endpoint},
        {"replay-endpoint", .text = &wire.replay_endpoint},
        {"topic", .text = &wire.topic},
        {"dp-rank", .count = &wire.dp_rank, .most = INT32_MAX},
        {"whole-hashes", .flag = &wire.whole_hashes},
    };
    const struct command_line line = {"events", help, options, COUNT(options), false};
    const struct sigaction action = {.sa_handler = note_signal,
                                     .sa_flags = (int)(SA_RESTART | SA_RESETHAND)};
    int first = parse_options(&line, argc, argv);
    struct kvshm_events *events;

    if (argc - first != 1)
        return FAIL(EXIT_USAGE, "events needs the name of one group; see kvshm events --help");

    enum kvshm_status status = kvshm_events_open(argv[first], (uint32_t)(wait_s * 1000), &events);
    if (status)
        return fail_with(status);

    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    publishes |=
        wire.endpoint || wire.replay_endpoint || wire.topic || wire.dp_rank || wire.whole_hashes;

    int exit_status = publishes ? publish_events(events, &wire) : print_events(events);
    kvshm_events_close(events);
    return exit_status;
}
