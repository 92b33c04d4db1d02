"""What torch does not say of a tensor: whether it only wraps another, and what it overlaps."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from fiar.errors import UsageError


def is_wrapper(value: object) -> bool:
    dispatch = getattr(type(value), "__torch_dispatch__", Tensor.__torch_dispatch__)
    return dispatch is not Tensor.__torch_dispatch__


def unwrap(name: str, tensor: Tensor) -> Tensor:
    """The result of a functional collective, once it has arrived. Refuses any other wrapper."""
    if not is_wrapper(tensor):
        return tensor
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    if isinstance(tensor, AsyncCollectiveTensor):
        return tensor.trigger_wait()
    refuse_dtensor(name, tensor)
    raise UsageError(f"{name} is a {type(tensor).__name__}, which has no memory of its own")


def refuse_dtensor(name: str, tensor: object) -> None:
    if hasattr(tensor, "device_mesh"):
        raise UsageError(
            f"{name} is a DTensor, which stands for every rank's part, and fiar takes one rank's",
            remedy="Pass its to_local(), or let fiar.eager.enable(ar) run DTensor's own sums",
        )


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
