# SPDX-License-Identifier: Apache-2.0
"""A vLLM plug-in that lets the CUDA wheel serve on CPUs. It leaves the scheduler alone.

vLLM finds it through cpu_shim-0.dist-info, when the folder of both is on the path.
"""

import functools


@functools.cache
def register():
    from . import attention, eagle, interpreter, offloading, runner, sampling, states

    for part in (runner, attention, sampling, eagle, states, offloading, interpreter):
        part.install()
