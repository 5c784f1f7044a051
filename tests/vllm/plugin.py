# SPDX-License-Identifier: Apache-2.0
"""Run vLLM's scheduler with its own KV-cache manager and with kvshm's, on a simulated model.

With `lru`, both must schedule the same tokens into the same blocks in every step. With any
eviction, every read must find the right KV.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from itertools import count, islice, product
from pathlib import Path

import reference  # This sets vLLM's environment, so it must be imported first.

# isort: split
from vllm import config as configs
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

import kvshm
import model_specs
from connectors import Decoder, Offloading, Prefiller
from engine import (
    PLUGIN,
    Case,
    CheckedEngine,
    Engine,
    draw_requests,
    make_config,
    make_scheduler,
    serve,
)
from kvshm.vllm.config import check_options

KINDS = [
    *("full", "window", "sharded", "full+window", "full+chunked", "full+mamba", "full+mamba2"),
    "compressed+window+circular",
]


def case_of(kinds, **options):
    return Case(kinds, **{"n_blocks": 50 + 25 * len(kinds.split("+"))} | options)


def free_as_kvshm_does(engine):
    """Have vLLM free and cache blocks at the moments that docs/vllm.md lists for kvshm."""
    scheduler, manager = engine.scheduler, engine.scheduler.kv_cache_manager
    schedule, free = scheduler.schedule, manager.free

    def schedule_and_trim():
        plan = schedule()
        for name in plan.num_scheduled_tokens:
            manager.remove_skipped_blocks(name, scheduler.requests[name].num_computed_tokens)
        return plan

    def key_and_free(request):
        if request.num_computed_tokens:
            for group in manager.coordinator.single_type_managers:
                getattr(group, "_checkpoints", {}).pop(request.request_id, None)
            manager.cache_blocks(request, min(request.num_computed_tokens, request.num_tokens))
        free(request)

    if engine.case.kinds != "full":
        scheduler.schedule = schedule_and_trim
    if engine.case.overlaps:
        manager.free = key_and_free


def compare(engines, requests, rng=None, keys=None):
    """Check that stock and the plug-in decide alike in each step, by default in everything."""
    stock, _ = engines
    for theirs, mine in serve(engines, requests, rng):
        for key in keys or theirs:
            assert theirs[key] == mine[key], (stock.case, stock.counts, key, theirs[key], mine[key])
    for engine in engines:
        engine.close()
    return stock.counts


def check_equal(case, seed, n_requests):
    """In a tight pool, where that is possible. Otherwise compare the tokens in a roomy one."""
    keys = None
    is_roomy = case.drafter and case.kinds != "full"  # kvshm hears of accepted drafts later.
    if case.policy == "priority":  # It preempts inside the step, and the two free in another order.
        keys = "tokens", "preempted"
    elif is_roomy:
        case, keys = replace(case, n_blocks=8000), ("tokens", "counts")
    engines = CheckedEngine(case, None), CheckedEngine(case, PLUGIN)
    if not is_roomy:
        free_as_kvshm_does(engines[0])
    rng = random.Random(seed)
    return compare(engines, draw_requests(rng, case, n_requests), rng, keys)


def check_right(engine, seed, n_requests):
    rng = random.Random(seed)
    requests = draw_requests(rng, engine.case, n_requests)
    if isinstance(engine, Decoder):
        engine.serve(requests)
    else:
        for _ in serve([engine], requests, rng, resets=not engine.scheduler.connector):
            pass
    engine.close()
    return engine.counts


def check_scheduling(kinds, seed, n_requests):
    case = case_of(kinds)
    counts = Counter()
    for options in (
        {},
        {"overlaps": True},
        {"caching": False},
        {"caching": False, "policy": "priority"},
        {"stages": 2},
        {"drafter": "ngram"},
        {"drafter": "eagle", "overlaps": True},
        {"drafter": "eagle" if kinds == "window" else "mtp"},  # See unhashed-lookup in the docs.
    ):
        counts += check_equal(replace(case, **options), seed, n_requests)
    for options in (
        {"drafter": "ngram", "hash_tokens": 4 if "mamba" in kinds else None},
        {"drafter": "eagle", "overlaps": True, "stages": 2},
        {"drafter": "mtp", "overlaps": True, "policy": "priority"},
    ):
        engine = CheckedEngine(replace(case, eviction="adaptive", **options), PLUGIN)
        counts += check_right(engine, seed, n_requests)
    assert counts["hit_tokens"] and counts["preemptions"], counts
    assert 0 < counts["accepted"] < counts["drafts"], counts
    return counts


def note_offers(engine):
    manager = engine.scheduler.kv_cache_manager
    take, offers = manager.take_boundary_state_offloads, set()

    def take_and_note():
        taken = take()
        offers.update((name, g, n) for name, found in taken.items() for g, _, n in found)
        return taken

    manager.take_boundary_state_offloads = take_and_note
    return offers


def check_connectors(kinds, seed, n_requests):
    case = case_of(kinds, eviction="adaptive")
    hash_tokens = 4 if "mamba" in kinds else None
    busy = replace(case, overlaps=True, drafter="" if "chunked" in kinds else "eagle")
    counts = Counter()
    for variant in replace(case, hash_tokens=hash_tokens), busy:
        for engine in (
            Offloading(replace(variant, stages=1 + variant.overlaps), PLUGIN, role="kv_producer"),
            Offloading(variant, PLUGIN, in_step=True, failure_rate=0.2 * ("+" not in kinds)),
            Decoder(variant, PLUGIN, Prefiller(variant, PLUGIN), failure_rate=0.1),
        ):
            found = check_right(engine, seed, n_requests)
            assert found["loaded_tokens"], (variant, engine)
            counts += found
    assert counts["failed_loads"] and counts["preemptions"], counts

    # One request at a time, since vLLM lets a hit copy a block that its own step has yet to write.
    hash_tokens = 4 if kinds == "full+mamba" else None  # With checkpoints, vLLM has stale-state.
    roomy = replace(case, n_blocks=8000, max_seqs=1, eviction="lru", hash_tokens=hash_tokens)
    engines = Offloading(roomy, None), Offloading(roomy, PLUGIN)
    theirs, mine = map(note_offers, engines)
    compare(
        engines,
        draw_requests(random.Random(seed), case, n_requests // 2),
        keys=("tokens", "counts"),
    )
    assert theirs == mine and bool(mine) == ("mamba" in kinds), (case, theirs ^ mine)
    return counts


def follow_events(engine):
    """Return a router's view: for each group and hash, what was last stored under it."""
    blocks = {}

    def publish(batch):
        for event in batch.events:
            name = type(event).__name__
            if name == "AllBlocksCleared":
                blocks.clear()
                continue
            parent = getattr(event, "parent_block_hash", None)
            for i, digest in enumerate(event.block_hashes):
                if name == "BlockRemoved":
                    blocks.pop((event.group_idx, digest), None)
                    continue
                size, peeked = event.block_size, event.lookahead_token_ids
                facts = parent, event.token_ids[i * size : (i + 1) * size], event.extra_keys[i]
                blocks[event.group_idx, digest] = (
                    *facts,
                    peeked and peeked[i],
                    event.kv_cache_spec_kind,
                )
                parent = digest

    engine.scheduler.kv_event_publisher.publish = publish
    return blocks


