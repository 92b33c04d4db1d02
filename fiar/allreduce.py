"""AllReduce: validate, route, launch."""

import functools
import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, empty_like
from torch.compiler import is_dynamo_compiling

from fiar.backends import graphs
from fiar.backends.base import Backend, BackendContext
from fiar.backends.collective import Collective, Fallback
from fiar.backends.settings import (
    Settings,
    read_backend,
    read_demands,
    read_device,
    read_patterns,
    read_size,
)
from fiar.backends.streams import StreamOrder, is_capturing
from fiar.backends.tags import different_call
from fiar.capacity import Demand, Route, dtype_name
from fiar.capacity.profile import load_profile
from fiar.capacity.route import ROUTE_KINDS
from fiar.capacity.units import require_timeout, whole_number
from fiar.distributed.store import RanksMissing, StoreGroup
from fiar.distributed.topology import read_topology, require_topology
from fiar.errors import PeerError, UsageError
from fiar.gemm.linear import Gemm
from fiar.patterns.all_gather import Joined, Shard, gather_along
from fiar.patterns.operand import Shape, one_float, require_tensor
from fiar.patterns.pattern import Pattern, example_pattern, require_pattern_name
from fiar.patterns.plain import Sum
from fiar.patterns.reduce_scatter import Shares
from fiar.patterns.rmsnorm import RmsNorm
from fiar.patterns.scaling import FP8
from fiar.patterns.step import COLLECTIVES, Epilogue, Prologue, Quantiser
from fiar.quant import FP8Static, FP8Weight, Quantised
from fiar.runtime import linear_op, tracing
from fiar.runtime import ops as library
from fiar.runtime.call import PreparedCall
from fiar.runtime.gemms import Gemms
from fiar.runtime.halves import route_half
from fiar.runtime.runner import Runner
from fiar.runtime.selector import Selector, check_backend_name
from fiar.runtime.tensors import is_wrapper, refuse_dtensor

logger = logging.getLogger("fiar")

_SUM = Sum()


