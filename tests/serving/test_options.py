# SPDX-License-Identifier: Apache-2.0
"""Options of a real server that show in something other than its output."""

import io
import json
import re
import unittest
import wave
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy
import openai
import zmq
from harness import BLOCK_TOKENS, PATIENCE_S, PLUGIN, Server, free_port, model, prompt

import kvshm


def replayed_events(port):
    """Return all events that vLLM's publisher has sent, as a router that joins late gets them."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo, socket.linger = PATIENCE_S * 1000, 0
        socket.connect(f"tcp://127.0.0.1:{port}")
        socket.send_multipart([b"", bytes(8)])
        events = []
        while payload := socket.recv_multipart()[-1]:
            events += msgspec.msgpack.decode(payload)[1]
        return events


def tone(hertz):
    """Return a WAV file with two seconds of a warbling tone."""
    seconds = numpy.arange(32000) / 16000
    samples = 9000 * numpy.sin(
        2 * numpy.pi * hertz * seconds + 60 * numpy.sin(hertz / 20 * seconds)
    )
    with io.BytesIO() as file:
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            sound.writeframes(samples.astype("<i2").tobytes())
        return file.getvalue()


class Options(unittest.TestCase):
    def serve_with_events(self, *flags):
        port = free_port()
        config = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": "inproc://events",
            "replay_endpoint": f"tcp://127.0.0.1:{port}",
        }
        flags += "--kv-events-config", json.dumps(config), "--num-gpu-blocks-override", 40
        with Server(model("full"), *flags, env={"KVSHM_EVICTION": "lru"}) as server:
            for seed in range(5):
                answer = server.complete(
                    prompt(seed, 300), 40, cache_salt="salt" * (seed % 2) or None
                )
            if PLUGIN[1] in flags:
                self.check_own_events(server, prompt(4, 300) + answer.tokens)
            server.reset()
            while (events := replayed_events(port))[-1]["type"] != "AllBlocksCleared":
                server.complete([1], 1)  # vLLM publishes only after a step.
        return events

    def check_own_events(self, server, tokens):
        """`kvshm events` must have the true tokens too, though the leader commits before them."""
        found = []
        with kvshm.EventReader(server.name, timeout=0) as reader, self.assertRaises(kvshm.TimedOut):
            while True:
                found.append(reader.next(0).tokens)
        self.assertIn(tokens[9 * BLOCK_TOKENS : 10 * BLOCK_TOKENS], found)

    def test_events_equal_those_of_stock(self):
        theirs = self.serve_with_events()
        # Within a step, kvshm caches one request's blocks before it takes new ones for it.
        self.assertCountEqual(self.serve_with_events(*PLUGIN), theirs)
        kinds = {event["type"] for event in theirs}
        self.assertEqual(kinds, {"BlockStored", "BlockRemoved", "AllBlocksCleared"})

    def test_an_automatic_length_is_one_that_fits(self):
        flags = "--max-model-len", -1, "--kv-cache-memory-bytes", 1 << 20, "--prefix-match-unit", 16
        with Server(model("state"), *PLUGIN, *flags) as server:
            longest = json.loads(server.get("/v1/models"))["data"][0]["max_model_len"]
            self.assertEqual(len(server.complete(prompt(1, longest - 4), 4).tokens), 4)
            stocks = int(re.search(r"max_model_len: reduced from \d+ to (\d+)", server.log())[1])
            self.assertIn(longest, range(stocks - 4 * BLOCK_TOKENS, stocks))

    def test_hits_inside_a_block_are_right(self):
        """With `whole_pages`, since vLLM's workers would copy too little, on stock as well."""
        flags = "--scheduler-cls", "whole_pages.Scheduler", "--prefix-match-unit", 8
        with Server(model("mamba2"), *flags) as server:
            for n_first, n_second in (90, 90), (75, 200):
                text = prompt(n_second, n_second)
                right = server.complete(text, cache_salt="apart")
                server.complete(text[:n_first])
                found = server.complete(text)
                self.assertEqual(found.cached_tokens, (n_first - 1) // 8 * 8)
                self.assertEqual(found.tokens, right.tokens)
                numpy.testing.assert_allclose(found.logprobs, right.logprobs, atol=1e-4)

    def test_whisper_transcribes_as_on_stock(self):
        def transcribe(*flags):
            with Server("openai/whisper-tiny", "--max-model-len", 448, *flags) as server:
                client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
                with ThreadPoolExecutor() as pool:
                    replies = pool.map(
                        lambda hertz: client.audio.transcriptions.create(
                            model="model",
                            file=("tone.wav", tone(hertz)),
                            language="en",
                            temperature=0,
                        ),
                        (200, 440, 1500),
                    )
                return [reply.text for reply in replies]

        theirs = transcribe()
        self.assertEqual(transcribe(*PLUGIN), theirs)
        self.assertGreater(len(set(theirs)), 1)
