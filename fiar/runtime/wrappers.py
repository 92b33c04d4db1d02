"""Tensor subclasses that only stand for other tensors. Their addresses lead nowhere."""

from torch import Tensor
from torch.nn import Parameter

from fiar.errors import UsageError

PLAIN_TYPES = frozenset((Tensor, Parameter))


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
