"""Whether strided tensors share memory, from their addresses alone."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor


def overlap(first: Tensor, second: Tensor, roughly: bool = False) -> bool:
    """`roughly` also counts two that interleave."""
    test = np.may_share_memory if roughly else np.shares_memory
    return test(_addresses(first, first.data_ptr()), _addresses(second, second.data_ptr()))


def views_overlap(first: Tensor, second: Tensor) -> bool:
    """For the fake tensors of a trace, which have a storage and no address."""
    if first.untyped_storage() is not second.untyped_storage():
        return False
    starts = [_hint(view.storage_offset()) * view.itemsize for view in (first, second)]
    return np.shares_memory(_addresses(first, starts[0]), _addresses(second, starts[1]))


def overlaps_itself(tensor: Tensor) -> bool:
    reach = 0  # of the axes with smaller strides
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (length - 1)
    return False


def _addresses(tensor: Tensor, start: int) -> np.ndarray:
    """An array that must never be read: its memory may be a GPU's."""
    layout = {
        "version": 3,
        "data": (start + 1, True),  # NumPy refuses a null address
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(map(_hint, tensor.shape)),
        "strides": tuple(_hint(stride) * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _hint(size: Any) -> int:
    """A symbolic size as it is in the traced call. int() would fix it for good."""
    return size if isinstance(size, int) else size.node.hint or 0
