"""Calls that `fiar check` and its soak make over and over, into the same outputs."""

from typing import Any

import torch
from torch import Tensor

from fiar.allreduce import AllReduce
from fiar.bench.cases import EPS, Case, PatternCase, is_exact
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
        written = [tensor for tensor in self._outputs if tensor is not None]
        self._source = written[0].view(-1, shape.hidden)[-shape.tokens :]
        self._total = torch.empty_like(self._source)
        self._bits = [tensor.view(_INTEGERS[tensor.itemsize]) for tensor in (*written, self._total)]
        self._right_bits: list[Tensor] = []

    def spoil_outputs(self) -> None:
        for tensor in self._bits:
            tensor.fill_(-1)  # NaN in every floating type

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
            self._right_bits = [tensor.clone() for tensor in self._bits]
        return wrong


class HalvesTrial:
    """Each rank normalises `tokens` rows and gathers them all back. The second gather joins the
    last dimension of integers around -1, which is the GPU protocol's sentinel."""

    CALLS = 3

    def __init__(
        self, ar: AllReduce, tokens: int, hidden: int, dtype: torch.dtype, seed: int
    ) -> None:
        self._ar, self.name = ar, f"reduce_scatter and all_gather {tokens}x{hidden}"
        rows = ar.world_size * tokens
        self._case = case = Case.random(ar.world_size, rows, hidden, dtype, ar.device, seed)
        self._x = case.input_of(ar.rank)
        self._rows = slice(ar.rank * tokens, (ar.rank + 1) * tokens)
        self._residual = case.residual[self._rows]
        shards = case.inputs[:, :tokens].int() - 1
        self._shard, self._joined = shards[ar.rank].clone(), torch.cat([*shards], -1)
        expected = self._residual, case.residual, self._joined
        self._outputs = [torch.empty_like(tensor) for tensor in expected]
        scatter = ar.route(rows, hidden, dtype, "reduce_scatter")
        gathers = ar.route(tokens, hidden, torch.float32, "all_gather")  # the larger one
        self.is_on_kernels = bool(scatter.launches and gathers.launches)
        self._exact = is_exact(ar, scatter)

    def spoil_outputs(self) -> None:
        for output in self._outputs:
            output.fill_(1000)

    def run(self) -> None:
        ar = self._ar
        normed, added = ar.reduce_scatter_rmsnorm(self._x, self._case.weight, self._residual, EPS)
        results = normed, ar.all_gather(added), ar.all_gather(self._shard, dim=-1)
        for output, result in zip(self._outputs, results, strict=True):
            output.copy_(result)

    def count_wrong(self) -> int:
        case, (normed, added, joined) = self._case, self._outputs
        share = Case(case.inputs[:, self._rows], self._residual, case.weight)
        wrong = share.wrong(normed, added[self._rows], exact=self._exact)
        wrong += case.wrong_sums(added, exact=self._exact, with_residual=True)
        return wrong + int((joined != self._joined).sum())
