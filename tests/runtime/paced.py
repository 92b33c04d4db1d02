"""Backends of known speeds: the real CPU kernel under other names, charged to a clock of ours."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

import fiar
from fiar.backends.base import Kernel
from fiar.backends.collective import Collective
from fiar.backends.host import HostBackend
from fiar.capacity import HostLayout
from fiar.runtime import selector, timing
from fiar.runtime.halves import half_name

HIDDEN, TOKENS = 256, 1024
ROW_BYTES = 4 * HIDDEN
DEMAND = fiar.Demand(HIDDEN, TOKENS, "float32")  # timed at 1, 4, 16, 64, 256 and 1024 tokens


class Rig:
    """`speeds` gives each candidate's microseconds, as a function of tokens, pattern and rank."""

    def __init__(self, group, speeds, with_fp8=(), broken=()):
        self.group, self.speeds, self.with_fp8, self.broken = group, speeds, with_fp8, broken
        self.clock_s, self.launched, self.open, self.opened = 0.0, [], set(), []
        self.peak_bytes = 0

    def charge(self, name, tokens, pattern):
        self.clock_s += self.speeds[name](tokens, pattern, self.group.rank()) / 1e6
        self.launched.append(name)

    @contextmanager
    def create(self, **options):
        kinds = {name: _kind(self, name) for name in self.speeds if name != "collective"}
        with ExitStack() as stack:
            for patch in (
                mock.patch.dict(selector.BACKENDS, kinds),
                mock.patch.object(selector, "auto_order", lambda on_gpus: list(kinds)),
                mock.patch.object(timing, "perf_counter", lambda: self.clock_s),
                mock.patch.object(Collective, "is_worth_timing", "collective" in self.speeds),
            ):
                stack.enter_context(patch)
            options = {"device": "cpu", "fallback": self.fallback, **options}
            yield stack.enter_context(fiar.AllReduce(self.group, DEMAND, **options))

    def fallback(self, x):
        self.charge("collective", len(x), None)
        torch.distributed.all_reduce(x, group=self.group)

    def served_by(self, ar, tokens, pattern="norm"):
        """Who really carries out a call, whose result must be right and whose route must say so."""
        x = torch.full((tokens, HIDDEN), ar.rank + 1.0)
        weight, total = torch.ones(HIDDEN), ar.world_size * (ar.world_size + 1) / 2
        self.speeds.setdefault("collective", lambda *_: 1)
        self.launched.clear()
        if pattern == "sum":
            summed = ar.all_reduce(x)
        else:
            scale = torch.ones(1) if pattern == "fp8" else None
            _, summed = ar.all_reduce_rmsnorm(x, weight, fp8_scale=scale)
        assert summed.unique().tolist() == [total]
        [name] = set(self.launched)
        assert ar.route(tokens, HIDDEN, x.dtype, pattern).backend == name
        return name


def _kind(rig, backend_name):
    class Layout(HostLayout):
        backend = backend_name

    class Paced(HostBackend):
        name = backend_name

        @classmethod
        def patterns(cls):
            return "sum", "norm", *["fp8"] * (cls.name in rig.with_fp8)

        def open(self):
            if self.name in rig.broken and self.context.store_group.rank == 1:
                raise RuntimeError("injected")
            self._plan = self.context.plan(Layout(self.context.store_group.size))
            super().open()
            rig.open.add(self)
            rig.opened.append(self.name)
            rig.peak_bytes = max(
                rig.peak_bytes, sum(backend.allocation_bytes for backend in rig.open)
            )

        def close(self):
            rig.open.discard(self)
            super().close()

        def fuses(self, pattern):
            return pattern.name in (*self.patterns(), "scatter+sum", "shard+gather")

        def bind(self, pattern, launch):
            name, tokens = pattern.name, launch.rows.stop - launch.rows.start
            if pattern.collective != "all_reduce":  # charged for each launch, by the whole call
                name = half_name(pattern.collective, pattern.shape.tokens)
                tokens = pattern.shape.tokens * pattern.shape.hidden // HIDDEN
            kernel = super().bind(pattern._replace(quantiser=None, keeps_norm=True), launch).launch

            def charged(*arguments):
                rig.charge(self.name, tokens, name)
                if name != "fp8":
                    return kernel(*arguments)
                *inputs, scale, _, added, values, prefetch = arguments
                normed = torch.empty_like(added)
                kernel(*inputs, normed, added, prefetch)
                values.copy_(normed / scale)
                return True

            return Kernel(charged)

    return Paced


def flat(time_us):
    return lambda *_: time_us
