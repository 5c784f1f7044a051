# SPDX-License-Identifier: Apache-2.0
"""What an operator sees of a real server: its workers, its requests, its start and its end."""

import contextlib
import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
import unittest
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomllib
from harness import FOLDER, PLUGIN, Server, eventually, model, prompt

import kvshm

STALL_MS = 4000
GROUP = "vllm.general_plugins"


def show_entry_point():
    """Let the servers find the entry point of pyproject.toml, if kvshm is not installed."""
    if importlib.metadata.entry_points(group=GROUP, name="kvshm"):
        return
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    info = Path(FOLDER.name, "site", "kvshm-0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kvshm\nVersion: 0\n")
    target = project["entry-points"][GROUP]["kvshm"]
    (info / "entry_points.txt").write_text(f"[{GROUP}]\nkvshm = {target}\n")
    os.environ["PYTHONPATH"] = os.pathsep.join([str(info.parent), os.environ["PYTHONPATH"]])


show_entry_point()


def command(*arguments):
    """Run the kvshm command of the library in use."""
    library = os.environ.get("KVSHM_LIBRARY")
    program = [Path(library).parents[1] / "kvshm"] if library else [sys.executable, "-m", "kvshm"]
    return subprocess.run([*program, *arguments], capture_output=True, text=True)


def report(server):
    with kvshm.Inspector(server.name) as inspector:
        return inspector.report()


def watched(*flags):
    extension = "--worker-extension-cls", "hanging.Extension"
    return Server(model("full"), *PLUGIN, *extension, *flags, env={"KVSHM_STALL_MS": str(STALL_MS)})


