# SPDX-License-Identifier: Apache-2.0
"""A captured graph for CPU tensors, with the rules of a CUDA graph.

A replay runs the recorded operators on the recorded memory, and none of the Python between them. So
shapes, addresses and Python numbers stay as they were at the capture, and only contents change.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


def needs_the_host(operator, arguments, result):
    """Whether on a GPU the operator would copy from the host, or wait for a result."""
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return (
        operator.overloadpacket is aten.lift_fresh
        or torch.Tag.dynamic_output_shape in operator.tags
        or not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result))
    )


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if needs_the_host(operator, arguments, result):
            raise RuntimeError(f"a graph cannot capture {operator}, which needs the host")
        self.calls.append((operator, arguments, options or {}, tree_leaves(result)))
        return result


def capture(work):
    """Like cuda_graph() in examples/llama.py."""
    with Recording() as recording:
        result = work()

    def replay():
        for operator, arguments, options, outputs in recording.calls:
            for old, new in zip(outputs, tree_leaves(operator(*arguments, **options)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return result

    return replay
