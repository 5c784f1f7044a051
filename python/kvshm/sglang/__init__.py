# SPDX-License-Identifier: Apache-2.0
"""Use a kvshm store as the storage back end of SGLang's hierarchical cache.

docs/sglang.md has the flags. Importing this package raises ImportError unless the installed SGLang
is the supported version.
"""

import sglang

VERSION = "0.5.23"
"""The one version of SGLang that the back end supports."""

if sglang.__version__.partition("+")[0] != VERSION:
    raise ImportError(
        f"kvshm.sglang is for SGLang {VERSION}, not {sglang.__version__}: "
        "it must know every way in which SGLang changes its weights and lays out its KV"
    )

from .storage import Storage  # noqa: E402

__all__ = ["Storage"]
