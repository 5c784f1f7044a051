# SPDX-License-Identifier: Apache-2.0
"""How well does kvshm size predict a real engine?

It records examples/server.py under chat traffic. From that recording alone, it predicts runs with
other pools and rates. Then it sends the same prompts to such servers, and times them as a client.
Each is also simulated with the cost of its own steps, to show how much of the error that explains.
It needs the engines of scripts/check-engines, and a machine that does nothing else.
"""

import argparse
import asyncio
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

import kvshm

SERVER = Path(__file__).parents[1] / "examples/server.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK_TOKENS = 32  # The server's. A scheduler's own settings are not in a recording.
SENTENCE_PARTS = (
    ["The ferry", "A baker", "My neighbour", "The old clock", "Our teacher", "A small dog"],
    ["carried", "painted", "found", "lost", "measured", "repaired", "sold", "described"],
    ["a red door", "seven apples", "the long bridge", "an empty map", "two letters", "the key"],
    ["at dawn", "in the rain", "last winter", "near the river", "by mistake", "for a friend"],
)


@dataclass(frozen=True)
class Sent:
    at_s: float
    prompt: str
    max_tokens: int
    first_token_s: float


@dataclass(frozen=True)
class Results:
    n_blocks: int
    hit_percent: float
    ttft_ms: dict[str, float]


class Client:
    """Sends streaming requests, and keeps each with the time to its first token."""

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self.http, self.url, self.start_s = http, url, time.monotonic()
        self.sent: list[Sent] = []

    async def ask(self, due_s: float, prompt: str, max_tokens: int) -> str:
        await asyncio.sleep(self.start_s + due_s - time.monotonic())
        body = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens}
        sent_s, pieces = time.monotonic(), []
        async with self.http.post(
            self.url, json=body | {"temperature": 0, "stream": True}
        ) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    pieces.append((time.monotonic(), json.loads(line[6:])["choices"][0]["text"]))
        self.sent.append(Sent(sent_s - self.start_s, prompt, max_tokens, pieces[0][0] - sent_s))
        return "".join(text for _, text in pieces)


def make_text(rng: random.Random, n_sentences: int) -> str:
    return "".join(" ".join(map(rng.choice, SENTENCE_PARTS)) + ". " for _ in range(n_sentences))


async def chat(client: Client, args: argparse.Namespace) -> None:
    """Chats of 2 to 6 turns on three system prompts, with pauses of about 8 requests' time."""
    rng = random.Random(args.seed)
    systems = [make_text(rng, 8) for _ in range(3)]

    async def converse(due_s: float, rng: random.Random) -> None:
        prompt = f"<|im_start|>system\n{rng.choice(systems)}"
        for _ in range(rng.randint(2, 6)):
            question = make_text(rng, rng.randint(2, 10)) + "Go on with the story."
            prompt += f"<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
            prompt += await client.ask(due_s, prompt, rng.randint(8, 32))
            due_s += rng.expovariate(args.rate / 8)

    starts = [rng.uniform(0, args.requests / args.rate) for _ in range(args.requests // 4)]
    await asyncio.gather(*(converse(at_s, random.Random(rng.random())) for at_s in starts))


async def repeat(client: Client, sent: list[Sent], speed: float) -> None:
    first_s = min(request.at_s for request in sent)
    await asyncio.gather(
        *(client.ask((r.at_s - first_s) / speed, r.prompt, r.max_tokens) for r in sent)
    )


async def drive(url: str, traffic: Any, *args: Any) -> list[Sent]:
    timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(
        timeout=timeout, connector=aiohttp.TCPConnector(limit=0)
    ) as http:
        client = Client(http, f"{url}/completions")
        await traffic(client, *args)
        return client.sent


@contextmanager
def running(command: list[Any], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)


@contextmanager
def serving(args: argparse.Namespace, kv_mib: int, recording: Path) -> Iterator[tuple[str, str]]:
    """Start a server, warm it up and record it. Yield its URL and its group's name."""
    command = [sys.executable, SERVER, "--port", "0", "--kv-mib", str(kv_mib)]
    with running(command, stdout=subprocess.PIPE) as server, recording.open("w") as out:
        assert server.stdout
        _, url, _, _, name = server.stdout.readline().split()
        asyncio.run(drive(url, repeat, [Sent(0, "Hello", 2, 0)], 1))
        with running([args.kvshm, "record", name], stdout=out) as recorder:
            while not recording.stat().st_size and recorder.poll() is None:
                time.sleep(0.1)
            yield url, name


def results_of(name: str, sent: list[Sent]) -> Results:
    """Take the hits from the leader's counters, and the times from the client."""
    with kvshm.Inspector(name) as inspector:
        report = inspector.report()
    cuts = statistics.quantiles([1000 * r.first_token_s for r in sent], n=100, method="inclusive")
    hit_percent = 100 * report.hit_tokens / report.prompt_tokens
    assert report.pool
    return Results(report.pool.n_blocks, hit_percent, {"p50": cuts[49], "p99": cuts[98]})


def predict(args: argparse.Namespace, recording: Path, *options: Any) -> Any:
    command = [args.kvshm, "size", recording, "--json", "--chunk-tokens", CHUNK_TOKENS, *options]
    return json.loads(subprocess.check_output(list(map(str, command))))


def compare(label: str, result: Any, real: Results) -> None:
    run = result["runs"][0]
    print(f"{label}: {run['blocks']} blocks, {run['rate']:.2f} req/s, {result['step_cost']}")
    print("           simulated       real")
    print(f"  hits      {run['hit_percent']:7.1f}%   {real.hit_percent:7.1f}%")
    for key, real_ms in real.ttft_ms.items():
        ms = run["ttft_ms"][key]
        print(f"  TTFT {key}  {ms:7.0f} ms {real_ms:7.0f} ms  {ms / real_ms - 1:+.0%}", flush=True)


def measure(args: argparse.Namespace, folder: Path) -> None:
    recording = folder / "first.jsonl"
    with serving(args, args.kv_mib, recording) as (url, name):
        sent = asyncio.run(drive(url, chat, args))
        real = results_of(name, sent)
    fitted = predict(args, recording)
    compare(f"{len(sent)} requests, as recorded", fitted, real)

    for change in args.changes:
        kv_mib, speed = change.split(":")
        own = folder / f"{change}.jsonl"
        with serving(args, int(kv_mib), own) as (url, name):
            real = results_of(name, asyncio.run(drive(url, repeat, sent, float(speed))))
        rate = fitted["runs"][0]["rate"] * float(speed)
        options = "--blocks", real.n_blocks, "--rate", f"{rate:f}"
        compare(f"{change}, predicted", predict(args, recording, *options), real)
        compare(
            f"{change}, with its own cost", predict(args, recording, *options, "--fit", own), real
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("changes", nargs="*", default=["48:1.25", "512:2"], metavar="MIB:SPEED")
    parser.add_argument("--kvshm", default="kvshm", help="the command")
    parser.add_argument("--kv-mib", type=int, default=96, help="of the recorded server")
    parser.add_argument("--rate", type=float, default=0.4, help="its requests a second")
    parser.add_argument("--requests", type=int, default=160)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the recordings there")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(args, args.keep or Path(folder))


if __name__ == "__main__":
    main()
