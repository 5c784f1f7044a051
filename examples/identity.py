# SPDX-License-Identifier: Apache-2.0
"""Name what llama.py's KV depends on. A store outlives the engine, and must never mix up models."""

import hashlib
from pathlib import Path

KV_FORMAT = "float32 NHD, K then V for each layer"  # See Shard.allocate().


def identify(model: str) -> tuple[str, str]:
    """Return an id of the model's weights, and the revision to load in order to get them.

    A name would not do, since the weights under it can change.
    """
    if not Path(model).is_dir():
        from transformers.utils import cached_file

        commit = Path(cached_file(model, "config.json")).parent.name
        return f"{model}@{commit}", commit

    digest = hashlib.sha256()
    for path in sorted(Path(model).iterdir()):
        if path.suffix in (".bin", ".json", ".safetensors"):
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
    return f"sha256:{digest.hexdigest()}", "main"
