"""Decides, once, which backends to hold and which calls each one gets."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fiar.backends.base import Backend, BackendContext
from fiar.backends.collective import Collective
from fiar.backends.cuda import CudaBackend
from fiar.backends.flashinfer import FlashInferBackend
from fiar.backends.host import HostBackend
from fiar.backends.mnnvl import MnnvlBackend
from fiar.backends.trtllm import TrtllmBackend
from fiar.capacity import MAX_CHUNKS, Route, Router, auto_order, dtype_name, element_bytes
from fiar.capacity.backend_order import FUSION_PAYS_BYTES, rankings, why_p2p_is_off
from fiar.capacity.route import COLLECTIVE
from fiar.capacity.units import MAX_BYTES, whole_number
from fiar.distributed.fabric import why_peer_stores_fail
from fiar.distributed.store import StepFailed
from fiar.distributed.topology import why_not_one_host
from fiar.errors import SetupError, UsageError
from fiar.patterns.pattern import Pattern
from fiar.runtime import startup as steps
from fiar.runtime import timing
from fiar.runtime.halves import GATHERS, HALVES, half_name, route_half
from fiar.runtime.routing_table import Band, RoutingTable, Times, bands_by_cutoff, bands_by_time

logger = logging.getLogger("fiar")

BACKENDS: dict[str, type[Backend]] = {
    kind.name: kind for kind in (CudaBackend, MnnvlBackend, TrtllmBackend, HostBackend)
}


def check_backend_name(name: str | Sequence[str], batch_invariant: bool) -> None:
    if batch_invariant and isinstance(name, str) and name in BACKENDS and not BACKENDS[name].exact:
        raise UsageError(f"batch_invariant cannot be promised on backend {name!r}")


@dataclass(frozen=True)
class Selection:
    """The backends that are held, and the table that shares the calls out among them."""

    table: RoutingTable
    backends: dict[str, Backend]
    first: Backend | None  # it serves the smallest fused calls that any of them serves
    passed_over: dict[str, str]
    context: BackendContext

    def route(
        self, tokens: int, hidden: int, dtype: object, pattern: str, fuses: Callable[[str], bool]
    ) -> Route:
        """`fuses` says whether the backend of that name has a kernel for this very call."""
        tokens, hidden = whole_number("tokens", tokens, 0), whole_number("hidden", hidden)
        dtype = dtype_name(dtype)

        max_chunks = None if self.context.settings.batch_invariant else MAX_CHUNKS
        routes = {
            name: Router(backend.capacity(dtype), None, max_chunks).route(tokens, hidden, dtype)
            for name, backend in self.backends.items()
        }
        if not routes:
            return Router(None).route(tokens, hidden, dtype)
        size_bytes = tokens * hidden * element_bytes(dtype)
        unfit = [name for name, route in routes.items() if route.backend == COLLECTIVE]
        name = self.table.choose(pattern, size_bytes, unfit, fuses)
        if name != COLLECTIVE:
            return routes[name]
        if (meant := self.table.choose(pattern, size_bytes)) in unfit:
            return routes[meant]
        return Route(COLLECTIVE, self.table.why_collective(pattern, size_bytes))

    def route_half(self, pattern: Pattern) -> Route:
        """Of a gather or a reduce-scatter. The table has a say only where it has bands for it."""
        shape, ranks = pattern.shape, self.context.store_group.size
        name = half_name(pattern.collective, shape.tokens)
        size_bytes = ranks * shape.tokens * shape.hidden * shape.dtype.itemsize
        if name in self.table.bands and self.table.choose(name, size_bytes) == COLLECTIVE:
            return Route(COLLECTIVE, self.table.why_collective(name, size_bytes))
        return route_half(pattern, self.backends.values(), self.context.settings)


class Selector:
    """All ranks run `select` together, and come to the same Selection."""

    def __init__(self, context: BackendContext, collective: Collective) -> None:
        self._context, self._collective, self._settings = context, collective, context.settings
        self._held: dict[str, Backend] = {}
        self._passed_over: dict[str, str] = {}
        self._failed_trial: str | None = None  # the first backend whose calls went wrong
        self._has_tried_cuda = False
        self._peer_fault: str | None = None  # why no GPU backend may be tried

    def select(self) -> Selection:
        if self._settings.backend not in (HostBackend.name, COLLECTIVE):
            self._peer_fault = self._find_peer_fault()
        try:
            table = self._fill()
        except Exception:
            for backend in self._held.values():
                steps.close(backend)
            raise
        first = next((self._held[name] for name in table.winners("norm")), None)
        return Selection(table, self._held, first, self._passed_over, self._context)

    def _fill(self) -> RoutingTable:
        settings = self._settings
        usual = auto_order(any(place.gpu for place in self._context.topologies))
        profiled = [
            tuning.backend
            for tuning in settings.profile
            if not (settings.batch_invariant and tuning.is_fallback_for_small_calls)
        ]
        barred = [n for n, kind in BACKENDS.items() if settings.batch_invariant and not kind.exact]
        for source, order in rankings(settings.backend, usual, profiled, barred).items():
            is_timed = source == "order" and not profiled and self._is_worth_timing(order)
            table = self._by_timing(order) if is_timed else self._in_order(source, order)
            table = replace(table, own_patterns=settings.own_patterns)
            table = self._hold(self._with_halves(table))
            if self._held:
                break
        return table

    def _in_order(self, source: str, order: Sequence[str]) -> RoutingTable:
        cutoffs = {
            name: self._settings.of_backend(name).cutoff_or_default_bytes
            for name in (*order, COLLECTIVE)
        }
        if self._settings.batch_invariant:  # one backend takes every call
            cutoffs = dict.fromkeys(cutoffs, MAX_BYTES)
            order = list(cutoffs)[: list(cutoffs).index(COLLECTIVE)]
        return RoutingTable(source, bands_by_cutoff(cutoffs), _patterns_of(order))

    def _is_worth_timing(self, order: Sequence[str]) -> bool:
        candidates = len(_patterns_of(order)) + self._collective.is_worth_timing
        if candidates < 2 or self._settings.batch_invariant or self._context.store_group.size == 1:
            return False
        return timing.is_meaningful(self._context)

    def _by_timing(self, order: Sequence[str]) -> RoutingTable:
        """One backend at a time, so that the memory cap holds meanwhile too."""
        times: dict[str, Times] = {name: {} for name in (*order, COLLECTIVE)}
        try:
            for name in _patterns_of(order):
                times[name] = self._time(name)
        except StepFailed as failure:
            self._warn(f"going by the order: {name} was not timed: {failure}")
            return self._in_order("order", [n for n in order if n not in self._passed_over])
        usable = _patterns_of([name for name in order if name not in self._passed_over])
        if usable and self._collective.is_worth_timing:
            try:
                times[COLLECTIVE] = self._measure(COLLECTIVE, None)
            except StepFailed as failure:
                self._passed_over[COLLECTIVE] = f"it could not be timed: {failure}"
        bands = bands_by_time(times, self._settings.cutoff_or_default_bytes)
        return RoutingTable("timing", bands, usable)

    def _with_halves(self, table: RoutingTable) -> RoutingTable:
        """Adds an engine's gathers and reduce-scatters. Those that get no bands stay with it."""
        able = table.patterns if table.source == "timing" else table.winners()
        name = next((n for n in able if not issubclass(BACKENDS[n], FlashInferBackend)), None)
        if not (name and table.winners("norm") and timing.halves_of(self._collective)):
            return table
        # A profile and batch invariance both fix how sums round. A gather has nothing to round.
        is_pinned = table.source == "profile" or self._settings.batch_invariant
        halves = GATHERS if is_pinned else HALVES
        largest_bytes = timing.largest_timed_bytes(self._context)
        if table.source == "choice":
            bands = dict.fromkeys(halves, (Band(largest_bytes, (name, COLLECTIVE)),))
            return replace(table, bands={**table.bands, **bands})
        if not (self._collective.is_worth_timing and timing.is_meaningful(self._context)):
            return table
        try:
            own = self._time(name, table.largest_input_bytes(name), halves)
            if name in self._passed_over:
                return table.among(table.patterns.keys() - {name})
            # The engine's come first, so the margin is in their favour.
            times = {COLLECTIVE: self._measure(COLLECTIVE, None, halves), name: own}
        except StepFailed as failure:
            self._warn(f"gathers and reduce-scatters were not timed: {failure}")
            return table
        return replace(table, bands={**table.bands, **bands_by_time(times, largest_bytes, halves)})

    def _time(
        self, name: str, largest_input_bytes: int = MAX_BYTES, halves: Sequence[str] = ()
    ) -> Times:
        """Nothing if the backend does not work. StepFailed says nothing against it."""
        if not (backend := self._set_up(name, largest_input_bytes)):
            return {}
        try:
            with steps.closing_on_failure(backend):
                times = self._measure(name, backend, halves)
        except StepFailed as failure:
            # One rank's mishap makes the calls of the others fail, so all must blame a call.
            if not all(why.startswith(timing.FAILED_CALL) for why in failure.reasons.values()):
                raise
            self._passed_over[name] = str(failure)
            self._failed_trial = self._failed_trial or name
            return {}
        steps.close(backend)
        return times

    def _measure(self, name: str, backend: Backend | None, halves: Sequence[str] = ()) -> Times:
        measure = partial(timing.measure, self._context, backend, self._collective, halves)
        return steps.run_trial(self._context, f"the timing of {name}", backend, measure)

    def _warn(self, text: str) -> None:
        if self._context.store_group.rank == 0:
            logger.warning("fiar: %s", text)

    def _hold(self, table: RoutingTable) -> RoutingTable:
        """Sets up each winner for the sizes that it wins. Where one fails, the next wins."""
        sized_for: dict[str, int] = {}
        while name := self._next_to_hold(table):
            sized_for[name] = table.largest_input_bytes(name)
            if backend := self._set_up(name, sized_for[name]):
                self._held[name] = backend
                continue
            table = table.among(table.patterns.keys() - {name})
            # One that inherits larger calls is set up again: a workspace never grows.
            for heir in [n for n in self._held if table.largest_input_bytes(n) > sized_for[n]]:
                steps.close(self._held.pop(heir))
        if table.source == "timing":
            for name in table.patterns:
                if name not in self._held:
                    self._passed_over[name] = "it was no faster at any size"
        return table.among(self._held)

    def _next_to_hold(self, table: RoutingTable) -> str | None:
        """`cuda` tries the links first, having a deadline. Under a cap, the table's order holds."""
        waiting = [name for name in table.winners() if name not in self._held]
        if CudaBackend.name in waiting and self._settings.max_workspace_bytes is None:
            return CudaBackend.name
        return next(iter(waiting), None)

    def _set_up(self, name: str, largest_input_bytes: int = MAX_BYTES) -> Backend | None:
        if name == CudaBackend.name:
            self._has_tried_cuda = True
        elif issubclass(BACKENDS[name], FlashInferBackend) and name != self._settings.backend:
            self._test_links_between_hosts()
        settings = self._settings.of_backend(name)
        cutoff_bytes = min(settings.cutoff_or_default_bytes, largest_input_bytes)
        settings = replace(settings, cutoff_bytes=cutoff_bytes)
        if settings.max_workspace_bytes is not None:
            taken_bytes = sum(backend.allocation_bytes for backend in self._held.values())
            left_bytes = max(settings.max_workspace_bytes - taken_bytes, 0)
            settings = replace(settings, max_workspace_bytes=left_bytes)
        try:
            reason = self._peer_fault or why_not_after(self._failed_trial, name)
            if reason and name != HostBackend.name:
                raise self._context.store_group.failure_on_all_ranks(reason)
            context = replace(self._context, settings=settings)
            return steps.set_up(BACKENDS[name], context, self._collective)
        except StepFailed as failure:
            if name == settings.backend:
                raise SetupError(f"backend {name!r} is not usable: {failure}") from failure
            if failure.purpose.startswith(steps.SELF_TEST):
                self._failed_trial = self._failed_trial or name
            beside = f"beside {' and '.join(self._held)}, " if self._held else ""
            self._passed_over[name] = f"{beside}{failure}"
            return None

    def _test_links_between_hosts(self) -> None:
        """By `cuda`'s self-test, which has a deadline. The test of peer access stays in a host."""
        if self._has_tried_cuda or not why_not_one_host(self._context.topologies):
            return
        if backend := self._set_up(CudaBackend.name, FUSION_PAYS_BYTES):
            steps.close(backend)

    def _find_peer_fault(self) -> str | None:
        """Why peer access is off or broken. All ranks get the same answer."""
        context = self._context
        is_named = self._settings.backend in BACKENDS  # which overrides the variables
        reasons = context.store_group.all_gather(None if is_named else why_p2p_is_off(os.environ))
        if reason := next(filter(None, reasons), None):
            return reason
        probe = partial(
            why_peer_stores_fail, context.store_group, context.topologies, context.device
        )
        try:
            return steps.run_step(context, "the test of peer access", probe)
        except StepFailed as failure:
            return f"the test of peer access failed: {failure}"


def why_not_after(failed: str | None, name: str) -> str | None:
    """Why the backend `name` must not be tried once the calls of `failed` have gone wrong."""
    if failed and issubclass(BACKENDS.get(name, Backend), FlashInferBackend):
        return f"its kernels have no deadline, and {failed} has just failed on the same links"
    return None


def _patterns_of(names: Sequence[str]) -> dict[str, Sequence[str]]:
    return {name: BACKENDS[name].patterns() for name in names if name != COLLECTIVE}
