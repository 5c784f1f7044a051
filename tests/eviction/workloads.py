# SPDX-License-Identifier: Apache-2.0
"""Generate differently shaped traffic, as traces for `kvshm size` and `kvshm replay`.

usage: workloads.py NAME [SEED] > trace.jsonl

The eviction policy's constants were chosen on TUNING. Keep HELD_OUT out of such choices: it shows
how the policy does on traffic that it was not made for.
"""

import itertools
import json
import random
import sys

TOKENS_PER_ID = 512


class Traffic:
    """Requests with their times. A text is its length and the ids of its whole runs of tokens."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.ids = itertools.count()
        self.requests = []

    def about(self, median, spread=0.7):
        return median * self.draw.lognormvariate(0, spread)

    def text(self, n_tokens, after=(0, ())):
        length = after[0] + int(n_tokens) + 1
        n_new = length // TOKENS_PER_ID - len(after[1])
        return length, after[1] + tuple(itertools.islice(self.ids, n_new))

    def arrivals(self, n, mean_gap):
        return itertools.accumulate(self.draw.expovariate(1 / mean_gap) for _ in range(n))

    def popular(self, items, skew):
        return self.draw.choices(items, [(1 + i) ** -skew for i in range(len(items))])[0]

    def send(self, seconds, prompt, median_output=200):
        """Returns the prompt followed by its answer."""
        length, ids = prompt
        output = int(self.about(median_output)) + 1
        last = (next(self.ids),) * (length % TOKENS_PER_ID > 0)
        self.requests.append((int(1000 * seconds), length, output, ids + last))
        return self.text(output - 1, prompt)


def start_of(text, n_tokens):
    return int(n_tokens), text[1][: int(n_tokens) // TOKENS_PER_ID]


def coding_agents(t):
    """Long contexts, bursts of tool calls between pauses, and now and then a compaction."""
    for now in range(0, 2400, 10):
        pace, is_busy = t.about(1, 0.5), True
        context = t.text(t.draw.randint(40_000, 110_000))
        for _ in range(int(t.about(20, 0.8)) + 1):
            if context[0] > 180_000:
                context = t.text(t.draw.randint(10_000, 30_000), start_of(context, 15_360))
            context = t.text(t.about(660, 1.3), t.send(now, context))
            is_busy = t.draw.random() < (0.85 if is_busy else 0.5)
            now += pace * (t.about(25, 0.5) if is_busy else t.about(150, 1))


def quick_tools(t):
    """Agents whose tools answer within seconds, and whose users take minutes."""
    prompts = [t.text(12_000) for _ in range(3)]
    for now in t.arrivals(250, 20):
        context = t.text(t.about(8000, 1), t.draw.choice(prompts))
        for _ in range(int(t.about(18, 0.9)) + 1):
            if context[0] < 150_000:
                context = t.text(t.about(900, 1.2), t.send(now, context))
            now += t.about(6, 1) if t.draw.random() < 0.88 else t.about(200, 1.2)


def rewriting_agents(t):
    """Each request replaces the end of the one before, and some start a short-lived helper."""
    system = t.text(15_000)
    for now in t.arrivals(220, 10):
        pace, context = t.about(30, 0.9), t.text(t.about(45_000, 0.5), system)
        for _ in range(int(t.about(15, 1)) + 1):
            if context[0] < 180_000:
                context = t.text(t.about(900, 1.2), context)
                t.send(now, t.text(t.about(500), context))
            if t.draw.random() < 0.3:
                t.send(now + 1, t.text(t.about(3000, 1)))
            now += pace * t.about(1, 1.1)


def documents(t):
    """Questions on documents, of which a few are popular."""
    system = t.text(1000)
    texts = [t.text(t.about(10_000), system) for _ in range(1500)]
    for now in t.arrivals(8000, 1):
        t.send(now, t.text(t.about(300, 1), t.popular(texts, 0.9)))


def recency(t):
    """The more recently a text was used, the likelier it is next. No policy beats LRU by much."""
    texts = []
    for now in t.arrivals(8000, 1):
        depth = int(t.draw.expovariate(1 / 60))
        is_new = depth >= len(texts) or t.draw.random() < 0.25
        texts.insert(0, t.text(t.about(8000)) if is_new else texts.pop(depth))
        t.send(now, t.text(100, texts[0]))


def evaluations(t):
    """The same few-shot prompts in the same order, over and over, among single requests."""
    texts = [t.text(t.about(6000, 0.4)) for _ in range(250)]
    for now in range(6000):
        t.send(now, t.text(200, texts[now % len(texts)]))
        if t.draw.random() < 0.3:
            t.send(now, t.text(t.about(5000)))


def tree_search(t):
    """Each problem grows a tree of partial solutions, mostly from its newer nodes."""
    for now in t.arrivals(200, 15):
        nodes = [t.text(t.about(5000))]
        for _ in range(int(t.about(30, 0.5))):
            nodes.insert(0, t.send(now, t.text(t.about(600), t.popular(nodes, 1)), 900))
            now += t.about(12)


def fan_out(t):
    """A planner hands its context to several workers, and goes on when the last has ended."""
    tools = t.text(6000)
    for now in t.arrivals(120, 30):
        plan = t.text(t.about(15_000), tools)
        for _ in range(t.draw.randint(1, 6)):
            plan, ends = t.send(now, plan), []
            for _ in range(t.draw.randint(2, 6)):
                at, work = now + t.about(5), plan if t.draw.random() < 0.5 else tools
                for _ in range(t.draw.randint(1, 7)):
                    work = t.send(at, t.text(t.about(2500), work))
                    at += t.about(15)
                ends.append(at)
            now, plan = max(ends), t.text(t.about(2000), plan)


def completions(t):
    """An editor sends the file up to the cursor, which mostly moves little, in spells of typing."""
    for now in t.arrivals(150, 20):
        project = t.text(t.about(4000))
        files = [t.text(t.about(9000), project) for _ in range(4)]
        for _ in range(int(t.about(8))):
            f = t.popular(range(len(files)), 1.5)
            for _ in range(int(t.about(5)) + 1):
                kept = max(project[0], files[f][0] - t.about(400, 1.5))
                files[f] = t.text(files[f][0] - kept + 20, start_of(files[f], kept))
                t.send(now, files[f], 30)
                now += t.about(4)
            now += t.about(90, 1)


def news(t):
    """Articles whose readers come in a wave and fade, and reports that are due at fixed times."""
    for published in t.arrivals(900, 5):
        article = t.text(t.about(7000))
        for _ in range(min(int(t.draw.paretovariate(1.1)), 300)):
            t.send(published + t.about(120, 1.3), t.text(t.about(150), article))
    for _ in range(60):
        report, period = t.text(t.about(20_000)), t.draw.choice([60, 300, 900])
        for now in range(t.draw.randrange(period), 4500, period):
            t.send(now, t.text(t.about(1500), report))


def support_desk(t):
    """Short chats of many tenants, each with its own instructions. The load swells and ebbs."""
    tenants = [t.text(t.about(2500)) for _ in range(200)]
    for at in t.arrivals(3000, 1):
        now, chat = at + abs(at % 1000 - 500) * 0.8, t.popular(tenants, 1.1)
        for _ in range(int(t.draw.expovariate(1 / 2.5)) + 1):
            chat = t.send(now, t.text(t.about(250, 1.2), chat), 350)
            now += t.about(40, 0.9)


TUNING = {
    f.__name__: f
    for f in (coding_agents, quick_tools, rewriting_agents, documents, recency, evaluations)
}
HELD_OUT = {f.__name__: f for f in (tree_search, fan_out, completions, news, support_desk)}


def generate(name, seed=1):
    """The requests of a workload, as rows of a trace."""
    traffic = Traffic(seed)
    (TUNING | HELD_OUT)[name](traffic)
    return [
        {"timestamp": ms, "input_length": length, "output_length": output, "hash_ids": ids}
        for ms, length, output, ids in sorted(traffic.requests)
    ]


if __name__ == "__main__":
    for row in generate(sys.argv[1], *map(int, sys.argv[2:])):
        print(json.dumps(row))
