# SPDX-License-Identifier: Apache-2.0
"""Run `kvshm bench store`, fio and the installed peers in turns, and print Markdown tables.

Each figure is a median over the rounds, and each ratio is taken within a round. A peer runs in a
network namespace that has only loopback, with its usage reports off.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from spread import Figures, brief

# The JSON of `kvshm bench store`. The others take their sizes from it.
Bench = dict[str, Any]
# For each program, its figures for each size of object.
Round = dict[str, list[Figures]]


@dataclass(frozen=True)
class Peer:
    title: str
    run: str  # a function of store_peer_runs.py
    module: str  # the option of this name gives the Python that has it


PEERS = (
    Peer("vLLM fs", "vllm_fs", "vllm"),
    Peer("LMCache fs_native", "lmcache_fs", "lmcache"),
    Peer("LMCache server", "lmcache_server", "lmcache"),
    Peer("Mooncake", "mooncake", "mooncake"),
    Peer("SGLang file", "sglang_file", "sglang"),
)
WORK = {
    "lookup_us": "Look up 256 keys, us",
    "put_gb_s": "Put, GB/s",
    "get_gb_s": "Get from memory, GB/s",
    "disk_get_gb_s": "Get from disk, GB/s",
}
# A figure, the programs with whose best it is compared, and how many times as fast it should be.
TARGETS = (
    ("lookup_us", (*(peer.title for peer in PEERS), "Valkey"), 50),
    ("put_gb_s", ("memcpy",), 0.85),
    ("get_gb_s", ("memcpy",), 0.85),
    ("put_gb_s", ("LMCache server",), 2),
    ("get_gb_s", ("LMCache server",), 2),
    ("disk_get_gb_s", ("fio",), 0.9),
    ("disk_get_gb_s", ("vLLM fs", "LMCache fs_native"), 1),
)
RESTART_TARGET_S = 2
FIO_SETTINGS = (("psync", 1), ("libaio", 16), ("libaio", 64), ("io_uring", 16), ("io_uring", 64))
QUIET = {
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Fio:
    """Sequential direct reads of one file, with the fastest of FIO_SETTINGS for each size."""

    def __init__(self) -> None:
        self.best: dict[int, tuple[str, int]] = {}

    def __call__(self, bench: Bench, folder: Path) -> list[Figures]:
        def rate(action: str, block_bytes: int, setting: tuple[str, int]) -> float:
            command = ["fio", "--name=data", "--output-format=json", "--direct=1", f"--rw={action}"]
            command += [f"--size={bench['data_bytes']}", f"--bs={block_bytes}"]
            command += [f"--ioengine={setting[0]}", f"--iodepth={setting[1]}"]
            done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
            if done.returncode:  # as for io_uring in Docker
                return 0
            return float(json.loads(done.stdout)["jobs"][0][action]["bw_bytes"]) / 1e9

        if not rate("write", 1 << 21, FIO_SETTINGS[0]):
            sys.exit(f"fio cannot write to {folder} with direct I/O")
        figures = []
        for size in bench["sizes"]:
            read = partial(rate, "read", size["object_bytes"])
            if size["object_bytes"] not in self.best:
                self.best[size["object_bytes"]] = max(FIO_SETTINGS, key=read)
            setting = self.best[size["object_bytes"]]
            figures.append({"disk_get_gb_s": median(read(setting) for _ in range(3))})
        return figures


def isolated(*command: str) -> list[str]:
    unshare = ["unshare", "--net"] + (["--map-root-user"] if os.geteuid() else [])
    return [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]


def run_peer(python: str, run: str, bench: Bench, folder: Path) -> list[Figures]:
    script = Path(__file__).with_name("store_peer_runs.py")
    command = isolated(python, str(script), run, str(folder), json.dumps(bench))
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if done.returncode:
        sys.exit(f"{done.stdout.decode(errors='replace')[-4000:]}\n{run} has failed")
    figures: list[Figures] = json.loads((folder / "figures.json").read_text())
    return figures


def succeeds(command: list[str]) -> bool:
    if not shutil.which(command[0]):
        return False
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


Program = Callable[[Bench, Path], list[Figures]]


def find_programs(args: argparse.Namespace, notes: list[str]) -> dict[str, Program]:
    """Return those that can run here, and add a note on each of the others."""
    programs: dict[str, Program] = {}
    if shutil.which("fio"):
        programs["fio"] = Fio()
    else:
        notes.append("fio is not installed.")
    if not succeeds(isolated("true")):
        notes.append("No peer was run: `unshare --net` or `ip` is missing or refused.")
        return programs
    for peer in PEERS:
        python = getattr(args, peer.module)
        probe = f"import importlib.util as u; assert u.find_spec({peer.module!r})"
        if succeeds([python, "-c", probe]):
            programs[peer.title] = partial(run_peer, python, peer.run)
        else:
            notes.append(
                f"{peer.title} was skipped: the Python of --{peer.module} does not have it."
            )
    if shutil.which("valkey-server") and shutil.which("valkey-benchmark"):
        programs["Valkey"] = partial(run_peer, sys.executable, "valkey")
    else:
        notes.append("Valkey was skipped: valkey-server or valkey-benchmark is not on the PATH.")
    return programs


def run_kvshm(args: argparse.Namespace) -> Bench:
    command = [args.program, "bench", "store", "--json", "--data", args.data]
    command += ["--objects", args.objects] + (["--disk", args.disk] if args.disk else [])
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    bench: Bench = json.loads(done.stdout)
    return bench


def measure(bench: Bench, programs: dict[str, Program], disk: str | None) -> Round:
    copies = [
        dict.fromkeys(("put_gb_s", "get_gb_s"), size["memcpy_gb_s"]) for size in bench["sizes"]
    ]
    measured: Round = {"kvshm": bench["sizes"], "memcpy": copies}
    for title, run in programs.items():
        start = time.monotonic()
        with TemporaryDirectory(prefix="kvshm-peer-", dir=disk) as folder:
            measured[title] = run(bench, Path(folder))
        os.sync()  # so that the next program does not pay for removing these files
        print(f"  {title}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    return measured


def print_table(titles: list[str], rows: Iterable[list[str]]) -> None:
    for cells in (titles, ["---"] * len(titles), *rows):
        print("|", " | ".join(cells), "|")
    print()


def in_units(n_bytes: float) -> str:
    return f"{n_bytes / 2**20:g} MiB" if n_bytes >= 2**20 else f"{n_bytes / 2**10:g} KiB"


def figure_rows(rounds: list[Round], sizes: list[str]) -> Iterable[list[str]]:
    for key, work in WORK.items():
        for i, size in enumerate(sizes):
            columns = [
                [r[title][i][key] for r in rounds if key in r[title][i]] for title in rounds[0]
            ]
            yield [work, size, *(brief(median(column)) if column else "" for column in columns)]


def speed_up(measured: Round, title: str, i: int, key: str) -> float:
    ratio = measured["kvshm"][i][key] / measured[title][i][key]
    return 1 / ratio if key.endswith("_us") else ratio


def target_rows(rounds: list[Round], sizes: list[str]) -> Iterable[list[str]]:
    for key, titles, target in TARGETS:
        for i, size in enumerate(sizes):
            ratios = {
                title: [speed_up(r, title, i, key) for r in rounds]
                for title in titles
                if title in rounds[0] and key in rounds[0][title][i]
            }
            if ratios:
                best = min(ratios, key=lambda title: median(ratios[title]))
                ratio, low, high = median(ratios[best]), min(ratios[best]), max(ratios[best])
                cell = f"{brief(ratio)} ({brief(low)} to {brief(high)})"
                work = WORK[key].split(",")[0]
                yield [work, size, best, cell, str(target), "met" if ratio >= target else "missed"]


def report(benches: list[Bench], rounds: list[Round]) -> None:
    sizes = [in_units(size["object_bytes"]) for size in benches[0]["sizes"]]
    print(
        f"Medians of {len(rounds)} rounds, with passes over {in_units(benches[0]['data_bytes'])}.\n"
    )
    print_table(["Work", "Object", *rounds[0]], figure_rows(rounds, sizes))
    print_table(
        ["Work", "Object", "Beside", "Times as fast (range)", "Target", ""],
        target_rows(rounds, sizes),
    )
    restart_s = median(bench["restart_s"] for bench in benches)
    print(
        f"A restart with {benches[0]['restart_objects']:,} objects on disk serves after "
        f"{brief(restart_s)} s. The target for a million is {RESTART_TARGET_S} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the kvshm command")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", default="512M", help="what a pass moves (default: %(default)s)")
    parser.add_argument("--objects", default="1000000", help="how many are on disk at the restart")
    parser.add_argument("--disk", metavar="DIR", help="for temporary folders (default: $TMPDIR)")
    for module in dict.fromkeys(peer.module for peer in PEERS):
        text = f"a Python that has {module} (default: this one)"
        parser.add_argument(f"--{module}", metavar="PYTHON", default=sys.executable, help=text)
    parser.add_argument(
        "--valkey", metavar="DIR", help="where its programs are (default: the PATH)"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not shutil.which(args.program):
        parser.error(f"cannot run {args.program}")

    os.environ.update(QUIET)
    if args.valkey:
        os.environ["PATH"] = args.valkey + os.pathsep + os.environ["PATH"]
    notes: list[str] = []
    programs = find_programs(args, notes)
    benches, rounds = [], []
    for i in range(args.rounds):
        print(f"Round {i + 1} of {args.rounds}", file=sys.stderr)
        benches.append(run_kvshm(args))
        os.sync()
        rounds.append(measure(benches[-1], programs, args.disk))

    report(benches, rounds)
    if isinstance(fio := programs.get("fio"), Fio):
        for n_bytes, (engine, depth) in fio.best.items():
            notes.append(f"fio read {in_units(n_bytes)} fastest with {engine} at depth {depth}.")
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