class AllReduce:
    """A sum over the ranks of `group`, alone or fused with the norm, and its two halves.

    Every rank creates it with the same arguments, and makes the same calls in the same order. The
    workspace is sized once, for all `demands`; other shapes work too, by a slower route if need be.
    docs/api.md describes the arguments.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        demands: Iterable[Demand],
        *,
        device: torch.device | str | None = None,
        backend: str | Sequence[str] = "auto",
        max_workspace_bytes: int | str | None = None,
        batch_invariant: bool = False,
        fallback: Fallback | None = None,
        timeout_s: float = 600,
        cutoff_bytes: int | str | None = None,
        oneshot_limit_bytes: int | str | None = None,
        profile: str | os.PathLike[str] | None = None,
        check_shapes: bool = False,
        pdl: bool = False,
        release_early: bool = False,
        max_cutoff_bytes: int | str | None = None,
        own_patterns: Sequence[str] = (),
    ) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError(f"group must be a ProcessGroup that has this rank, not {group!r:.60}")
        if fallback is not None and not callable(fallback):
            raise UsageError(f"fallback must be a function of a tensor, not {fallback!r:.60}")
        if is_capturing():
            raise UsageError(
                "an AllReduce cannot be created during graph capture. Create it before"
            )
        self.device = read_device(device)
        settings = Settings(
            demands=read_demands(demands),
            device_type=self.device.type,
            backend=read_backend(backend),
            max_workspace_bytes=read_size("max_workspace_bytes", max_workspace_bytes),
            batch_invariant=bool(batch_invariant),
            has_fallback=fallback is not None,
            cutoff_bytes=read_size("cutoff_bytes", cutoff_bytes),
            max_cutoff_bytes=read_size("max_cutoff_bytes", max_cutoff_bytes),
            oneshot_limit_bytes=read_size(
                "oneshot_limit_bytes", oneshot_limit_bytes, zero_allowed=True
            ),
            check_shapes=bool(check_shapes),
            pdl=bool(pdl),
            release_early=bool(release_early),
            own_patterns=read_patterns(own_patterns),
        )
        require_timeout(timeout_s)
        check_backend_name(backend, settings.batch_invariant)
        self.group, self.rank, self.world_size = group, group.rank(), group.size()

        graphs.collect()
        self._store_group = store_group = StoreGroup.of(group, timeout_s)
        topologies = store_group.all_gather(read_topology(self.device, timeout_s))
        with store_group.propagating_errors("the profile"):
            if profile is not None:
                measured = load_profile(profile)
                require_topology(measured, topologies, profile)
                settings = replace(settings, profile=measured.tunings)
        store_group.require_agreement(settings.for_comparison())
        self._settings = settings
        streams = StreamOrder(self.device) if self.device.type == "cuda" else None
        context = BackendContext(group, self.device, store_group, topologies, settings, streams)
        self._collective = Collective(context, fallback)
        self._selection = selection = Selector(context, self._collective).select()
        self._backend = selection.first

        self.routing_table, self.passed_over = selection.table, selection.passed_over
        self.backend = self._backend.name if self._backend else "collective"
        self.allocation_bytes = sum(each.allocation_bytes for each in selection.backends.values())
        capacities = self._backend.capacities if self._backend else []
        self.buffer_bytes = max((each.buffer_bytes for each in capacities), default=0)
        self._has_warned = False
        self._runner = Runner(
            self._prepare, self._release, self._compare_tags if check_shapes else None, streams
        )
        self.gemms = Gemms(self._runner, self.device, settings.batch_invariant)
        self.name = library.register(self)
        if self.rank == 0:
            self._log_selection()

    def all_reduce(self, x: Tensor | Prologue | Gemm, *, out: Tensor | None = None) -> Tensor:
        """The sum of `x` over the ranks. `out` may be `x`."""
        key = None
        if is_dynamo_compiling():
            if isinstance(x, Tensor):
                return tracing.all_reduce(self.name, x, out)
        elif type(x) is Tensor and not x.is_nested:
            key = x.shape, x.dtype
            if call := self._runner.calls.get(key):
                total = empty_like(x) if out is None else out
                if self._runner.attempt(call, (x, total, None), (total,)):
                    return total
        run = self._trace if is_dynamo_compiling() else self._runner.run
        return run(self.gemms.pattern(x, _SUM), (out,), None, key)[0]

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
        """(RMSNorm of the new residual, the new residual), which is the sum of `x` plus `residual`.

        The norm is scaled by `weight + weight_bias`. With `fp8_scale` it is then divided by that
        and returned as float8_e4m3fn. `out` and `residual_out` may each be `x` or `residual`.
        """
        key = None
        if is_dynamo_compiling():
            if isinstance(x, Tensor) and prefetch is None:
                return tracing.all_reduce_rmsnorm(
                    self.name, x, weight, residual, eps, weight_bias, out, residual_out, fp8_scale
                )
        elif (
            type(x) is Tensor
            and not x.is_nested
            and isinstance(weight, Tensor)
            and fp8_scale is None
        ):
            key = x.shape, x.dtype, weight.dtype
            if (call := self._runner.calls.get(key)) and _are_plain(eps, weight_bias, prefetch):
                normed = empty_like(x) if out is None else out
                added = empty_like(x) if residual_out is None else residual_out
                arguments = x, weight, residual, eps, weight_bias, normed, added, prefetch
                if self._runner.attempt(call, arguments, (normed, added)):
                    return normed, added
        norm = RmsNorm(weight, residual, eps, weight_bias)
        run = self._trace if is_dynamo_compiling() else self._runner.run
        if fp8_scale is None:
            normed, added = run(self.gemms.pattern(x, norm), (out, residual_out), prefetch, key)
            return normed, added
        one_float("fp8_scale", fp8_scale)
        if out is not None:
            require_tensor("out", out, (FP8,))
        pattern = self.gemms.pattern(x, norm, FP8Static(fp8_scale), False)
        _, added, values = run(pattern, (None, residual_out, out), prefetch)
        return values, added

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
        """As `all_reduce_rmsnorm`, with the norm quantised by one of `fiar.quant`."""
        if not isinstance(quantiser, Quantiser):
            raise UsageError(f"quantiser must be one of fiar.quant, not {quantiser!r:.60}")
        if not (out is None or isinstance(out, Quantised)):
            raise UsageError(f"out must be a fiar.quant.Quantised, not {type(out).__name__}")
        values, scales, added, normed = (None,) * 4 if out is None else out
        norm = RmsNorm(weight, residual, eps, weight_bias)
        run = self._trace if is_dynamo_compiling() else self._runner.run
        pattern = self.gemms.pattern(x, norm, quantiser, bool(keep_norm) or normed is not None)
        if isinstance(quantiser, FP8Static):
            normed, added, values = run(pattern, (normed, added, values), prefetch)
            return Quantised(values, quantiser.scale, added, normed)
        normed, added, values, scales = run(pattern, (normed, added, values, scales), prefetch)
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
        """The outputs of any epilogue, such as `fiar.HyperConnection`, on the sum of `x`."""
        if not isinstance(epilogue, Epilogue):
            raise UsageError(f"epilogue must be one of fiar's epilogues, not {epilogue!r:.60}")
        if not isinstance(out, tuple | list):
            raise UsageError(f"out must be a tuple of the outputs, not {type(out).__name__}")
        run = self._trace if is_dynamo_compiling() else self._runner.run
        return tuple(run(self.gemms.pattern(x, epilogue), out, prefetch))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's share of the sum of `x`, with the dtypes and the bits of `all_reduce`.

        `x` is [rows, ..., hidden]. Rank r gets the r-th run of rows: [rows / ranks, ..., hidden].
        """
        return self.all_reduce(Shares(x, self.world_size))

    def reduce_scatter_rmsnorm(
        self,
        x: Tensor,
        weight: Tensor,
        residual: Tensor | None = None,
        eps: float = 1e-6,
        weight_bias: float = 0.0,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """As `all_reduce_rmsnorm`, with its keywords, on this rank's share of the sum of `x`.

        `x` is [rows, ..., hidden]. `residual` and both results are [rows / ranks, ..., hidden].
        """
        shares = Shares(x, self.world_size)
        return self.all_reduce_rmsnorm(shares, weight, residual, eps, weight_bias, **options)

    def reduce_scatter_rmsnorm_quant(self, x: Tensor, *arguments: Any, **options: Any) -> Quantised:
        """As `all_reduce_rmsnorm_quant`, with its arguments, on this rank's share of the sum."""
        return self.all_reduce_rmsnorm_quant(Shares(x, self.world_size), *arguments, **options)

    def all_gather(self, x: Tensor, dim: int = 0) -> Tensor:
        """The ranks' `x` joined along `dim`, as by torch.cat, and bit for bit.

        `x` may have any dtype and any shape, which must be the same on all ranks.
        """
        refuse_dtensor("x", x)
        run = self._trace if is_dynamo_compiling() else self._runner.run
        joined = Joined(self.world_size)
        return gather_along(
            x, dim, self.world_size, lambda rows: run(Pattern(Shard(rows), joined), ())[0]
        )

    def route(
        self, tokens: int, hidden: int, dtype: torch.dtype | str, pattern: str = "norm"
    ) -> Route:
        """Where a call goes whose `x` has this shape, and why.

        `pattern` is an all-reduce's, or "reduce_scatter" or "all_gather".
        """
        if pattern in COLLECTIVES[1:]:
            size = whole_number("tokens", tokens, 0), whole_number("hidden", hidden)
            dtype = dtype if isinstance(dtype, torch.dtype) else getattr(torch, dtype_name(dtype))
            x, ranks = torch.empty(size, dtype=dtype, device="meta"), self.world_size
            gather = pattern == "all_gather"
            half = Pattern(Shard(x), Joined(ranks)) if gather else Pattern(Shares(x, ranks), _SUM)
            return route_half(half, self.implementations.values(), self._settings)
        require_pattern_name(pattern)

        def fuses(name: str) -> bool:
            return self.implementations[name].fuses(_example(pattern, hidden, dtype_name(dtype)))

        return self._selection.route(tokens, hidden, dtype, pattern, fuses)

    def fuses(self, pattern: Pattern) -> bool:
        """Whether kernels carry out all of it. For fiar's own integrations: not a stable API."""
        return self._runner.look_up(pattern).is_fused

    def usable_tokens(self, hidden: int, dtype: torch.dtype | str) -> int:
        """The largest n such that 1 to n tokens each fit in one launch. 0 on `collective`."""
        hidden, dtype = whole_number("hidden", hidden), dtype_name(dtype)
        backends = self.implementations.values() if self._backend else ()
        return max((b.capacity(dtype).usable_tokens(hidden, dtype) for b in backends), default=0)

    def stats(self, collective: str | None = None) -> dict[str, int]:
        """Calls so far, by the kind of their route. A graph counts when captured, not replayed.

        `collective` limits them to "all_reduce", "reduce_scatter" or "all_gather".
        """
        if collective not in (None, *COLLECTIVES):
            raise UsageError(f"collective must be one of {COLLECTIVES}, not {collective!r:.60}")
        names, counts = [collective] if collective else COLLECTIVES, self._runner.counts
        return {kind: sum(counts[name, kind] for name in names) for kind in ROUTE_KINDS}

    def waited_s(self) -> list[float] | None:
        """How long this rank's calls, replayed ones too, have waited for each rank so far.

        It waits for no call. None on backends other than `cuda` and `host`, which do not count.
        """
        if self.closed:
            raise UsageError("this AllReduce is closed")
        counted = filter(None, (each.waited_s() for each in self.implementations.values()))
        return [sum(each) for each in zip(*counted, strict=True)] or None

    def check(self) -> None:
        """Waits for queued and replayed calls, and raises PeerError if one of them failed."""
        self._runner.require_usable()
        if is_capturing():
            raise UsageError("check() waits for the GPU, so it cannot run during graph capture")
        try:
            for backend in self.implementations.values():
                backend.check(wait=True)
        except PeerError as failure:
            self._runner.fail(failure)
            raise

    def close(self) -> None:
        """Waits for queued calls, frees the workspace, and raises any failure not yet raised.

        A workspace outlives the graphs that captured calls on it: see docs/api.md.
        """
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except PeerError as failure:
            if error is None:
                raise
            error.add_note(f"A call had failed too: {failure}")

    @property
    def closed(self) -> bool:
        return self._runner.closed

    @property
    def timeout_s(self) -> float:
        """How long this rank waits for another. Calls in captured graphs follow a change."""
        return self._store_group.timeout_s

    @timeout_s.setter
    def timeout_s(self, timeout_s: float) -> None:
        require_timeout(timeout_s)
        self._store_group.timeout_s = timeout_s
        for backend in self.implementations.values():
            backend.set_timeout(timeout_s)

    @property
    def multicast(self) -> bool:
        """Whether `backend` sends through NVLink multicast."""
        return bool(self._backend and self._backend.multicast)

    @property
    def implementation(self) -> Backend | None:
        """`backend` itself, for fiar's own integrations. It is not part of the stable API."""
        return self._backend

    @property
    def implementations(self) -> Mapping[str, Backend]:
        """As `implementation`, for each backend that is held."""
        return self._selection.backends

    def _trace(
        self, pattern: Pattern, given: Sequence[Any], prefetch: Any = None, key: Any = None
    ) -> list[Any]:
        return tracing.any_pattern(self.name, pattern, given, prefetch)

    def _prepare(self, pattern: Pattern) -> PreparedCall:
        shape, backends = pattern.shape, self.implementations
        if pattern.collective == "all_reduce":
            route = self._selection.route(
                shape.tokens,
                shape.hidden,
                shape.dtype,
                pattern.name,
                lambda n: backends[n].fuses(pattern),
            )
        else:
            route = route_half(pattern, backends.values(), self._settings)
        backend = backends.get(route.backend, self._backend)
        call = PreparedCall(
            pattern, route, backend, self._collective, self._settings.batch_invariant
        )
        if pattern.collective == "all_reduce":  # demands say nothing of the others
            self._warn_once_if_slow(call)
        return call

    def _release(self) -> None:
        try:
            for backend in self.implementations.values():
                if backend.may_hide_failure and not self._runner.failure:
                    backend.check(wait=True)
        finally:
            for backend in self.implementations.values():
                if not graphs.free_after_graphs(backend, backend.close):
                    backend.retire()

    def _compare_tags(self, call: PreparedCall) -> None:
        try:
            tags = self._store_group.all_gather(call.tag, "the call")
        except RanksMissing as error:
            raise PeerError(error.args[0], error.ranks) from error
        if len(set(tags)) > 1:
            raise different_call(tags)

    def _log_selection(self) -> None:
        reasons = [f"not {name}: {why}" for name, why in self.passed_over.items()]
        routes = [str(self.routing_table)] if self.implementations else []
        is_let_down = reasons and not self.implementations and self.world_size > 1
        level = logging.WARNING if is_let_down else logging.INFO
        logger.log(level, "fiar: %s", "; ".join([f"using {self.backend}", *routes, *reasons]))

    def _warn_once_if_slow(self, call: PreparedCall) -> None:
        size_bytes = call.shape.tokens * call.shape.hidden * call.shape.dtype.itemsize
        is_slow = (
            call.kind in ("chunked", "collective")
            and size_bytes <= self._settings.cutoff_or_default_bytes
            and self.routing_table.choose(call.pattern_name, size_bytes) != "collective"
        )
        if is_slow and self._backend and self.rank == 0 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "fiar: a %dx%d call takes the %s route: %s. Declare it in demands or raise "
                "max_workspace_bytes. This is logged once; stats() counts such calls",
                *(call.shape.tokens, call.shape.hidden, call.kind, call.route.reason),
            )


@functools.lru_cache(maxsize=256)
def _example(name: str, hidden: int, dtype: str) -> Pattern:
    return example_pattern(name, Shape((1, hidden), getattr(torch, dtype)), torch.device("cpu"))


def _are_plain(eps: Any, weight_bias: Any, prefetch: Any) -> bool:
    return (
        type(eps) is type(weight_bias) is float
        and 0 <= eps < math.inf
        and math.isfinite(weight_bias)
        and (prefetch is None or (isinstance(prefetch, Tensor) and not is_wrapper(prefetch)))
    )
