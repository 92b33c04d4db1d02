"""Checks a call's tensors before anything is sent, and says whether kernels can take them as is.

It runs on every call to a FlashInfer backend, so it reads as few attributes as it can.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fiar.capacity.layouts import VECTOR_BYTES
from fiar.errors import UsageError
from fiar.patterns.operand import ANY_LENGTH, Operand, require_tensor
from fiar.patterns.pattern import Pattern
from fiar.runtime.tensors import overlap, overlaps_itself, unwrap

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


class Signature:
    """The operands of all calls of one variant of a pattern."""

    def __init__(self, pattern: Pattern, device: torch.device) -> None:
        by_step = enumerate(pattern.operands())
        held = [
            (step, operand) for step, own in by_step for operand in own if not operand.is_output
        ]
        self.outputs = pattern.outputs()
        self._attributes = [(step, operand.name) for step, operand in held]
        self._operands = [*(operand for _, operand in held), *self.outputs]
        self._device = device

    def inputs_of(self, pattern: Pattern) -> list[Any]:
        return [getattr(pattern[step], name) for step, name in self._attributes]

    def complete(self, outputs: Sequence[Tensor | None] = ()) -> list[Any]:
        """Allocates each that is None or left out, unless it is optional."""
        if len(outputs) > len(self.outputs):
            raise UsageError(f"out has {len(outputs)} tensors, for {len(self.outputs)} outputs")
        given = [*outputs, *[None] * (len(self.outputs) - len(outputs))]
        return [
            operand.allocate(self._device) if output is None and not operand.is_optional else output
            for operand, output in zip(self.outputs, given, strict=True)
        ]

    def check(self, arguments: Sequence[Any]) -> bool:
        """Raises UsageError, or says whether a kernel can take these inputs and outputs as is."""
        is_dense = True
        earlier: list[tuple[Operand, Tensor, int, int]] = []
        for operand, given in zip(self._operands, arguments, strict=True):
            if operand.size is None or (given is None and operand.is_optional):
                continue
            tensor = given if type(given) in _PLAIN_TYPES else unwrap(operand.name, given)
            if not (
                isinstance(tensor, Tensor)
                and tensor.dtype is operand.dtype
                and tensor.device == self._device
                and tensor.layout is torch.strided
                and not tensor.is_nested
                and (tensor.shape == operand.size or operand.size[:1] == (ANY_LENGTH,))
            ):
                self._refuse(operand, tensor)
            if tensor.requires_grad and (operand.by_token or not earlier):
                refuse_gradients(operand.name, tensor)
            start = tensor.data_ptr()
            if tensor.is_contiguous() and operand.strides is None:
                end = start + tensor.nbytes
            else:
                end = 1 << 64  # as far as the quick test below can tell
                is_dense &= _check_strides(operand, tensor)
            if (
                tensor is not given
                or tensor.is_neg()
                or (operand.by_vector and start % VECTOR_BYTES)
            ):
                is_dense = False
            for other, theirs, their_start, their_end in earlier if operand.is_output else ():
                if start >= their_end or their_start >= end:
                    continue
                is_same = (start, end) == (their_start, their_end)
                if other.is_output and overlap(tensor, theirs):
                    raise UsageError(f"{other.name} and {operand.name} overlap")
                if not (is_same and operand.works_in_place and other.works_in_place):
                    is_dense = is_dense and not overlap(tensor, theirs, roughly=True)
            earlier.append((operand, tensor, start, end))
        return is_dense

    def _refuse(self, operand: Operand, tensor: Any) -> NoReturn:
        name, size = operand.name, list(operand.size or ())
        has_shape = isinstance(tensor, Tensor) and not tensor.is_nested
        if has_shape and ANY_LENGTH not in size and list(tensor.shape) != size:
            raise UsageError(f"{name} has shape {list(tensor.shape)}; it must be {size}")
        require_tensor(name, tensor, (operand.dtype,))
        if tensor.layout != torch.strided:
            raise UsageError(f"{name} must be a dense tensor, not {tensor.layout}")
        raise UsageError(
            f"{name} is on device {tensor.device}; this AllReduce is on {self._device}"
        )


def refuse_gradients(name: str, tensor: Tensor | None) -> None:
    """For activations. A module's weights require grad by default, and are read as constants."""
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise UsageError(
            f"{name} requires grad, and fiar has no backward pass. Use torch.no_grad()"
        )


def _check_strides(operand: Operand, tensor: Tensor) -> bool:
    """Refuses what no copy can serve, and says whether they are the operand's own."""
    if operand.is_output and overlaps_itself(tensor):
        raise UsageError(
            f"{operand.name} is an expanded or unfolded tensor, whose elements share memory"
        )
    if operand.strides is None:
        return False
    axes = zip(tensor.shape, tensor.stride(), operand.strides, strict=True)
    return all(length == 1 or stride == wanted for length, stride, wanted in axes)


def dense_copy(tensor: Tensor) -> Tensor:
    """`tensor` itself, if a kernel can read it."""
    tensor = unwrap("an operand", tensor)
    if tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() % VECTOR_BYTES == 0:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)