def check_events(case):
    """Check that a router learns from the plug-in exactly what vLLM's manager has cached."""
    config = configs.KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    engines = [CheckedEngine(case, cls, kv_events_config=config) for cls in (None, PLUGIN)]
    free_as_kvshm_does(engines[0])
    for engine in engines:
        engine.submit = lambda number, *args, submit=engine.submit: submit(
            number, *args, cache_salt="salt" * (number % 2) or None
        )
    theirs, mine = map(follow_events, engines)
    pool, rng = engines[0].scheduler.kv_cache_manager.block_pool, random.Random(0)
    n_salted = 0
    for _ in serve(engines, draw_requests(rng, case, 60), rng):
        # vLLM's own events remove a hash that a duplicate still has, so its pool is the reference.
        # They also list the tokens of states that are not cached, so compare those with attention.
        for (_, digest), facts in mine.items():
            assert facts[:-1] == theirs.get((0, digest), facts)[:-1]
        assert all(mine[key][-1] == facts[-1] for key, facts in theirs.items() if key in mine)
        n_salted += any(facts[2] for facts in mine.values())
    assert set(theirs) <= set(mine) and n_salted
    assert len(mine) == len({block.block_hash for block in pool.blocks} - {None}) > 0
    assert engines[1].scheduler.kv_cache_manager.leader.stats().evictions
    for engine in engines:
        engine.close()


def check_held_prompts():
    """Check that a prefiller goes on while it holds many prompts for a decoder that is slow."""
    engine = Prefiller(Case("full", max_seqs=2), PLUGIN)
    for number in range(40):
        engine.submit(number, [8 + number] * 20)
        engine.step()
    assert len(engine.outputs) == len(engine.scheduler.requests) == 40
    engine.scheduler.shutdown()


