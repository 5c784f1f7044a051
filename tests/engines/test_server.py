# SPDX-License-Identifier: Apache-2.0
"""examples/server.py with two ranks, through the official client and against transformers."""

import asyncio
import functools
import os
import signal
import subprocess
import sys
import unittest
from pathlib import Path

import openai
import torch
from test_example import slow
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvshm

SERVER = Path(__file__).parents[2] / "examples/server.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 600
N_ROWS = 32  # The server's max_seqs.
TOPICS = ["The ferry", "A beehive", "My neighbour", "The old map", "Fresh bread"]
PROMPTS = [f"{topic} {verb}" for topic in TOPICS for verb in ("is", "was once", "has", "needs")]
COUNTING = {"prompt": "1, 2, 3, 4,", "max_tokens": 2000}  # No test waits for its end.
CHAT = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"


@functools.cache
def reference():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(MODEL, padding_side="left")


def greedy(prompts, max_tokens):
    """Return transformers' tokens for each prompt, up to and including the end of its text."""
    model, tokenizer = reference()
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    rows = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    rows, eos = rows[:, inputs.input_ids.shape[1] :].tolist(), tokenizer.eos_token_id
    return [row[: row.index(eos) + 1] if eos in row else row for row in rows]


def decode(tokens):
    return reference()[1].backend_tokenizer.decode(tokens)


async def read(stream, n_chunks=None):
    """Return the choices of a stream's next chunks, by default of all."""
    choices = []
    while len(choices) != n_chunks and (chunk := await anext(stream, None)):
        choices += chunk.choices
    return choices


def text_of(choices, index=0):
    return "".join(choice.text for choice in choices if choice.index == index)


class Server:
    def __init__(self, *options):
        command = [sys.executable, SERVER, "--ranks", "2", "--port", "0", *options]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        _, self.url, _, _, self.name = self.process.stdout.readline().split()
        assert self.url.startswith("http://127.0.0.1:"), self.url

    def report(self):
        with kvshm.Inspector(self.name) as inspector:
            return inspector.report()

    def kill_rank(self, rank):
        os.kill(self.report().ranks[rank].pid, signal.SIGKILL)

    def stop(self, signo=signal.SIGTERM):
        """Return the exit status, and what is left in /dev/shm."""
        self.process.send_signal(signo)
        self.process.communicate(timeout=PATIENCE)
        return self.process.returncode, list(Path("/dev/shm").glob(f"*{self.name}*"))


class Case(unittest.IsolatedAsyncioTestCase):
    OPTIONS = ()

    @classmethod
    def setUpClass(cls):
        cls.server = Server(*cls.OPTIONS)
        cls.addClassCleanup(cls.server.stop)

    async def asyncSetUp(self):
        asyncio.get_running_loop().set_debug(False)
        self.client = openai.AsyncOpenAI(
            base_url=self.server.url,
            api_key="unused",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),  # No proxy.
        )
        self.addAsyncCleanup(self.client.close)

    def complete(self, prompt, priority=0, **options):
        options = {"model": MODEL, "temperature": 0, "extra_body": {"priority": priority}} | options
        return self.client.completions.create(prompt=prompt, **options)

    def stream(self, prompt, **options):
        return self.complete(prompt, stream=True, **options)

    async def until(self, condition):
        for _ in range(20 * PATIENCE):
            if condition(report := self.server.report()):
                return report
            await asyncio.sleep(0.05)
        self.fail(report)

    async def assert_nothing_is_left(self, first_step):
        report = await self.until(lambda r: not r.used_rows and r.published == r.committed)
        self.assertEqual(report.active_blocks, 0)
        # A request that was left running would have ended too, but only after all its steps.
        self.assertLess(report.committed - first_step, COUNTING["max_tokens"] / 2)


