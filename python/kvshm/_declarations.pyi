# SPDX-License-Identifier: Apache-2.0
"""The type of the module that python/generate_declarations.py writes during the build."""

from typing import Any

ffi: Any
