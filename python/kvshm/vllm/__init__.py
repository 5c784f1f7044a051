# SPDX-License-Identifier: Apache-2.0
"""Use kvshm as the KV-cache manager of vLLM's scheduler.

Select it with `vllm serve MODEL --scheduler-cls kvshm.vllm.Scheduler`. Importing this package
raises ImportError unless the installed vLLM is the supported version.
"""

import vllm

VERSION = "0.33.0"
"""The one version of vLLM that the plug-in supports."""

if vllm.__version__.partition("+")[0] != VERSION:
    raise ImportError(
        f"kvshm.vllm is for vLLM {VERSION}, not {vllm.__version__}: "
        "it rests on interfaces that vLLM changes between versions"
    )

from .scheduler import Scheduler  # noqa: E402

__all__ = ["Scheduler"]
