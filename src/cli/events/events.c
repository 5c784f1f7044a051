/* SPDX-License-Identifier: Apache-2.0 */
/* Parses the options of kvshm events, and chooses between printing and publishing. */
#include "src/cli/events/events.h"

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/interrupt.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/options.h"
#include "src/cli/events/print.h"
#include "src/cli/events/publish.h"

static const char help[] =
    "usage: kvshm events NAME [OPTION...]\n"
    "\n"
    "Follow which keys a group has cached in its pool and its store, until it ends.\n"
    "The first events are a snapshot. They go to standard output as JSON lines, or to\n"
    "ZeroMQ subscribers in vLLM's format. Events carry the prompts' token ids.\n"
    "\n"
    "  --wait SECONDS        how long to wait for the group (default: not at all)\n"
    "  --zmq                 publish; each of the options below implies it\n"
    "  --endpoint ADDRESS    to bind for subscribers (default: tcp://127.0.0.1:5557)\n"
    "  --replay-endpoint ADDRESS\n"
    "                        to bind for replays (default: tcp://127.0.0.1:5558)\n"
    "  --connect ADDRESS     of a subscriber that binds; turns off the two defaults\n"
    "  --topic TOPIC         of every message (default: none; llm-d: kv@POD@MODEL)\n"
    "  --dp-rank N           the data-parallel rank to report (default: 0)\n"
    "  --whole-hashes        send each key's 32 bytes, not its last 8 as a number\n";

static int publish_events(struct kvshm_events *events, struct publish_opts *opts)
{
    struct channel_opts *channel = &opts->channel;

    if (!channel->subscriber && !channel->endpoint)
        channel->endpoint = "tcp://127.0.0.1:5557";
    if (!channel->subscriber && !channel->replay_endpoint)
        channel->replay_endpoint = "tcp://127.0.0.1:5558";
    channel->topic = channel->topic ? channel->topic : "";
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
    struct publish_opts opts = {0};
    double wait_s = 0;
    bool publishes = false;
    const struct option_spec options[] = {
        {"wait", .real = &wait_s, .most = 1000000},
        {"zmq", .flag = &publishes},
        {"endpoint", .text = &opts.channel.endpoint},
        {"replay-endpoint", .text = &opts.channel.replay_endpoint},
        {"connect", .text = &opts.channel.subscriber},
        {"topic", .text = &opts.channel.topic},
        {"dp-rank", .count = &opts.dp_rank, .most = INT32_MAX},
        {"whole-hashes", .flag = &opts.whole_hashes},
    };
    const struct command_line line = {"events", help, options, COUNT(options), false};
    int first = parse_options(&line, argc, argv);
    struct kvshm_events *events;

    if (argc - first != 1)
        return FAIL(EXIT_USAGE, "events needs the name of one group; see kvshm events --help");

    enum kvshm_status status = kvshm_events_open(argv[first], (uint32_t)(wait_s * 1000), &events);
    if (status)
        return fail_with(status);

    catch_interrupts();
    publishes |= opts.channel.endpoint || opts.channel.replay_endpoint || opts.channel.subscriber ||
                 opts.channel.topic || opts.dp_rank || opts.whole_hashes;

    int exit_status = publishes ? publish_events(events, &opts) : events_print(events);
    kvshm_events_close(events);
    return exit_status;
}
