#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""A streaming OpenAI-style completions server on kvshm, for a tensor-parallel Llama model.

The script launches copies of itself as the leader and as each rank. The leader's one event loop
both serves HTTP and drives the steps. llama.py has the ranks, and completions.py the wire format.
"""

import argparse
import asyncio
import gc
import json
import math
import os
import signal
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from aiohttp import web

import kvshm
from completions import Choice, Refusal, Request, join, report_errors
from kv_format import KV_FORMAT

POOL = kvshm.Pool(block_tokens=16, max_seqs=32, max_seq_tokens=2048, max_step_tokens=256)
CHUNK_TOKENS = 32  # The model pads each entry to the longest, so long chunks would be wasteful.
MAX_OPEN_SAMPLES = 4096
MAX_BODY_BYTES = 128 << 10
DRAIN_S = 2  # How long open requests may go on after a signal to stop.
REST_S = 5  # An idle process group is closed after this, since gloo wakes 100 times a second.

Sampled = tuple[kvshm.Output, Any]  # A token, and its log-probabilities if they were asked for.


class Engine:
    """Runs the scheduler's steps, and hands each token to the task that waits for it."""

    def __init__(self, leader: kvshm.AsyncLeader, stop_tokens: list[int], folder: str) -> None:
        self.leader, self.stop_tokens, self.folder = leader, stop_tokens, folder
        self.scheduler = kvshm.Scheduler(leader, chunk_tokens=CHUNK_TOKENS)
        self.listeners: dict[int, asyncio.Queue[Sampled]] = {}  # Of the unfinished samples, by id.
        self.next_id = 0
        self.is_connected = False  # Whether the ranks have a process group that works.
        self.last_step_s = -math.inf

    def is_in_flight(self) -> bool:
        stats = self.leader.stats()
        return stats.published > stats.committed

    async def run(self) -> None:
        """Run steps for ever. Requests outlive a rank's death, and compute their KV again."""
        while True:
            try:
                await self.leader.wait_ranks_async(math.inf)
                if self.is_in_flight():  # A step has failed, though no rank has died.
                    await self.leader.discard_async(math.inf)
                while True:
                    await self.step()
            except (kvshm.PeerDead, kvshm.StepFailed) as error:
                print(f"Recovering: {error}", file=sys.stderr)
                self.is_connected = False

    async def step(self) -> None:
        is_needed = bool(self.listeners) or time.monotonic() < self.last_step_s + REST_S
        if is_needed != self.is_connected:
            path = f"{self.folder}/{uuid.uuid4()}" if is_needed else ""
            await self.leader.send_async(path.encode(), math.inf)
            self.is_connected = is_needed
            return

        with suppress(kvshm.Wait):
            while True:  # Until the pipeline is full, or there is nothing to do.
                self.scheduler.plan()
                self.leader.publish(self.leader.plan_tokens())
        if not self.is_in_flight():
            return await self.leader.changed()

        await self.leader.wait_async(math.inf)
        self.last_step_s = time.monotonic()
        reply = json.loads(self.leader.reply())
        for output in self.scheduler.commit(reply["tokens"]):
            self.listeners[output.request_id].put_nowait((output, reply["logprobs"][output.index]))
            if output.finish:
                del self.listeners[output.request_id]
        await asyncio.sleep(0)  # Serve the clients even if the next step is done already.

    async def generate(self, prompt: list[int], request: Request) -> AsyncGenerator[Sampled, None]:
        """Yield the tokens of all samples as they come. Closing it aborts what is left."""
        ids = range(self.next_id, self.next_id + request.n)
        self.next_id = ids.stop
        sampling = request.model_dump(include={"temperature", "seed", "logprobs"})
        seqs = self.scheduler.submit_samples(
            prompt,
            request.max_tokens,
            request.n,
            request_id=ids.start,
            stop_tokens=self.stop_tokens,
            priority=request.priority,
            data=json.dumps({**sampling, "first_id": ids.start}).encode(),
        )
        queue: asyncio.Queue[Sampled] = asyncio.Queue()
        self.listeners.update(dict.fromkeys(ids, queue))
        self.leader.notify()
        try:
            while not queue.empty() or any(i in self.listeners for i in ids):
                yield await queue.get()
        finally:
            for i, seq in zip(ids, seqs, strict=True):
                if self.listeners.pop(i, None):
                    self.scheduler.abort(seq)


