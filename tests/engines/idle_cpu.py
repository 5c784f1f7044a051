# SPDX-License-Identifier: Apache-2.0
"""Print the share of a core that a process and each of its descendants use, over all threads.

It reads each thread's time on a CPU from /proc/PID/task/*/schedstat, which counts nanoseconds.
"""

import argparse
import time
from pathlib import Path

import psutil


def thread_times(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return [int((task / "schedstat").read_text().split()[0]) for task in tasks]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pid", type=int, help="the launcher's")
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    launcher = psutil.Process(args.pid)
    before = {p: sum(thread_times(p)) for p in [launcher, *launcher.children(recursive=True)]}
    time.sleep(args.seconds)

    total = 0
    for process, start_ns in before.items():
        times, words = thread_times(process), process.cmdline()
        total += (percent := (sum(times) - start_ns) / args.seconds / 1e7)
        role = words[words.index("--role") + 1] if "--role" in words else process.name()
        print(f"{percent:6.3f}%  {role}, pid {process.pid}, {len(times)} threads")
    print(f"{total:6.3f}%  in all")


if __name__ == "__main__":
    main()
