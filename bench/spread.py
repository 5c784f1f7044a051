# SPDX-License-Identifier: Apache-2.0
"""The figures of a benchmark, under the JSON keys that `kvshm bench --json` prints."""

import json
import subprocess

Figures = dict[str, float]


def run(command: list[str]) -> Figures:
    figures: Figures = json.loads(subprocess.check_output(command))
    return figures


def spread(name: str, seconds: list[float]) -> Figures:
    """Return the median and the 99th percentile in microseconds."""
    ordered = sorted(seconds)
    return {
        f"{name}_us": ordered[len(ordered) // 2] * 1e6,
        f"{name}_p99_us": ordered[len(ordered) * 99 // 100] * 1e6,
    }


def brief(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