def check_real_specs():
    """Check that the plug-in takes the cache groups of the models that models.json has."""
    for name, model in model_specs.load().items():
        found = [model_specs.decode(group["spec"]) for group in model["groups"]]
        found = [
            replace(spec, bounded_replay=False) if hasattr(spec, "bounded_replay") else spec
            for spec in found
        ]
        if any(isinstance(spec, reference.specs.CrossAttentionSpec) for spec in found):
            continue  # It needs a model's own processor, so a real server has to show it.
        has_states = any(isinstance(spec, reference.specs.MambaSpec) for spec in found)
        case = Case("mamba" if has_states else "full", 40000, max_len=16384, step_tokens=8192)
        case.block_tokens = min(spec.block_size for spec in found if spec.prefix_cacheable)
        engines = [Engine(case, cls, given_specs=found) for cls in (None, PLUGIN)]
        prompts = ((range(8, n), 4) for n in [12000] * 9 + [9000, 16000])
        assert compare(engines, prompts, keys=("tokens", "counts"))["hit_tokens"], name


def connector(name, **extra):
    options = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return {"kv_transfer_config": configs.KVTransferConfig(**options)}


def check_refusals():
    """Check that what is not served is refused from the options alone, with the reason."""
    simple = {"kv_connector": "SimpleCPUOffloadConnector", "kv_role": "kv_both"}
    metrics = configs.ObservabilityConfig(kv_cache_metrics=True)
    for reason, more in (
        ("--kv-cache-metrics", {"observability_config": metrics}),
        ("SimpleCPUOffloadConnector", connector("SimpleCPUOffloadConnector")),
        ("SimpleCPUOffloadConnector", connector("MultiConnector", connectors=[simple])),
    ):
        try:
            check_options(make_config(Case("full"), PLUGIN, **more))
        except kvshm.Invalid as error:
            assert reason in str(error), error
        else:
            raise AssertionError(f"{reason} was not refused")
    without_cache = make_scheduler(Case("full", overlaps=True, caching=False), PLUGIN, [])
    assert type(without_cache) is AsyncScheduler


def read_trace(path, limit):
    with open(path) as lines:
        for row in map(json.loads, islice(lines, limit)):
            tokens = [8 + number for number in row["hash_ids"] for _ in range(512)]
            yield tokens[: row["input_length"]], row["output_length"]


def check_session(case, n_prompt, **more):
    """Check that a streaming request can stop and then continue with more input.

    With asynchronous scheduling, a step beyond the stop token is already in flight by then.
    """
    engine = Engine(case, PLUGIN, **more)
    scheduler, manager = engine.scheduler, engine.scheduler.kv_cache_manager
    sample, n_sampled = engine.sample, count()

    def stop_once(plan):
        output = sample(plan)
        for tokens in filter(None, output):
            tokens[0] = 7 if next(n_sampled) == 5 else 9
        return output

    engine.sample = stop_once
    for tokens in range(10, 10 + n_prompt), range(500, 520):
        engine.submit(0, tokens, 100, resumable=True)
        for _ in range(12):
            decided = engine.step()
            # Workers keep a session's state from turn to turn, unless they are told to drop it.
            if tokens.start == 500 and any(start < n_prompt for _, start, _ in decided["new"]):
                assert "0" in decided["preempted"] or "mamba" not in case.kinds, (case, decided)
    while engine.in_flight:
        engine.take_output()
    request, seq = scheduler.requests["0"], manager._held["0"].seq
    manager.tell_output(request)
    assert manager.leader.get(seq).committed_tokens == request.num_computed_tokens > n_prompt + 25
    assert manager.leader.tokens(seq) == request.all_token_ids[:]
    manager.leader.audit()
    scheduler.shutdown()


