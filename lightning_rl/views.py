"""A cheaper way to compute on small tensors."""

from typing import Any

import torch


def quick_views(*tensors: Any) -> tuple[Any, ...]:
    """NumPy views of tensors that are all on the CPU, or else the tensors themselves.

    A NumPy operation on a few numbers takes a fifth of the time of torch's. Code that keeps to
    arithmetic and slices works on either.
    """
    if torch.compiler.is_compiling() or not all(x.is_cpu and not x.requires_grad for x in tensors):
        return tensors
    return tuple(x.numpy() for x in tensors)
