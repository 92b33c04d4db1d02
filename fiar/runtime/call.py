"""Carries out a route: launches, chunks, copies, and in torch whatever no kernel fuses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fiar.backends.base import Backend, Kernel
from fiar.backends.collective import Collective
from fiar.backends.tags import Tag
from fiar.capacity import Route
from fiar.errors import PeerError, UsageError
from fiar.patterns.halves import Shard, Shares
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Input, Sum
from fiar.runtime.signature import Signature, dense_copy
from fiar.runtime.traffic import CallKind


class PreparedCall:
    """The route and the bound kernels, for all calls of one variant of a pattern.

    If the backend does not fuse it, one step runs as its reference, around a simpler PreparedCall.
    """

    def __init__(
        self,
        pattern: Pattern,
        route: Route,
        backend: Backend | None,
        collective: Collective,
        invariant: bool,
    ) -> None:
        self.route, self.kind = route, route.kind
        self.shape, self.pattern_name = pattern.shape, pattern.name
        self.counted_as = CallKind.of(pattern, route)
        shares = pattern.prologue.ranks if isinstance(pattern.prologue, Shares) else 1
        self.input_bytes = shares * math.prod(self.shape.size) * self.shape.dtype.itemsize
        self.tag = Tag.of(pattern)
        self.signature = Signature(pattern, collective.device)
        self.backend, self._collective = backend, collective
        self._invariant = backend.exact if backend and route.launches else invariant
        self._simpler: PreparedCall | None = None
        self._padding = 0
        self._kernels: list[Kernel] = []
        if backend and route.launches:
            self._padding = backend.padding(pattern)
            if not self._padding and backend.fuses(pattern):
                bound = [backend.bind(pattern, launch) for launch in route.launches]
                self._kernels = [kernel for kernel in bound if kernel] if all(bound) else []
        self.is_fused = bool(self._kernels)
        self.is_one_kernel = len(self._kernels) == 1
        self.shortcut = self._kernels[0].shortcut if self.is_one_kernel else None

    def run(
        self,
        pattern: Pattern,
        outputs: Sequence[Any],
        prefetch: Tensor | None = None,
        before_sending: Callable[[], object] = lambda: None,
    ) -> None:
        """Raises UsageError for bad tensors. `before_sending` comes once they have passed."""
        arguments = *self.signature.inputs_of(pattern), *outputs
        is_dense = self.signature.check(arguments)
        if is_dense and self.is_one_kernel:
            before_sending()
            self.launch(*arguments, prefetch)
            return
        if self.kind == "collective":
            self._collective.require_capturable(pattern.collective)
        with torch.inference_mode():  # the outputs may be inference tensors, and need no graph
            results = outputs
            if not is_dense:
                pattern, results = pattern.map_tensors(dense_copy), self.signature.complete()
            before_sending()
            if self.backend:
                self.backend.check(wait=False)
                if len(self.route.launches) != 1 or self._padding:
                    self.backend.announce(pattern)
            if not self.shape.tokens:
                return
            try:
                self._carry_out(pattern, results)
            except PeerError as failure:
                if self.backend and self.kind == "collective":
                    self.backend.share_failure(failure)
                raise
            _deliver(results, outputs)

    def launch(self, *arguments: Any) -> None:
        """The one kernel, on arguments that the signature has found dense."""
        _require_taken(self._kernels[0].launch(*arguments))

    def _carry_out(self, pattern: Pattern, outputs: Sequence[Any]) -> None:
        prologue, epilogue, quantiser, *_ = pattern
        if self._kernels:
            for kernel in self._kernels:
                _require_taken(kernel.launch(*self.signature.inputs_of(pattern), *outputs, None))
        elif isinstance(prologue, Shard):
            _deliver(epilogue.reference(self._collective.all_gather(prologue.x), True), outputs)
        elif not isinstance(prologue, Input | Shares):
            self._run_simpler(pattern._replace(prologue=Input(prologue.reference())), outputs)
        elif quantiser:
            count = sum(operand.is_output for operand in epilogue.operands(self.shape))
            normed, *_ = self._run_simpler(Pattern(prologue, epilogue), outputs[:count])
            _deliver(quantiser.reference(normed), outputs[count:])
        elif not isinstance(epilogue, Sum):
            [total] = self._run_simpler(pattern.plain)
            _deliver(epilogue.reference(total, self._invariant), outputs)
        elif self._padding:
            padded = functional.pad(prologue.x, (0, self._padding))
            [total] = self._run_simpler(Pattern(replace(prologue, x=padded), epilogue))
            outputs[0].copy_(total[..., : self.shape.hidden])
        elif isinstance(prologue, Shares):
            outputs[0].copy_(self._collective.reduce_scatter(prologue.x))
        else:
            outputs[0].copy_(self._collective.sum(prologue.x))

    def _run_simpler(self, pattern: Pattern, outputs: Sequence[Any] = ()) -> list[Any]:
        if self._simpler is None:
            self._simpler = PreparedCall(
                pattern, self.route, self.backend, self._collective, self._invariant
            )
        outputs = self._simpler.signature.complete(outputs)
        self._simpler._carry_out(pattern, outputs)
        return outputs


def _deliver(results: Sequence[Any], outputs: Sequence[Any]) -> None:
    for result, output in zip(results, outputs, strict=True):
        if result is not output:
            output.copy_(result)


def _require_taken(taken: bool) -> None:
    if not taken:
        raise UsageError("x or another operand has no memory of its own, as with a fake tensor")
