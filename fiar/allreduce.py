"""AllReduce: the calls. Its constructor and other members are in runtime/communicator.py."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, empty_like
from torch.compiler import is_dynamo_compiling

from fiar.errors import UsageError
from fiar.gemm.linear import Gemm
from fiar.patterns.halves import Joined, Shard, Shares, gather_along
from fiar.patterns.operand import require_one_float, require_tensor
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Sum
from fiar.patterns.rmsnorm import RmsNorm
from fiar.patterns.step import Epilogue, Prologue, Quantiser
from fiar.quant import FP8, FP8Static, FP8Weight, Quantised
from fiar.runtime import linear_op, tracing
from fiar.runtime.communicator import Communicator
from fiar.runtime.tensors import is_wrapper, refuse_dtensor

_SUM = Sum()


class AllReduce(Communicator):
    """All-reduce, reduce-scatter and all-gather over a group, alone or fused with RMSNorm.

    Every rank makes the same calls in the same order. Inputs are left unchanged.
    """

    def all_reduce(self, x: Tensor | Prologue | Gemm, *, out: Tensor | None = None) -> Tensor:
        """Sums `x` over the ranks.

        Arguments:
            x: [..., hidden] in bfloat16, float16 or float32; or a `Gemm` or a `MoEFinalize`.
            out: like `x`, and may be `x`.

        Returns:
            The sum, [..., hidden] in the dtype of `x`.
        """
        key = None
        if not is_dynamo_compiling() and type(x) is Tensor and not x.is_nested:
            key = x.shape, x.dtype
            if call := self._runner.calls.get(key):  # a known shape goes straight to its kernel
                total = empty_like(x) if out is None else out
                if self._runner.attempt(call, (x, total, None), (total,)):
                    return total
        return self._run(self.gemms.pattern(x, _SUM), (out,), None, key)[0]

    def all_reduce_rmsnorm(
        self,
        x: Tensor | Prologue | Gemm,
        weight: Tensor,
        residual: Tensor | None = None,
        eps: float = 1e-6,
        weight_bias: float = 0.0,
        *,
        out: Tensor | None = None,
        residual_out: Tensor | None = None,
        fp8_scale: Tensor | None = None,
        prefetch: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Sums `x` over the ranks, adds `residual`, and applies RMSNorm.

        Arguments:
            x: [..., hidden] in bfloat16, float16 or float32; or a `Gemm` or a `MoEFinalize`.
            weight: [hidden] in any of those dtypes. The norm is scaled by `weight + weight_bias`.
            residual: like `x`.
            out, residual_out: like the results. Each may be `x` or `residual`.
            fp8_scale: one float32, with which the norm is quantised as by `quant.FP8Static`.
            prefetch: any tensor, to be pulled into the L2 cache while `cuda` waits for its peers.

        Returns:
            The norm and the new residual, both [..., hidden] in the dtype of `x`. With
            `fp8_scale` the norm is in float8_e4m3fn.
        """
        if fp8_scale is not None:
            require_one_float("fp8_scale", fp8_scale)
            if out is not None:
                require_tensor("out", out, (FP8,))
            fp8 = FP8Static(fp8_scale)
            given = Quantised(out, fp8_scale, residual_out)  # type: ignore[arg-type]
            result = self.all_reduce_rmsnorm_quant(
                x, weight, fp8, residual, eps, weight_bias, out=given, prefetch=prefetch
            )
            return result.values, result.residual  # type: ignore[return-value]
        key = None
        if (
            not is_dynamo_compiling()
            and type(x) is Tensor
            and not x.is_nested
            and isinstance(weight, Tensor)
        ):
            key = x.shape, x.dtype, weight.dtype
            if (call := self._runner.calls.get(key)) and _are_plain(eps, weight_bias, prefetch):
                normed = empty_like(x) if out is None else out
                added = empty_like(x) if residual_out is None else residual_out
                arguments = x, weight, residual, eps, weight_bias, normed, added, prefetch
                if self._runner.attempt(call, arguments, (normed, added)):
                    return normed, added
        pattern = self.gemms.pattern(x, RmsNorm(weight, residual, eps, weight_bias))
        normed, added = self._run(pattern, (out, residual_out), prefetch, key)
        return normed, added

    def all_reduce_rmsnorm_quant(
        self,
        x: Tensor | Prologue | Gemm,
        weight: Tensor,
        quantiser: Quantiser,
        residual: Tensor | None = None,
        eps: float = 1e-6,
        weight_bias: float = 0.0,
        *,
        keep_norm: bool = False,
        out: Quantised | None = None,
        prefetch: Tensor | None = None,
    ) -> Quantised:
        """`all_reduce_rmsnorm`, with the norm quantised.

        Arguments:
            x, weight, residual, eps, weight_bias, prefetch: as in `all_reduce_rmsnorm`.
            quantiser: one of `fiar.quant`.
            keep_norm: whether to return the unquantised norm too.
            out: the tensors to write, with None for those to allocate.

        Returns:
            `values` and `scales`, whose shapes and dtypes the quantiser states; the new `residual`,
            [..., hidden] in the dtype of `x`; and `norm`, which is like it or None.
        """
        if not isinstance(quantiser, Quantiser):
            raise UsageError(f"quantiser must be one of fiar.quant, not {quantiser!r:.60}")
        if not (out is None or isinstance(out, Quantised)):
            raise UsageError(f"out must be a fiar.quant.Quantised, not {type(out).__name__}")
        values, scales, added, normed = (None,) * 4 if out is None else out
        norm = RmsNorm(weight, residual, eps, weight_bias)
        pattern = self.gemms.pattern(x, norm, quantiser, bool(keep_norm) or normed is not None)
        if isinstance(quantiser, FP8Static):
            normed, added, values = self._run(pattern, (normed, added, values), prefetch)
            return Quantised(values, quantiser.scale, added, normed)
        normed, added, values, scales = self._run(
            pattern, (normed, added, values, scales), prefetch
        )
        return Quantised(values, scales, added, normed)

    def all_reduce_rmsnorm_linear(
        self,
        x: Tensor | Prologue | Gemm,
        norm_weight: Tensor,
        linear_weight: Tensor | FP8Weight,
        residual: Tensor | None = None,
        eps: float = 1e-6,
        weight_bias: float = 0.0,
        *,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`all_reduce_rmsnorm`, and the GEMM that reads the norm, whose weight loads meanwhile.

        Arguments:
            x: [..., hidden], a `Gemm` or a `MoEFinalize`.
            norm_weight: [hidden]. The norm is scaled by `norm_weight + weight_bias`.
            linear_weight: [n, hidden] in the dtype of `x`, or a `quant.FP8Weight`, for which the
                norm is quantised in the same kernel.
            residual: like `x`.
            bias: [n] in the dtype of `x`.

        Returns:
            The product, [..., n], and the new residual, [..., hidden], in the dtype of `x`.
        """
        norm = RmsNorm(norm_weight, residual, eps, weight_bias)
        if is_dynamo_compiling():
            return linear_op.trace(self.name, x, norm, linear_weight, bias)
        return self.gemms.norm_then_linear(x, norm, linear_weight, bias)

    def all_reduce_fused(
        self,
        x: Tensor | Prologue | Gemm,
        epilogue: Epilogue,
        *,
        out: Sequence[Tensor | None] = (),
        prefetch: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Sums `x` over the ranks, and applies any epilogue.

        Arguments:
            x: [..., hidden] in bfloat16, float16 or float32; or a `Gemm` or a `MoEFinalize`.
            epilogue: such as a `HyperConnection`.
            out: the tensors to write, with None for those to allocate.
            prefetch: as in `all_reduce_rmsnorm`.

        Returns:
            The epilogue's outputs. A `HyperConnection` has one, which is like its `streams`.
        """
        if not isinstance(epilogue, Epilogue):
            raise UsageError(f"epilogue must be one of fiar's epilogues, not {epilogue!r:.60}")
        if not isinstance(out, tuple | list):
            raise UsageError(f"out must be a tuple of the outputs, not {type(out).__name__}")
        return tuple(self._run(self.gemms.pattern(x, epilogue), out, prefetch))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks, and gives rank r the r-th equal run of rows.

        Arguments:
            x: [rows, ..., hidden] in bfloat16, float16 or float32.

        Returns:
            [rows / ranks, ..., hidden] in the dtype of `x`, with the bits of `all_reduce`.
        """
        return self.all_reduce(Shares(x, self.world_size))

    def reduce_scatter_rmsnorm(
        self,
        x: Tensor,
        weight: Tensor,
        residual: Tensor | None = None,
        eps: float = 1e-6,
        weight_bias: float = 0.0,
        *,
        out: Tensor | None = None,
        residual_out: Tensor | None = None,
        prefetch: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`all_reduce_rmsnorm` on this rank's share of the sum's rows.

        Arguments:
            x: [rows, ..., hidden] in bfloat16, float16 or float32.
            weight, eps, weight_bias, prefetch: as in `all_reduce_rmsnorm`.
            residual, out, residual_out: like the results.

        Returns:
            The norm and the new residual, both [rows / ranks, ..., hidden] in the dtype of `x`.
        """
        pattern = Pattern(Shares(x, self.world_size), RmsNorm(weight, residual, eps, weight_bias))
        normed, added = self._run(pattern, (out, residual_out), prefetch)
        return normed, added

    def reduce_scatter_rmsnorm_quant(
        self,
        x: Tensor,
        weight: Tensor,
        quantiser: Quantiser,
        residual: Tensor | None = None,
        eps: float = 1e-6,
        weight_bias: float = 0.0,
        *,
        keep_norm: bool = False,
        out: Quantised | None = None,
        prefetch: Tensor | None = None,
    ) -> Quantised:
        """`reduce_scatter_rmsnorm`, with the norm quantised.

        Arguments:
            x, weight, residual, eps, weight_bias: as in `reduce_scatter_rmsnorm`.
            quantiser, keep_norm, out, prefetch: as in `all_reduce_rmsnorm_quant`.

        Returns:
            What `all_reduce_rmsnorm_quant` gives for an `x` of [rows / ranks, ..., hidden].
        """
        inputs = Shares(x, self.world_size), weight, quantiser, residual, eps, weight_bias
        return self.all_reduce_rmsnorm_quant(
            *inputs, keep_norm=keep_norm, out=out, prefetch=prefetch
        )

    def all_gather(self, x: Tensor, dim: int = 0) -> Tensor:
        """Joins the ranks' `x` along `dim`, as torch.cat would, bit for bit.

        Arguments:
            x: any dtype, and any shape that is the same on all ranks.

        Returns:
            A new contiguous tensor like `x`, but `world_size` times as long in `dim`.
        """
        refuse_dtensor("x", x)
        joined = Joined(self.world_size)
        return gather_along(
            x, dim, self.world_size, lambda rows: self._run(Pattern(Shard(rows), joined), ())[0]
        )

    def _run(
        self, pattern: Pattern, given: Sequence[Any], prefetch: Any = None, key: Hashable = None
    ) -> list[Any]:
        if is_dynamo_compiling():
            return tracing.trace(self.name, pattern, given, prefetch)
        return self._runner.run(pattern, given, prefetch, key)


def _are_plain(eps: Any, weight_bias: Any, prefetch: Any) -> bool:
    return (
        type(eps) is type(weight_bias) is float
        and 0 <= eps < math.inf
        and math.isfinite(weight_bias)
        and (prefetch is None or (isinstance(prefetch, Tensor) and not is_wrapper(prefetch)))
    )
