"""A reduce-scatter and two all-gathers, for `fiar check` and its soak."""

import torch

from fiar.allreduce import AllReduce
from fiar.bench.cases import EPS, Case, is_exact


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
        self._x, self._rows = (
            case.input_of(ar.rank),
            slice(ar.rank * tokens, (ar.rank + 1) * tokens),
        )
        self._residual = case.residual[self._rows]
        shards = case.inputs[:, :tokens].int() - 1
        self._shard, self._joined = shards[ar.rank].clone(), torch.cat([*shards], -1)
        expected = self._residual, case.residual, self._joined
        self._outputs = [torch.empty_like(each) for each in expected]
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
