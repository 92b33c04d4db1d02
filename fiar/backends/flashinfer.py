"""What the two FlashInfer backends share."""

import importlib
import re
from abc import abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from fiar.backends.base import Backend, Kernel, Norm, Site
from fiar.backends.collective import name_absent_ranks
from fiar.backends.streams import StreamOrder
from fiar.capacity import Strategy
from fiar.cluster.council import Council
from fiar.cluster.deadline import call_with_deadline
from fiar.cluster.watchdog import Watchdog
from fiar.errors import PeerError, SetupError

Launch = Callable[[torch.Tensor, torch.Tensor, Norm | None], None]


def import_flashinfer(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"flashinfer.{module}")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("flashinfer"):
            raise
        raise SetupError(
            "FlashInfer 0.6.15.post1 or later is not installed. Install fiar's flashinfer extra"
        ) from error


def flashinfer_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", import_flashinfer("version").__version__)[:3]))


class CouncilComm:
    """FlashInfer's CommBackend over a Council, which gives its set-up a deadline and a veto."""

    def __init__(self, council: Council) -> None:
        self._council = council

    def Get_rank(self) -> int:
        return self._council.rank

    def Get_size(self) -> int:
        return self._council.size

    def allgather(self, data: Any) -> list[Any]:
        return self._council.gather(data, "FlashInfer's set-up")

    def bcast(self, data: Any, root: int) -> Any:
        return self.allgather(data if root == self._council.rank else None)[root]

    def barrier(self) -> None:
        self.allgather(None)


class FlashInferBackend(Backend):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.workspaces: list[Any] = []  # FlashInfer's own objects, in the order of `capacities`
        self._watchdog: Watchdog | None = None
        self._is_stuck = False

    @abstractmethod
    def _allocate(self) -> None:
        """Fills `workspaces` and `capacities`, and sets `allocation_bytes`."""

    @abstractmethod
    def _bind(self, workspace: Any, strategy: Strategy) -> Launch:
        """The launch, for 2-D tensors and a Norm that has a residual."""

    def open(self) -> None:
        self._allocate()
        on_gpu = self.site.device.type == "cuda"
        self._streams = StreamOrder(self.site.device) if on_gpu else None
        self._watchdog = Watchdog(self.site.council)

    def workspace(self, dtype: torch.dtype) -> Any:
        return self.workspaces[self.capacities.index(self.capacity(dtype))]

    def before_launch(self) -> None:
        """Must precede every launch on a workspace."""
        assert self._watchdog is not None
        if self._watchdog.failure:
            raise self._watchdog.failure
        if self._streams:
            self._streams.enter()
        self._watchdog.launches += 1

    def bind(self, strategy: Strategy, tokens: int, hidden: int, dtype: torch.dtype) -> Kernel:
        launch = self._bind(self.workspace(dtype), strategy)

        def kernel(x: torch.Tensor, out: torch.Tensor, norm: Norm | None) -> bool:
            if norm and norm.residual is None:
                norm = norm._replace(residual=torch.zeros_like(x))
            if x.ndim != 2:
                x, out = x.view(tokens, -1), out.view(tokens, -1)
                if norm and norm.residual is not None:
                    norm = norm._replace(
                        residual=norm.residual.view(tokens, -1),
                        residual_out=norm.residual_out.view(tokens, -1),
                    )
            self.before_launch()
            launch(x, out, norm)
            return True

        return kernel

    def check(self, wait: bool) -> None:
        if self._watchdog and self._watchdog.failure:
            raise self._watchdog.failure
        if wait and (failure := self._drain()):
            raise failure

    def _drain(self) -> PeerError | None:
        device, timeout_s = self.site.device, self.site.settings.timeout_s
        try:
            if device.type == "cuda":
                call_with_deadline(lambda: torch.cuda.synchronize(device), timeout_s)
        except TimeoutError:
            self._is_stuck = True
            problem = f"FlashInfer's kernel is still waiting after {timeout_s:g} s"
            return name_absent_ranks(self.site, problem)
        return None

    def close(self) -> None:
        if self._watchdog:
            self._is_stuck = self._is_stuck or bool(self._watchdog.failure or self._drain())
            self._watchdog.stop()
        if self._is_stuck:
            _ABANDONED_WORKSPACES.extend(self.workspaces)
        else:
            for workspace in self.workspaces:
                self._destroy(workspace)
        self.workspaces = []

    def _destroy(self, workspace: Any) -> None:
        workspace.destroy()


# Freeing memory waits for the GPU, so a workspace with a kernel stuck on it is kept for good.
_ABANDONED_WORKSPACES: list[Any] = []