def smallest_pool(case):
    """Return an engine with the smallest pool allowed, checking the error for each smaller one."""
    for n_blocks in count(case.max_len // 16 // 2 if case.kinds.startswith("full") else 4):
        try:
            return Engine(replace(case, n_blocks=n_blocks), PLUGIN)
        except kvshm.Invalid as error:
            too_short = rf"is {case.max_len}, .* only \d+ tokens in {n_blocks} blocks"
            assert re.search(f"{too_short}|one token needs", str(error)), error


def check_limits(case, rng):
    """Check that the engine survives the longest prompts, and sessions that grow too long."""
    engine = smallest_pool(case)
    scheduler, longest = engine.scheduler, case.max_len - 1

    def draw_tokens():
        return [9] * rng.choice(
            [1, longest, longest - rng.randrange(40), rng.randrange(1, longest)]
        )

    def run(n_steps):
        while n_steps and scheduler.has_requests():
            engine.step()
            n_steps -= 1

    for number in range(30):
        engine.submit(number, draw_tokens(), rng.randrange(1, 60), rng.randrange(3))
    run(100_000)
    for number in range(30, 50):
        n_errors = len(engine.errors)
        while len(engine.errors) == n_errors:
            engine.submit(number, draw_tokens()[: rng.choice([99, longest])], 9, resumable=True)
            run(rng.choice([0, 3, 100_000]))
    assert not scheduler.requests and not scheduler.kv_cache_manager.usage
    assert all(f"length of {case.max_len}" in error.message for error in engine.errors)
    scheduler.kv_cache_manager.leader.audit()
    scheduler.shutdown()


def check_recording(case):
    """Check that kvshm record has each request from its arrival, and each step's true time."""
    engine = Engine(replace(case, max_seqs=1), PLUGIN)
    command = [Path(sys.executable).with_name("kvshm"), "record", "--requests", "3"]
    name = engine.scheduler.kv_cache_manager.leader.name
    with subprocess.Popen([*command, name], stdout=subprocess.PIPE) as recorder:
        first = json.loads(recorder.stdout.readline())["engine"]
        for number in range(3):
            engine.submit(number, range(10, 50), 4)
        sample = engine.sample
        engine.sample = lambda plan: time.sleep(0.01) or sample(plan)
        while engine.scheduler.has_requests():
            engine.step()
        rows = list(map(json.loads, recorder.stdout))
    engine.scheduler.shutdown()

    assert first["max_step_tokens"] == case.step_tokens, first
    assert first["steps_in_flight"] == 1 + case.overlaps, first
    steps, requests = ([row for row in rows if key in row] for key in ("step_ms", "timestamp"))
    assert sum(step["tokens"] for step in steps) == 40 + 8 + 8 + 3 * 3, steps
    assert sum(step["step_ms"] for step in steps) >= 10 * len(steps), steps
    for number, row in enumerate(requests):
        assert (row["input_length"], row["output_length"]) == (40, 4), row
        assert row["hit_tokens"] == 32 * (number > 0) and row["hash_ids"] == requests[0]["hash_ids"]
        assert row["first_token_ms"] >= 10 + 40 * number, row  # It has waited for the others.
        assert row["timestamp"] <= requests[0]["timestamp"] + requests[0]["first_token_ms"], row
    assert len(requests) == 3 and len(requests[0]["hash_ids"]) == 2, requests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="Mooncake's conversation trace")
    parser.add_argument("--limit", type=int, default=200, help="of its requests")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--quick", action="store_true", help="fewer models and requests")
    args = parser.parse_args()

    n_requests = 40 if args.quick else 120

    check_refusals()
    check_held_prompts()
    if not args.quick:
        check_real_specs()
    for overlaps in False, True:
        check_recording(Case("full", overlaps=overlaps))
    for case in case_of("full", drafter="eagle"), case_of("full+mamba2", overlaps=True):
        check_events(case)
    for kinds in ("full", "window", "full+mamba2") if args.quick else KINDS:
        case, counts = case_of(kinds), Counter()
        for seed in range(args.seeds):
            counts += check_scheduling(kinds, seed, n_requests)
            if kinds.startswith(("full", "window")):
                counts += check_connectors(kinds, seed, n_requests)
            for overlaps, more in product(
                (False, True), ({"policy": "priority"}, {"drafter": "eagle"}, {})
            ):
                check_limits(replace(case, overlaps=overlaps, **more), random.Random(seed))
        for n_prompt in range(70, 76):
            drafter = "eagle" * (n_prompt % 2)
            check_session(replace(case, overlaps=n_prompt > 71, drafter=drafter), n_prompt)
        check_session(replace(case, overlaps=True), 70, **connector("NixlConnector"))
        print(f"{kinds}: {dict(counts)}")

    for overlaps in (False, True) if args.trace else ():
        case = Case("full", 65536, 131072, 256, 8192, overlaps)
        engines = Engine(case, None), Engine(case, PLUGIN)
        free_as_kvshm_does(engines[0])
        counts = compare(engines, read_trace(args.trace, args.limit))
        print(f"the trace, {'async' if overlaps else 'sync'}: equal in {dict(counts)}")
        for name, engine in zip(("vLLM", "kvshm"), engines, strict=True):
            mean, median = (1e6 * f(engine.seconds) for f in (statistics.mean, statistics.median))
            print(f"  a step with {name}'s manager: mean {mean:.0f} us, median {median:.0f} us")


if __name__ == "__main__":
    main()
