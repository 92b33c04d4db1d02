"""A call that the soak makes over and over, into the same outputs."""

from typing import Any

import torch
from torch import Tensor

from fiar.allreduce import AllReduce
from fiar.bench.cases import Case, PatternCase
from fiar.patterns.plain import Input
from fiar.patterns.rmsnorm import RmsNorm
from fiar.quant import Quantised
from fiar.runtime.signature import Signature

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Trial:
    """The case's call, and then a plain sum of one of its outputs. Under programmatic dependent
    launch that sum starts before the call has ended, and is wrong if it reads too soon."""

    CALLS = 2

    def __init__(self, ar: AllReduce, case: PatternCase, exact: bool) -> None:
        self._ar, self._case, self._exact = ar, case, exact
        pattern, shape = case.pattern, case.pattern.shape
        self.name = f"{pattern.name} {shape.tokens}x{shape.hidden}"
        self._outputs: list[Any] = Signature(pattern, ar.device).complete()
        written = [each for each in self._outputs if each is not None]
        self._source = written[0].view(-1, shape.hidden)[-shape.tokens :]
        self._total = torch.empty_like(self._source)
        self._bits = [each.view(_INTEGERS[each.itemsize]) for each in (*written, self._total)]
        self._right_bits: list[Tensor] = []

    def spoil_outputs(self) -> None:
        for each in self._bits:
            each.fill_(-1)  # NaN in every floating type

    def run(self) -> None:
        ar, outputs = self._ar, self._outputs
        prologue, norm, quantiser, *_ = self._case.pattern
        x = prologue.x if isinstance(prologue, Input) else prologue
        if not isinstance(norm, RmsNorm):
            ar.all_reduce_fused(x, norm, out=outputs)
        elif quantiser:
            scales: Any = outputs[3] if len(outputs) > 3 else None
            out = Quantised(outputs[2], scales, outputs[1])
            ar.all_reduce_rmsnorm_quant(x, norm.weight, quantiser, norm.residual, out=out)
        else:
            normed, added = outputs
            ar.all_reduce_rmsnorm(x, norm.weight, norm.residual, out=normed, residual_out=added)
        ar.all_reduce(self._source, out=self._total)

    def count_wrong(self) -> int:
        if self._right_bits and all(map(torch.equal, self._bits, self._right_bits)):
            return 0
        source = self._source
        copies = Case(source.expand(self._ar.world_size, -1, -1), torch.zeros_like(source), source)
        wrong = self._case.wrong(self._outputs, exact=self._exact)
        wrong += copies.wrong_sums(self._total, exact=False)
        if not wrong:
            self._right_bits = [each.clone() for each in self._bits]
        return wrong
