# SPDX-License-Identifier: Apache-2.0
"""How llama.py lays out its KV, for the leaders, which do not import PyTorch."""

KV_FORMAT = "float32 NHD, K then V for each layer"  # See Shard.allocate().
