# SPDX-License-Identifier: Apache-2.0
"""Requests that make a small KV cache hit, evict, preempt, abort and reset.

Each function returns its completions, and asserts that the server did what the function is for.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from harness import eventually, prompt

MAX_TOKENS = 512


def wait_until_idle(server):
    eventually(lambda: not server.metric("vllm:num_requests_running"), "the requests to end")


def conversations(server):
    """Take turns, one request at a time, in conversations that together overflow the cache."""
    done = []
    histories = [prompt(0, 70) + prompt(user, 19 * user) for user in range(1, 6)]
    for turn, user in enumerate([0, 1, 0, 2, 3, 3, 4, 1, 4, 2, 0, 0]):
        done.append(server.complete(histories[user], 12))
        histories[user] += done[-1].tokens + prompt(10 + turn, 53)
    whole_blocks = histories[0][:128]
    done += [server.complete(whole_blocks, 2, cache_salt=salt) for salt in ("a", "a", "b")]
    first, again, other_salt = (each.cached_tokens for each in done[-3:])
    assert first == other_salt == 0 < again, (first, again, other_salt)
    return done


def crowd(server):
    """Admit more requests than can finish together."""
    before = server.metric("vllm:num_preemptions_total")
    prompts = [prompt(30 + user % 3, 33) + prompt(40 + user, 57 + user % 5) for user in range(10)]
    done = server.complete_batch(prompts, 76)  # With drafts, shorter answers may all fit in turn.
    assert server.metric("vllm:num_preemptions_total") > before
    return done


def aborts(server):
    """Hang up on requests while another runs, and then ask for what they left in the cache."""
    before = server.metric("vllm:request_success_total", finished_reason="length")
    prompts = [prompt(60 + user, 70 + user) for user in range(3)]
    with ThreadPoolExecutor() as pool:
        bystander = pool.submit(server.complete, prompt(60, 120), 24)
        for each in prompts:
            stream = server.stream(each, MAX_TOKENS - len(each))
            assert len(list(islice(stream, 3))) == 3
            stream.close()
    wait_until_idle(server)
    n_finished = server.metric("vllm:request_success_total", finished_reason="length") - before
    assert n_finished < 1 + len(prompts), "no request was aborted"
    done = server.complete_all(prompts, 2)
    assert any(each.cached_tokens for each in done)
    return [bystander.result(), *done]


def resets(server):
    """After a reset, only a connector's files can hit. It succeeds only if no block has leaked."""
    text = prompt(70, 150)
    first = server.complete(text, 2)
    server.reset(external=True)
    before = server.loaded_tokens()
    second = server.complete(text, 2)
    assert second.cached_tokens == server.loaded_tokens() - before
    return [first, second]


def forced_resets(server):
    """Reset the cache under a running request. Try again if the request ends first."""
    before = server.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor() as pool:
        for _ in range(10):
            request = pool.submit(server.complete, prompt(71, 100), 40)
            while not request.done() and not server.metric("vllm:num_requests_running"):
                pass
            was_refused = not server.try_reset()
            assert server.try_reset(running=True)
            done = request.result()
            if was_refused and server.metric("vllm:num_preemptions_total") > before:
                return [done]
    raise AssertionError("no reset was refused, or none preempted the request")


def reloads(server):
    """Empty the device's cache, so that hits can come only through the connector."""
    prompts = [prompt(80, 70) + prompt(81 + user, 50 + 30 * user) for user in range(4)]
    done = server.complete_batch(prompts, 4)
    server.reset()
    before = server.loaded_tokens()
    done += server.complete_batch(prompts * 2, 12)
    assert server.loaded_tokens() > before
    return done
