# SPDX-License-Identifier: Apache-2.0
"""kvshm behind vLLM's scheduler: `vllm serve MODEL --scheduler-cls kvshm.vllm.Scheduler`."""

import vllm

VERSION = "0.33.0"

if vllm.__version__.partition("+")[0] != VERSION:
    raise ImportError(
        f"kvshm.vllm is for vLLM {VERSION}, not {vllm.__version__}: "
        "it rests on interfaces that vLLM changes between versions"
    )

from .scheduler import Scheduler  # noqa: E402

__all__ = ["Scheduler"]
