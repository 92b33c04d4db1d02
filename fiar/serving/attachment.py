"""A plugin's hold on one tensor-parallel group: a workspace, or the reason why there is none."""

import logging
import socket
from collections.abc import Mapping
from typing import Any

import fiar
from fiar.allreduce import AllReduce
from fiar.distributed.store import RanksMissing, StoreGroup
from fiar.errors import SetupError, name_ranks
from fiar.serving import status
from fiar.serving.engine import HALVES_GROUP, Engine
from fiar.serving.settings import PluginSettings
from fiar.serving.workspace import UnfusedKernels, WorkspaceProxy

BARRIER_TIMEOUT_S = 120.0  # the ranks have just built their group together
DEFAULT_TIMEOUT_S = 1800  # a rank can spend many minutes compiling
_CUSTOM_ALL_REDUCE_SIZES = 2, 4, 6, 8  # on one host, in both engines


class Attachment:
    """`group` is the engine's GroupCoordinator."""

    deployment: Any  # a Workload, once there is a plan
    _store_group: StoreGroup

    def __init__(self, engine: Engine, group: Any) -> None:
        self.engine, self.group = engine, group
        self.workspace: WorkspaceProxy | None = None
        self.idle_reason: str | None = None  # why the engine keeps its own all-reduce

    def wait_for_ranks(self) -> None:
        """Each node reads its own environment, so some may lack the plugin. This names them."""
        try:
            self._store_group = StoreGroup.of(self.group.cpu_group, BARRIER_TIMEOUT_S)
            self._store_group.all_gather(None)
        except RanksMissing as error:
            name = self.engine.name.upper()
            raise SetupError(
                f"fiar's plugin did not answer on tensor-parallel {name_ranks(error.ranks)}",
                remedy=f"On every node, install fiar, set FIAR_{name}=1, and add fiar to "
                f"{name}_PLUGINS if that is set",
            ) from error

    def require_same(self, settings: PluginSettings, of_engine: Mapping[str, object]) -> None:
        """A profile's path may differ. The AllReduce compares what is in it."""
        self._store_group.require_agreement(
            {
                "the version of fiar": fiar.__version__,
                "FIAR_BACKEND": settings.backend,
                "FIAR_MAX_WORKSPACE": settings.max_workspace_bytes,
                f"the patches for {HALVES_GROUP}": HALVES_GROUP in self.engine.installed,
                **of_engine,
            }
        )

    def custom_all_reduce_is_off(self, is_switched_off: bool, custom: Any) -> bool:
        """By the user's flag, or because the engine's `custom` one found the GPUs unfit. Its
        verdict can differ by rank, so all ranks call this together."""
        has_declined = custom is not None and custom.disabled
        everyone = self._store_group.all_gather(
            (socket.gethostname(), is_switched_off, has_declined)
        )
        hosts, switched_off, declined = zip(*everyone, strict=True)
        could_serve = len(set(hosts)) == 1 and len(hosts) in _CUSTOM_ALL_REDUCE_SIZES
        return any(switched_off) or (could_serve and any(declined))

    def serve(
        self, allreduce: AllReduce, unfused: UnfusedKernels | None, *, is_named: bool
    ) -> None:
        """Makes the workspace, unless the choice of backend fell on the engine's own."""
        passed_over = "; ".join(f"not {name}: {why}" for name, why in allreduce.passed_over.items())
        if allreduce.backend == "collective" and not is_named:
            source = allreduce.routing_table.source
            allreduce.close()
            self.disable(passed_over or f"the {source} found the fallback fastest")
            return
        self.workspace = WorkspaceProxy(allreduce, unfused, self.engine.name.lower())
        if passed_over:
            level = logging.INFO if "cuda" in allreduce.implementations else logging.WARNING
            self.log(level, f"using {allreduce.backend}; {passed_over}")
        fuser = "the pass" if self.engine.name == "vLLM" else self.engine.name
        self.log(logging.INFO, status.start_up_line(allreduce, self.deployment, fuser))
        self.log(logging.INFO, str(allreduce.routing_table))

    def disable(self, reason: str) -> None:
        self.idle_reason, self.workspace = reason, None
        self.log(logging.WARNING, f"{self.engine.name} keeps its own all-reduce: {reason}")

    def stats(self) -> dict[str, Any]:
        rank = self.group.rank
        if self.workspace is None:
            return {"rank": rank, "backend": None, "reason": self.idle_reason, "calls": []}
        return {"rank": rank, **status.stats(self.workspace, self.deployment)}

    def log(self, level: int, text: str) -> None:
        if self.group.rank_in_group == 0:
            self.engine.logger.log(level, "fiar: %s", text)
