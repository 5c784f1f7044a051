# SPDX-License-Identifier: Apache-2.0
"""Speed up Triton's interpreter, which runs the kernels of the V2 model runner."""

import dataclasses

from vllm.triton_utils import HAS_TRITON
from vllm.v1.worker import mamba_utils


def install():
    if not HAS_TRITON:
        return
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # Patching the language is most of a launch, and no kernel here is ever compiled.
    patch, patched = interpreter._patch_lang, set()

    def patch_once(kernel):
        if kernel.__module__ not in patched:
            patched.add(kernel.__module__)
            patch(kernel)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    mamba_utils._TEMPORAL_TILES = 1