@contextlib.contextmanager
def in_background(function, *args, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(function, *args, **kwargs)
        yield
        future.result()


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def held(server, method, *args):
    """Call a method of hanging.Extension with a file that exists until the block ends."""
    path = Path(FOLDER.name, uuid.uuid4().hex)
    path.touch()
    with in_background(server.post, "/collective_rpc", method=method, args=[str(path), *args]):
        try:
            yield
        finally:
            path.unlink()


@contextlib.contextmanager
def hanging(server, rank, **options):
    """Keep a request's step in the model of that rank."""
    path = Path(FOLDER.name, uuid.uuid4().hex)
    path.touch()
    server.post("/collective_rpc", method="hang_in_model", args=[str(path), str(rank)])
    n_admitted = report(server).admissions
    with in_background(server.complete, prompt(1, 40), **options):
        try:
            eventually(lambda: report(server).admissions > n_admitted, "the step")
            yield
        finally:
            path.unlink()


class Workers(unittest.TestCase):
    def assert_stalls(self, server, rank, pid, text):
        eventually(lambda: command("health", server.name).returncode, "a stall", 60)
        health = command("health", server.name)
        self.assertIn(f'rank {rank} of group "{server.name}" (pid {pid}, step ', health.stderr)
        self.assertIn(text, health.stderr)
        self.assertEqual(report(server).culprit, rank)
        self.assertRegex(command("inspect", server.name).stdout, rf"\n> +{rank} +{pid} ")
        sample = f'kvshm_rank_stalled{{group="{server.name}",rank="{rank}"}} 1\n'
        self.assertIn(sample, command("metrics", server.name).stdout)

    def assert_recovers(self, server):
        server.complete(prompt(2, 40))
        eventually(lambda: not command("health", server.name, "--ready").returncode, "health", 60)

        def is_level():
            seen = report(server)
            return all(rank.done == seen.published for rank in seen.ranks)

        eventually(is_level, "the workers to count the leader's steps", 60)

    def assert_stays_healthy(self, server, phase):
        def has_lasted():
            seen = report(server)
            self.assertEqual(seen.trouble, "")
            return all(rank.phase == phase and rank.age_ms > 1.5 * STALL_MS for rank in seen.ranks)

        eventually(has_lasted, f"the workers to be {phase}", 60)

    def check_two_ranks(self, flag, title):
        with watched(flag, 2) as server:
            for rank in 0, 1:
                (pid,) = server.pids(f"Worker_{title}{rank}")
                with hanging(server, rank):
                    self.assert_stalls(server, rank, pid, "s) has stalled: step ")
                self.assert_recovers(server)
            with contextlib.ExitStack() as stack, stopped(pid):
                stack.enter_context(in_background(server.complete, prompt(3, 40)))
                self.assert_stalls(server, 1, pid, "respond")
            self.assert_recovers(server)

    def test_a_hung_rank_is_named_and_not_its_peer_in_a_collective(self):
        self.check_two_ranks("--tensor-parallel-size", "TP")

    def test_a_hung_stage_is_named_and_not_the_other(self):
        self.check_two_ranks("--pipeline-parallel-size", "PP")

    def test_a_worker_in_the_engine_s_process_is_named_only_if_it_hangs(self):
        with watched() as server:
            (pid,) = server.pids("EngineCore")
            name = 'x\x1b[2J"\0\u00e9' + "y" * 200
            with hanging(server, 0, request_id="mine"):
                self.assert_stalls(server, 0, pid, "execute_model for")
                shown = command("inspect", server.name, "--request", "cmpl-mine").stdout
                self.assertRegex(shown, r" cmpl-mine-0-[0-9a-f]{8} +running")
            with hanging(server, 0, request_id=name):
                (shown,) = json.loads(command("inspect", server.name, "--json").stdout)["sequences"]
                self.assertEqual(shown["request_name"], 'cmpl-x?[2J"?\u00e9' + "y" * 113)
            with stopped(pid):
                self.assert_stalls(server, 0, pid, "has not responded")
            self.assert_recovers(server)

            # A pause, and then a long call, in the middle of a request.
            tokens = server.stream(prompt(4, 40), 900)
            next(tokens)
            server.post("/pause?mode=keep")
            self.assert_stays_healthy(server, "idle")
            server.post("/resume")
            with held(server, "load_slowly"):
                self.assert_stays_healthy(server, "busy")
            tokens.close()


class StartAndEnd(unittest.TestCase):
    def test_sigterm_and_ctrl_c_remove_the_group(self):
        for send, flags in (
            (lambda pid: os.kill(pid, signal.SIGTERM), ("--tensor-parallel-size", 2)),
            (lambda pid: os.killpg(pid, signal.SIGINT), ()),
        ):
            with Server(model("full"), *PLUGIN, *flags) as server:
                server.complete(prompt(1, 40))
                self.assertEqual(report(server).stall_ms, 150_000)
                send(server.pid)
                eventually(lambda server=server: not server.pids(), "the server to exit")
                self.assertNotIn(server.name, kvshm.list_groups())

    def test_the_group_of_an_engine_that_crashed_stays(self):
        with Server(model("full"), *PLUGIN) as server:
            os.kill(*server.pids("EngineCore"), signal.SIGKILL)
            eventually(lambda: not server.pids(), "the server to exit")
            self.assertIn("dead", command("health", server.name).stderr)

    def test_a_refusal_comes_before_an_engine_starts(self):
        weightless = Path(FOLDER.name, "weightless")
        shutil.copytree(model("full"), weightless, ignore=shutil.ignore_patterns("*.safetensors"))
        server = Server(weightless, *PLUGIN, "--kv-cache-metrics")
        with self.assertRaisesRegex(RuntimeError, "not support --kv-cache-metrics"), server:
            pass
        self.assertNotIn("EngineCore", server.log())


class EntryPoint(unittest.TestCase):
    """With a stand-in for another version of vLLM."""

    def run_with(self, scheduler_cls):
        script = f"""
import sys, types, _kvshm_vllm
class EngineArgs:
    scheduler_cls = {scheduler_cls!r}
    def create_engine_config(self, context):
        print(context, "kvshm" in sys.modules)
sys.modules["vllm"] = types.SimpleNamespace(__version__="0.1")
sys.modules["vllm.engine.arg_utils"] = types.SimpleNamespace(EngineArgs=EngineArgs)
_kvshm_vllm.register()
EngineArgs().create_engine_config("made")
"""
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    def test_it_imports_nothing_for_another_scheduler(self):
        for other in None, "other.Scheduler":
            self.assertEqual(self.run_with(other).stdout, "made False\n")

    def test_it_refuses_another_version_before_the_configuration_is_made(self):
        result = self.run_with("kvshm.vllm.Scheduler")
        self.assertRegex(result.stderr, "ImportError: kvshm.vllm is for vLLM .*, not 0.1")
        self.assertEqual(result.stdout, "")