class Api:
    """The HTTP handlers. aiohttp cancels a handler when its client disconnects."""

    def __init__(self, engine: Engine, model: str, tokenizer: Any) -> None:
        self.engine, self.model, self.tokenizer = engine, model, tokenizer

    async def models(self, _: web.Request) -> web.Response:
        model = {"id": self.model, "object": "model", "created": 0, "owned_by": "kvshm"}
        return web.json_response({"object": "list", "data": [model]})

    def check(self, request: Request) -> list[int]:
        """Return the prompt's tokens. A stream's status cannot change, so refuse all here."""
        if request.model != self.model:
            raise Refusal(f"the only model is {self.model}", "model", 404)
        prompt = request.prompt
        tokens: list[int] = self.tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt
        if not tokens or max(tokens) >= (n_ids := self.tokenizer.get_vocab_size()):
            raise Refusal(f"a token id is over {n_ids - 1}" if tokens else "no prompt", "prompt")
        if len(tokens) + request.max_tokens > (limit := self.engine.leader.pool.max_seq_tokens):
            raise Refusal(f"{len(tokens)} prompt tokens plus max_tokens exceed {limit}", "prompt")
        if len(self.engine.listeners) + request.n > MAX_OPEN_SAMPLES:
            raise Refusal("too many requests are open", status=429)
        return tokens

    async def complete(self, http: web.Request) -> web.StreamResponse:
        request = Request.model_validate_json(await http.read())
        prompt = self.check(request)
        head: dict[str, Any] = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion"}
        head |= {"created": int(time.time()), "model": self.model}
        choices = [Choice(self.tokenizer) for _ in range(request.n)]
        pieces: list[list[dict[str, Any]]] = [[] for _ in choices]
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send(**fields: Any) -> None:
            await stream.write(f"data: {json.dumps(head | fields)}\n\n".encode())

        with suppress(ConnectionError):
            if request.stream:
                await stream.prepare(http)
            async with aclosing(self.engine.generate(prompt, request)) as outputs:
                async for output, logprobs in outputs:
                    piece = choices[output.sample].add(output, logprobs)
                    pieces[output.sample].append(piece)
                    if request.stream:
                        await send(choices=[piece])

            n_tokens = sum(map(len, pieces))
            usage = {"prompt_tokens": len(prompt), "completion_tokens": n_tokens}
            usage["total_tokens"] = len(prompt) + n_tokens
            if not request.stream:
                return web.json_response(head | {"choices": [*map(join, pieces)], "usage": usage})
            if request.stream_options.include_usage:
                await send(choices=[], usage=usage)
            await stream.write_eof(b"data: [DONE]\n\n")
        return stream


def pool_of(args: argparse.Namespace) -> kvshm.Pool:
    return replace(POOL, store=args.store, kv_format=KV_FORMAT) if args.store else POOL


async def run_leader(args: argparse.Namespace) -> None:
    """Serve until this task is cancelled, which a signal does."""
    from transformers import AutoTokenizer, GenerationConfig

    tokenizer = AutoTokenizer.from_pretrained(args.model).backend_tokenizer
    eos = GenerationConfig.from_pretrained(args.model).eos_token_id
    gc.freeze()  # Or each full collection would walk all of transformers, and stall the streams.
    # An error leaves the ranks to the next leader, and a cancellation ends the worker group.
    with kvshm.AsyncLeader(n_stages=args.stages) as leader:
        await leader.wait_ranks_async(math.inf)
        leader.reserve(pool_of(args))  # The pool gets as many blocks as fit on every rank.
        engine = Engine(leader, [eos] if isinstance(eos, int) else eos or [], args.folder)
        api = Api(engine, args.model, tokenizer)
        app = web.Application(middlewares=[report_errors], client_max_size=MAX_BODY_BYTES)
        app.router.add_get("/v1/models", api.models)
        app.router.add_post("/v1/completions", api.complete)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=DRAIN_S / 2)
        await runner.setup()
        site = web.SockSite(runner, socket.socket(fileno=args.socket), backlog=1024)
        await site.start()
        print(f"Serving {site.name}/v1 as group {leader.name}", flush=True)
        steps = asyncio.create_task(engine.run())
        try:
            await asyncio.shield(steps)
        finally:
            await runner.cleanup()  # It waits twice for open requests, while the steps go on.
            steps.cancel()


async def until_signal(args: argparse.Namespace) -> None:
    task = asyncio.create_task(run_leader(args))
    for signo in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(signo, task.cancel)
    with suppress(asyncio.CancelledError):
        await task


def run_group(args: argparse.Namespace) -> int:
    """Launch the worker group, pass signals on to it, and return its exit status."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # The leader inherits the socket, so new clients wait while it starts or is replaced.
    listener = socket.create_server((args.host, args.port), backlog=1024)
    listener.set_inheritable(True)
    with listener, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *sys.argv, "--folder", folder]
        with kvshm.Launch(
            [*command, "--role", "rank"],
            args.ranks,
            leader_command=[*command, "--role", "leader", "--socket", str(listener.fileno())],
            name=args.name,
            grace_s=30,
            restarts=args.restarts,
        ) as group:
            for signo in signal.SIGINT, signal.SIGTERM:
                # A rank dies of SIGTERM in silence, but would print a traceback for SIGINT.
                signal.signal(signo, lambda *_: group.signal(signal.SIGTERM))
            return group.wait(math.inf).status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--ranks", type=int, default=1)
    parser.add_argument("--stages", type=int, default=1, help="divide the ranks into a pipeline")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 for any that is free")
    parser.add_argument("--name", help="the worker group's, as in `kvshm top NAME`")
    parser.add_argument("--kv-mib", type=int, default=256, help="KV memory of all ranks")
    parser.add_argument("--store", metavar="NAME", help="keep KV in `kvshm store serve NAME`")
    parser.add_argument("--restarts", type=int, default=3, help="how many deaths to survive")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    parser.add_argument("--socket", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.role:
        return run_group(args)
    if args.role == "leader":
        asyncio.run(until_signal(args))
    else:
        import llama

        llama.run_rank(args.model, args.kv_mib, pool_of(args))
    return 0


if __name__ == "__main__":
    sys.exit(main())
