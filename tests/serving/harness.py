# SPDX-License-Identifier: Apache-2.0
"""A real `vllm serve` on CPUs, for tests.

with Server(model("window"), *PLUGIN, "--tensor-parallel-size", 2) as server:
    server.complete(prompt(1, 200))
    assert server.complete(prompt(1, 200)).cached_tokens == 192
"""

import contextlib
import functools
import json
import os
import random
import re
import signal
import socket
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import fork_server
import psutil
from prometheus_client.parser import text_string_to_metric_families

PLUGIN = ("--scheduler-cls", "kvshm.vllm.Scheduler")
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 32
PATIENCE_S = 600
# A test's own flags come after these, and override them.
DEFAULT_FLAGS = (
    *("--host", "127.0.0.1", "--served-model-name", "model", "--enforce-eager"),
    *("--dtype", "float32", "--block-size", BLOCK_TOKENS, "--max-model-len", 1024),
    *("--max-num-seqs", 16, "--kv-cache-memory-bytes", 128 << 20),
    *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
)
FOLDER = tempfile.TemporaryDirectory(prefix="kvshm-serving-")
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(condition, what, timeout_s=PATIENCE_S):
    """Return the first true value of condition()."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@functools.cache
def model(kind, seed=0):
    """Return the folder of one of tiny_models.KINDS. Another seed gives other weights."""
    folder = Path(FOLDER.name, f"{kind}-{seed}")
    log = folder.with_suffix(".log")
    pid = fork_server.start("tiny_models", [kind, seed, folder], {}, log)
    eventually(lambda: fork_server.poll(pid) is not None, f"the model {kind}")
    if fork_server.poll(pid):
        raise RuntimeError(log.read_text())
    return str(folder)


def prompt(seed, n_tokens):
    """Return random token ids. With the same seed, a shorter prompt is a prefix of a longer one."""
    return random.Random(seed).choices(range(512), k=n_tokens)


def offloading(*secondary_tiers, cpu_bytes=64 << 20, connector=None, **extra):
    """Return the flags of vLLM's OffloadingConnector. A tier is like {"type": "fs", ...}."""
    if secondary_tiers:
        extra = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": secondary_tiers} | extra
    config = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": cpu_bytes} | extra,
    }
    return "--kv-transfer-config", json.dumps(config | (connector or {}))


def with_store(store, cpu_bytes, **options):
    """Return the flags of a server that has that store as a tier. The options are the tier's."""
    tier = {"type": "StoreTier", "module_path": "kvshm.vllm.tier", "store": store} | options
    connector = {
        "kv_connector": "StoreConnector",
        "kv_connector_module_path": "kvshm.vllm.tier_connector",
    }
    return offloading(tier, cpu_bytes=cpu_bytes, connector=connector)