class Serving(Case):
    @classmethod
    def tearDownClass(cls):
        outcome = cls.server.stop(signal.SIGTERM)
        assert outcome == (0, []), outcome

    async def test_200_mixed_streams_match_transformers_through_the_kill_of_a_rank(self):
        expected = greedy(PROMPTS, 6)
        restarts = self.server.report().ranks[1].restarts
        first_step = self.server.report().committed

        async def stay(i):
            n, tokens = 1 + i % 3 // 2, expected[i % len(PROMPTS)]
            stream = await self.stream(PROMPTS[i % len(PROMPTS)], max_tokens=6, n=n, priority=i % 7)
            choices = await read(stream)
            self.assertEqual([text_of(choices, k) for k in range(n)], [decode(tokens)] * n)
            self.assertCountEqual([c.index for c in choices if c.finish_reason], range(n))

        async def leave(i):
            async with await self.stream(**COUNTING, n=1 + i % 3, priority=i % 7) as stream:
                await read(stream, i % 4)

        async def kill():
            await self.until(lambda r: r.committed > first_step + 8 and r.waiting_seqs > 100)
            self.server.kill_rank(1)

        await asyncio.gather(kill(), *(stay(i) if i % 9 else leave(i // 9) for i in range(200)))
        self.assertEqual(self.server.report().ranks[1].restarts, restarts + 1)
        await self.assert_nothing_is_left(first_step)

    async def test_urgent_requests_overtake_and_a_preempted_one_keeps_its_seed(self):
        first_step = self.server.report().committed
        seeded = {"prompt": "Once upon a time", "temperature": 1, "seed": 7, "max_tokens": 24}
        undisturbed = (await self.complete(**seeded)).choices[0].text
        readmissions = self.server.report().readmissions
        victim = await self.stream(**seeded, priority=9)
        start = await read(victim, 2)

        # These take every row, and the last ones wait. None ends, so urgent ones must preempt.
        dull = [await self.stream(**COUNTING, priority=5) for _ in range(N_ROWS + 2)]
        await read(dull[N_ROWS - 1], 1)
        earlier = [asyncio.create_task(read(stream, 1)) for stream in dull[-2:]]
        await asyncio.gather(*(self.complete(p, max_tokens=4, priority=-1) for p in PROMPTS[:4]))
        self.assertFalse(any(task.done() for task in earlier))

        for task in earlier:
            task.cancel()
        await asyncio.gather(*(stream.close() for stream in dull))
        self.assertEqual(text_of(start + await read(victim)), undisturbed)
        self.assertGreater(self.server.report().readmissions, readmissions)
        await self.assert_nothing_is_left(first_step)

    async def test_a_client_that_leaves_without_streaming_aborts_its_samples(self):
        first_step = self.server.report().committed
        request = asyncio.create_task(self.complete(**COUNTING, n=3))
        await self.until(lambda report: report.used_rows == 3)
        request.cancel()
        await self.assert_nothing_is_left(first_step)

    @slow
    async def test_streams_go_on_unchanged_when_a_rank_is_killed(self):
        seeded = {"prompt": "Once upon a time", "temperature": 1, "seed": 3, "n": 2}
        calm = await self.complete(**seeded, max_tokens=20)
        restarts = self.server.report().ranks[1].restarts
        expected = [decode(tokens) for tokens in greedy(PROMPTS[:4], 20)]

        streams = [await self.stream(prompt, max_tokens=20) for prompt in PROMPTS[:4]]
        streams.append(await self.stream(**seeded, max_tokens=20))
        starts = [await read(stream, 3) for stream in streams]
        self.server.kill_rank(1)
        self.assertGreater(self.server.report().used_rows, 0)
        late = await self.complete(PROMPTS[0], max_tokens=20)
        *outputs, samples = [a + await read(b) for a, b in zip(starts, streams, strict=True)]

        self.assertEqual([*map(text_of, outputs), late.choices[0].text], [*expected, expected[0]])
        self.assertEqual([text_of(samples, i) for i in range(2)], [c.text for c in calm.choices])
        self.assertEqual(self.server.report().ranks[1].restarts, restarts + 1)

    async def test_an_idle_server_closes_its_process_group_and_replaces_a_killed_rank(self):
        def has_gloo(report):
            names = Path(f"/proc/{report.ranks[1].pid}/task").glob("*/comm")
            try:
                return any("gloo" in name.read_text() for name in names)
            except OSError:  # A thread has just ended.
                return True

        await self.complete("Hello", max_tokens=1)
        await self.until(lambda report: not has_gloo(report))
        self.server.kill_rank(0)
        await self.until(lambda report: report.ranks[0].restarts and report.is_ready)
        answer = await self.complete(PROMPTS[1], max_tokens=4)
        self.assertTrue(has_gloo(self.server.report()))
        self.assertEqual(answer.choices[0].text, decode(greedy(PROMPTS[1:2], 4)[0]))

    async def test_samples_differ_and_have_the_logprobs_of_transformers(self):
        model, tokenizer = reference()
        prompt = tokenizer(", ".join(PROMPTS) + ". Then").input_ids  # It takes several chunks.
        options = {"temperature": 0.9, "n": 3, "logprobs": 2, "max_tokens": 6}
        answer, other = await asyncio.gather(
            *(self.complete(prompt, seed=seed, **options) for seed in (1, 2))
        )
        self.assertEqual(len({choice.text for choice in answer.choices + other.choices}), 6)
        self.assertEqual([choice.index for choice in answer.choices], [0, 1, 2])

        # Ranks that drew different tokens would have different KV, and so other log-probabilities.
        for choice in answer.choices:
            found = choice.logprobs
            tokens = [tokenizer(name).input_ids[0] for name in found.tokens]
            with torch.inference_mode():
                logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            for i, (token, row) in enumerate(zip(tokens, logits.log_softmax(-1), strict=True)):
                self.assertAlmostEqual(found.token_logprobs[i], row[token].item(), delta=1e-3)
                best = {decode([t]) for t in [token, *row.topk(2).indices.tolist()]}
                self.assertEqual(set(found.top_logprobs[i]), best)
                self.assertEqual(found.text_offset[i], len("".join(found.tokens[:i])))

    async def test_the_end_of_a_text_stops_a_request_and_counts_as_a_token(self):
        (tokens,) = greedy([CHAT], 64)
        answer = await self.complete(CHAT, max_tokens=64)
        choice, usage = answer.choices[0], answer.usage
        self.assertEqual((choice.text, choice.finish_reason), (decode(tokens), "stop"))
        n_prompt = len(reference()[1](CHAT).input_ids)
        self.assertEqual(
            (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens),
            (n_prompt, len(tokens), n_prompt + len(tokens)),
        )
        stream = await self.stream(CHAT, max_tokens=1, n=2, stream_options={"include_usage": True})
        *chunks, last = [chunk async for chunk in stream]
        self.assertEqual([chunk.choices[0].finish_reason for chunk in chunks], ["length"] * 2)
        self.assertEqual((last.choices, last.usage.completion_tokens), ([], 2))

    async def test_a_character_of_several_tokens_is_streamed_whole(self):
        prompt = "🐝" * 8
        (tokens,) = greedy([prompt], 8)
        for max_tokens in 7, 8:  # At least one of them ends within a character.
            choices = await read(await self.stream(prompt, max_tokens=max_tokens))
            self.assertEqual(text_of(choices), decode(tokens[:max_tokens]))
            self.assertEqual(choices[0].text, "")
            self.assertIn("🐝", [choice.text for choice in choices])

    async def test_bad_input_is_refused_in_the_format_of_openai(self):
        self.assertEqual([model.id async for model in self.client.models.list()], [MODEL])
        for status, param, change in (
            (400, "prompt", {"prompt": ""}),
            (400, "prompt", {"prompt": ["two", "texts"]}),
            (400, "prompt", {"prompt": [-1]}),
            (400, "prompt", {"prompt": [49152]}),
            (400, "prompt", {"max_tokens": 2048, "stream": True}),
            (400, "max_tokens", {"max_tokens": 0}),
            (400, "max_tokens", {"max_tokens": "1"}),
            (400, "temperature", {"temperature": -1}),
            (400, "n", {"n": 17}),
            (400, "logprobs", {"logprobs": 6}),
            (400, "priority", {"priority": 2**31}),
            (400, "seed", {"seed": 2**64}),
            (400, "stop", {"stop": "\n"}),
            (400, "top_p", {"top_p": 0.5}),
            (400, "echo", {"echo": True}),
            (404, "model", {"model": "another"}),
            (413, None, {"prompt": "a" * 200_000}),
        ):
            with self.subTest(param), self.assertRaises(openai.APIStatusError) as refusal:
                await self.complete(**{"prompt": "Hello"} | change)
            error = refusal.exception
            self.assertEqual((error.status_code, error.param), (status, param))
            self.assertEqual(error.type, "invalid_request_error")
        for body in b"{", b"[]", b"\xff", b'{"model": "m", "prompt": "\\ud800"}':
            with self.subTest(body), self.assertRaises(openai.BadRequestError):
                await self.client.post("/completions", cast_to=object, content=body)
        await self.complete("Hello", max_tokens=1, stop=None, top_p=1, echo=False, seed=None)


@slow
class Stopping(Case):
    async def test_ctrl_c_leaves_nothing_even_with_an_open_stream(self):
        stream = await self.stream(**COUNTING)
        await read(stream, 1)
        self.assertEqual(self.server.stop(signal.SIGINT), (0, []))
        await stream.close()


@slow
class Pipeline(Case):
    OPTIONS = ("--ranks", "4", "--stages", "2")

    async def test_streams_go_on_unchanged_when_a_rank_of_either_stage_is_killed(self):
        expected = [decode(tokens) for tokens in greedy(PROMPTS[:6], 20)]
        for rank in 1, 2:
            streams = [await self.stream(prompt, max_tokens=20) for prompt in PROMPTS[:6]]
            starts = [await read(stream, 3) for stream in streams]
            self.server.kill_rank(rank)
            outputs = [a + await read(b) for a, b in zip(starts, streams, strict=True)]
            self.assertEqual([*map(text_of, outputs)], expected)
            self.assertEqual(self.server.report().ranks[rank].restarts, 1)
