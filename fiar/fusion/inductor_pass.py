"""Puts the rewrite into Inductor, for every thread and in the cache key."""

import hashlib
import logging
from functools import cache
from pathlib import Path
from typing import Any, Self

from torch._functorch.aot_autograd import get_aot_graph_name
from torch._inductor.codegen.common import custom_backend_passes, init_backend_registration
from torch._inductor.custom_graph_pass import CustomGraphModulePass, CustomGraphPass
from torch.fx import Graph, GraphModule

import fiar
from fiar.allreduce import AllReduce
from fiar.eager.redirection import Redirection
from fiar.fusion.operators import registered_name
from fiar.fusion.rewrite import Report, find_sums, rewrite

logger = logging.getLogger("fiar")

_NOT_COMPILED = (
    "an all-reduce ran outside the graphs that the pass rewrote, so fiar made the sum and did not "
    "fuse it. To fuse it, compile the all-reduce and its norm in one function, under no_grad. "
    "This is logged once"
)


class FusionPass(CustomGraphPass):
    """A `post_grad_custom_post_pass` that fuses sums over `ar`'s group with the norms after them.

    It switches eager mode on as well, since one rank may run a graph while another runs the same
    code uncompiled. With `prefetch`, each fused call is told the weight of the GEMM after it.
    """

    def __init__(self, ar: AllReduce, *, prefetch: bool = False) -> None:
        self.reports: list[Report] = []
        self._redirection, self._prefetch = Redirection(ar), bool(prefetch)
        self._redirection.first_use_warning = _NOT_COMPILED

    @property
    def is_on(self) -> bool:
        return self._redirection.is_on

    def __call__(self, graph: Graph) -> None:
        if not (self.is_on and (sums := find_sums(graph))):
            return
        # A graph whose outputs need gradients is a "forward" or a "backward" one.
        if "_inference_" in get_aot_graph_name():
            report = rewrite(graph, self._redirection.ar, self._prefetch)
        else:
            report = Report(left=("the graph needs gradients",) * len(sums))
        self.reports.append(report)
        logger.info("fiar: %s", report)

    def uuid(self) -> Any:
        ar = self._redirection.ar
        served = self.is_on and (registered_name(ar.group), str(ar.device), self._prefetch)
        return _hash_sources(), served

    def disable(self) -> None:
        """Hands the sums back to torch, in the graphs that exist too."""
        self._redirection.disable()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Inductor copies its configuration, and a workspace has no copy


class _DevicePasses(CustomGraphModulePass):
    """The enabled passes, as a device's backend pass. Inductor's config holds for one thread."""

    def __init__(self, earlier: CustomGraphModulePass | None) -> None:
        self.earlier = earlier
        self.passes: list[FusionPass] = []

    def __call__(self, module: GraphModule) -> None:
        if self.earlier:
            self.earlier(module)
        for fusion in self.passes:
            fusion(module.graph)

    def uuid(self) -> Any:
        keys = [fusion.uuid() for fusion in self.passes if fusion.is_on]
        return self.earlier and self.earlier.uuid(), *keys


def enable(ar: AllReduce, *, prefetch: bool = False) -> FusionPass:
    """Switches the pass on for what any thread compiles from now on. Every rank must call it."""
    fusion = FusionPass(ar, prefetch=prefetch)
    init_backend_registration()  # which would otherwise come later, and drop the pass
    installed = custom_backend_passes.get(ar.device.type)
    if not isinstance(installed, _DevicePasses):
        installed = custom_backend_passes[ar.device.type] = _DevicePasses(installed)
    installed.passes = [fusion, *(older for older in installed.passes if older.is_on)]
    return fusion


@cache
def _hash_sources() -> str:
    folders = (Path(fiar.__file__).parent / name for name in ("eager", "fusion", "runtime"))
    sources = sorted(path for folder in folders for path in folder.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