class Completion(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int | None
    text: str


def completion(choice, cached_tokens):
    logprobs = (choice["logprobs"] or {}).get("token_logprobs")
    return Completion(choice["token_ids"], logprobs, cached_tokens, choice["text"])


class Server:
    """`vllm serve MODEL FLAGS` on a free loopback port, for a `with` block.

    Every model is served under the name "model". The server's KVSHM_NAME is self.name. Unless `env`
    gave it, that group is removed at the end of the block; stop() and kill() leave it. vLLM is
    imported before `env` applies, so `env` cannot change what is read at import, or the path.

    The model runner is V1. `runner_v2` gives the one that a GPU has by default, with its kernels
    in Triton's interpreter, which makes a step about ten times as slow.

    An exception in the block prints the end of the log. So does a failed start, which raises
    RuntimeError with that text.
    """

    def __init__(self, model, *flags, env=None, runner_v2=False):
        self.env = {"KVSHM_NAME": f"serving-{uuid.uuid4().hex[:12]}"} | (env or {})
        self.name = self.env["KVSHM_NAME"]
        self._owns_name = "KVSHM_NAME" not in (env or {})
        self._runner_v2 = runner_v2
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.arguments = ["serve", model, "--port", self.port, *DEFAULT_FLAGS, *flags]
        self.log_path = Path(FOLDER.name, f"{uuid.uuid4().hex}.log")
        self.log_path.touch()

    def __enter__(self):
        self.pid = fork_server.start(
            "vllm.entrypoints.cli.main", self.arguments, self.env, self.log_path, self._runner_v2
        )
        try:
            eventually(self._is_ready, "the server to start")
        except BaseException:
            self.kill()
            raise
        self._leftovers = self._vllm_segments()
        return self

    def __exit__(self, error_type, *unused):
        if error_type:
            print(self._log_tail(), file=sys.stderr)
        self.stop()
        for path in self._leftovers:
            Path(path).unlink(missing_ok=True)
        if self._owns_name:
            for path in Path("/dev/shm").glob(f"*{self.name}*"):
                path.unlink(missing_ok=True)

    def _vllm_segments(self):
        """Return vLLM's queues and host tier. It kills its engine before that has removed them."""
        maps = ""
        for pid in self.pids():
            with contextlib.suppress(OSError):
                maps += Path(f"/proc/{pid}/maps").read_text()
        return set(re.findall(r"/dev/shm/(?:psm|vllm_offload)_\S+", maps))

    def _is_ready(self):
        if (status := self.status()) is not None:
            raise RuntimeError(f"vllm serve exited with {status}:\n{self._log_tail()}")
        with contextlib.suppress(OSError):
            self.get("/health")
            return True
        return False

    def _log_tail(self):
        return "\n".join(self.log().splitlines()[-150:])

    def log(self):
        return self.log_path.read_text(errors="replace")

    def status(self):
        """Return the API server's exit status, or None while it runs."""
        return fork_server.poll(self.pid)

    def pids(self, title=""):
        """Return the server's live processes, or those titled like "EngineCore" or "Worker_TP1"."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(pid) == self.pid:
                    process = psutil.Process(pid)
                    is_live = process.status() != psutil.STATUS_ZOMBIE
                    if is_live and title in " ".join(process.cmdline()):
                        found.append(pid)
        return found

    def stop(self):
        """Send SIGTERM to the API server, and kill what outlives it. Return its exit status."""
        try:
            if self.status() is None:
                os.kill(self.pid, signal.SIGTERM)
            eventually(lambda: self.status() is not None, "the server to exit", 120)
            with contextlib.suppress(TimeoutError):
                eventually(lambda: not self.pids(), "its children to exit", 10)
        finally:
            self.kill()
        return self.status()

    def kill(self):
        """Send SIGKILL to all of the server's processes."""
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        eventually(lambda: self.status() is not None and not self.pids(), "the server to die")

    def open(self, path, body=None):
        """Return the response to a GET, or to a POST of body. An error status raises HTTPError."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            return HTTP.open(request, timeout=PATIENCE_S)
        except urllib.error.HTTPError as error:
            error.msg += ": " + error.read().decode()
            raise

    def get(self, path):
        with self.open(path) as response:
            return response.read().decode()

    def post(self, path, **body):
        with self.open(path, body) as response:
            return json.loads(response.read() or "null")

    def _body(self, prompt, max_tokens, options):
        greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        return {"model": "model", "prompt": prompt, "max_tokens": max_tokens} | greedy | options

    def complete(self, prompt, max_tokens=8, **options):
        """Complete token ids or a text greedily. The options are those of /v1/completions."""
        reply = self.post("/v1/completions", **self._body(prompt, max_tokens, options))
        details = reply["usage"]["prompt_tokens_details"] or {}
        return completion(reply["choices"][0], details.get("cached_tokens", 0))

    def complete_batch(self, prompts, max_tokens=8, **options):
        """Send the prompts in one request, so that they arrive together. cached_tokens is None."""
        reply = self.post("/v1/completions", **self._body(prompts, max_tokens, options))
        return [completion(choice, None) for choice in reply["choices"]]

    def complete_all(self, prompts, max_tokens=8, **options):
        """Complete the prompts at the same time."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda each: self.complete(each, max_tokens, **options), prompts))

    def stream(self, prompt, max_tokens, **options):
        """Yield the tokens as they come. Closing the generator aborts the request."""
        body = self._body(prompt, max_tokens, options | {"stream": True})
        with self.open("/v1/completions", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield from json.loads(line[6:])["choices"][0]["token_ids"]

    def metric(self, name, **labels):
        """Return the sum of a metric's samples with these labels. Raise KeyError if it has none."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics"))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        if not values:
            raise KeyError(f"/metrics has no {name} with {labels}")
        return sum(values)

    def loaded_tokens(self):
        """Return how many prompt tokens have come from the connector."""
        return self.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    def try_reset(self, running=False, external=False):
        """Return whether /reset_prefix_cache succeeded. It fails while blocks are in use."""
        query = f"reset_running_requests={running}&reset_external={external}"
        return self.post(f"/reset_prefix_cache?{query}")["success"]

    def reset(self, **options):
        eventually(lambda: self.try_reset(**options), "the prefix cache to be reset", 60)
