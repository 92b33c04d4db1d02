"""The state behind an AllReduce: its set-up, its routes, its health and its end."""

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

import torch
import torch.distributed as dist

from fiar.backends import graphs
from fiar.backends.base import BackendContext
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
from fiar.gemm.tuning import GroupChoices
from fiar.patterns.halves import Joined, Shard, Shares
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import Pattern, example_pattern, require_pattern_name
from fiar.patterns.plain import Sum
from fiar.patterns.step import COLLECTIVES
from fiar.runtime import ops
from fiar.runtime.call import PreparedCall
from fiar.runtime.gemms import Gemms
from fiar.runtime.runner import Runner
from fiar.runtime.selector import Selector, check_backend_name
from fiar.runtime.traffic import Traffic

logger = logging.getLogger("fiar")


class Communicator:
    """All of an AllReduce but the calls themselves."""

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
        """Every rank of `group` creates it with the same arguments. docs/api.md has the keywords.

        Arguments:
            group: any ProcessGroup that has this rank.
            demands: the largest call at each hidden size. The workspace is sized once, for all
                of them. Other shapes work too, by a slower route if need be.
        """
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

        # For fiar's own integrations: the backend that `backend` names, and all that are held.
        self.implementation = first = selection.first
        self.implementations = held = selection.backends
        self.routing_table, self.passed_over = selection.table, selection.passed_over
        self.backend = first.name if first else "collective"
        self.multicast = bool(first and first.multicast)
        self.allocation_bytes = sum(backend.allocation_bytes for backend in held.values())
        self.buffer_bytes = max(size.buffer_bytes for size in first.capacities) if first else 0
        self._has_warned = False
        self.traffic = Traffic(held)  # to which a plugin adds the calls that pass fiar by
        before_call = self._compare_tags if check_shapes else None
        self._runner = Runner(self._prepare, self._release, self.traffic, before_call, streams)
        gpu = topologies[self.rank].gpu
        choices = GroupChoices(store_group, gpu.name if gpu else None)
        self.gemms = Gemms(self._runner, self.device, settings.batch_invariant, choices)
        self.name = ops.register(self)
        if self.rank == 0:
            self._log_selection()

    def route(
        self, tokens: int, hidden: int, dtype: torch.dtype | str, pattern: str = "norm"
    ) -> Route:
        """Where a call would go, and why. Nothing is sent.

        Arguments:
            tokens, hidden, dtype: the call's `x` is [tokens, hidden] in `dtype`.
            pattern: an all-reduce's, or "reduce_scatter" or "all_gather".

        Returns:
            The route's `backend`, `strategy`, `chunks`, `kind` and `reason`.
        """
        if pattern in COLLECTIVES[1:]:
            size = whole_number("tokens", tokens, 0), whole_number("hidden", hidden)
            dtype = dtype if isinstance(dtype, torch.dtype) else getattr(torch, dtype_name(dtype))
            x, ranks = torch.empty(size, dtype=dtype, device="meta"), self.world_size
            gather = pattern == "all_gather"
            half = Pattern(Shard(x), Joined(ranks)) if gather else Pattern(Shares(x, ranks), Sum())
            return self._selection.route_half(half)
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
        held = self.implementations.values() if self.implementation else ()
        capacities = (backend.capacity(dtype) for backend in held)
        return max((capacity.usable_tokens(hidden, dtype) for capacity in capacities), default=0)

    def stats(self, collective: str | None = None) -> dict[str, int]:
        """Calls so far, by the kind of their route. A graph counts when captured, not replayed.

        `collective` limits them to "all_reduce", "reduce_scatter" or "all_gather".
        """
        if collective not in (None, *COLLECTIVES):
            raise UsageError(f"collective must be one of {COLLECTIVES}, not {collective!r:.60}")
        counts = dict.fromkeys(ROUTE_KINDS, 0)
        for kind, calls in self.traffic.calls_made().items():
            if kind.route in counts and collective in (None, kind.collective):
                counts[kind.route] += calls
        return counts

    def waited_s(self) -> list[float] | None:
        """By rank, the seconds that this rank's calls, replayed ones too, have waited for it.

        It does not synchronise. Only `cuda` and `host` count waits: without either it is None.
        """
        if self.closed:
            raise UsageError("this AllReduce is closed")
        counted = filter(None, (backend.waited_s() for backend in self.implementations.values()))
        return [sum(waits_s) for waits_s in zip(*counted, strict=True)] or None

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

    def _prepare(self, pattern: Pattern) -> PreparedCall:
        shape, backends = pattern.shape, self.implementations
        if pattern.collective == "all_reduce":
            route = self._selection.route(
                shape.tokens,
                shape.hidden,
                shape.dtype,
                pattern.name,
                lambda name: backends[name].fuses(pattern),
            )
        else:
            route = self._selection.route_half(pattern)
        backend = backends.get(route.backend, self.implementation)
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
        has_fallen_back = reasons and not self.implementations and self.world_size > 1
        level = logging.WARNING if has_fallen_back else logging.INFO
        logger.log(level, "fiar: %s", "; ".join([f"using {self.backend}", *routes, *reasons]))

    def _warn_once_if_slow(self, call: PreparedCall) -> None:
        is_slow = (
            call.kind in ("chunked", "collective")
            and call.input_bytes <= self._settings.cutoff_or_default_bytes
            and self.routing_table.choose(call.pattern_name, call.input_bytes) != "collective"
        )
        if is_slow and self.implementation and self.rank == 0 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "fiar: a %dx%d call takes the %s route: %s. Declare it in demands or raise "
                "max_workspace_bytes. This is logged once; stats() counts such calls",
                *(call.shape.tokens, call.shape.hidden, call.kind, call.route.reason),
            )


@functools.lru_cache(maxsize=256)
def _example(name: str, hidden: int, dtype: str) -> Pattern:
    return example_pattern(name, Shape((1, hidden), getattr(torch, dtype)), torch.device("cpu"))
