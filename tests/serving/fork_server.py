# SPDX-License-Identifier: Apache-2.0
"""Run modules in forks of one process that has imported vLLM, which is most of a server's start."""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NUMBA_DISABLE_JIT": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}
PRELOADED = [
    "vllm.v1.worker.cpu_worker",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.models.llama",
]
# With an empty list of devices, vLLM takes Triton to work, and chooses its V2 model runner.
TRITON = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
LOCK = threading.Lock()
PARENTS = {}


def start(module, arguments, environment, log, triton=False):
    """Run `python -m module` in a new session, with its output in the file log. Return its pid."""
    with LOCK:
        process = parent(triton)
    pid = ask(process, "start", module, [str(each) for each in arguments], environment, str(log))
    PARENTS[pid] = process
    return pid


def poll(pid):
    """Return a child's exit status as subprocess does, or None while it runs."""
    return ask(PARENTS[pid], "poll", pid)


@functools.cache
def parent(triton):
    path = filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")])
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(path)}
    process = subprocess.Popen(
        [sys.executable, __file__],
        env=environment | TRITON if triton else environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # It must outlive a Ctrl-C, to kill its children.
    )
    atexit.register(process.communicate)
    return process


def ask(process, *request):
    with LOCK:
        print(json.dumps(request), file=process.stdin, flush=True)
        reply = process.stdout.readline()
    if not reply:
        raise RuntimeError("the fork server has exited")
    return json.loads(reply)


def preload():
    for module in PRELOADED:
        importlib.import_module(module)
    importlib.import_module("cpu_shim").register()
    # vLLM would import itself again in a new process, only to keep CUDA out of this one.
    sys.modules["vllm.model_executor.models.registry"]._run_in_subprocess = lambda call: call()
    gc.freeze()


def answer_requests(replies):
    """Return in each child, with the request that started it. Exit when the input ends."""
    statuses = {}
    for line in sys.stdin:
        verb, *arguments = json.loads(line)
        if verb == "start":
            reply = os.fork()
            if reply == 0:
                return arguments
            statuses[reply] = None
        else:
            (pid,) = arguments
            if statuses[pid] is None and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                statuses[pid] = os.waitstatus_to_exitcode(ended[1])
            reply = statuses[pid]
        with contextlib.suppress(BrokenPipeError):
            os.write(replies, json.dumps(reply).encode() + b"\n")
    for pid, status in statuses.items():
        if status is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
    os._exit(0)


def redirect(descriptor, path, mode):
    with open(path, mode) as file:
        os.dup2(file.fileno(), descriptor)


def main():
    replies = os.dup(1)
    redirect(1, os.devnull, "w")
    gc.disable()
    preload()
    module, sys.argv[1:], environment, log = answer_requests(replies)
    gc.enable()
    os.setsid()
    os.close(replies)
    redirect(0, os.devnull, "r")
    redirect(1, log, "a")
    redirect(2, log, "a")
    os.environ.update(environment)
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    main()
