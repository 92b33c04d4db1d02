"""What the two FlashInfer backends share."""

import importlib
import re
from abc import abstractmethod
from types import ModuleType
from typing import Any

import torch

from fiar.backends.base import Backend, BackendContext, Kernel
from fiar.backends.collective import name_absent_ranks
from fiar.capacity import Launch, Strategy
from fiar.distributed.deadline import call_with_deadline
from fiar.distributed.store import StoreGroup
from fiar.distributed.watchdog import Watchdog
from fiar.errors import PeerError, SetupError
from fiar.patterns.pattern import Pattern
from fiar.patterns.rmsnorm import RmsNorm
from fiar.quant import NVFP4

# FlashInfer's names for its quantising patterns, by fiar's name and whether the norm is kept.
_QUANTISING = {
    ("fp8", False): "kARResidualRMSNormFP8Quant",
    ("fp8", True): "kARResidualRMSNormOutFP8Quant",
    ("nvfp4", False): "kARResidualRMSNormFP4Quant",
    ("nvfp4", True): "kARResidualRMSNormOutFP4Quant",
}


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


class StoreCommBackend:
    """FlashInfer's CommBackend over the store, so its set-up has a deadline and shares errors."""

    def __init__(self, store_group: StoreGroup) -> None:
        self._store_group = store_group

    def Get_rank(self) -> int:
        return self._store_group.rank

    def Get_size(self) -> int:
        return self._store_group.size

    def allgather(self, data: Any) -> list[Any]:
        return self._store_group.all_gather(data, "FlashInfer's set-up")

    def bcast(self, data: Any, root: int) -> Any:
        return self.allgather(data if root == self._store_group.rank else None)[root]

    def barrier(self) -> None:
        self.allgather(None)


class FlashInferBackend(Backend):
    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self.workspaces: list[Any] = []  # FlashInfer's own objects, in the order of `capacities`
        self._watchdog: Watchdog | None = None
        self._is_stuck = False
        self._timeout_s = context.store_group.timeout_s

    @classmethod
    def patterns(cls) -> tuple[str, ...]:
        return "sum", "norm", "fp8", "nvfp4"

    @abstractmethod
    def _allocate(self) -> None:
        """Fills `workspaces` and `capacities`, and sets `allocation_bytes`."""

    @abstractmethod
    def _normalises(self, hidden: int, dtype: torch.dtype) -> bool:
        """Whether its kernels can normalise such a row."""

    @abstractmethod
    def _options(self, strategy: Strategy, dtype: torch.dtype, name: str) -> dict[str, Any]:
        """Those of `allreduce_fusion`, for the pattern of this name."""

    def open(self) -> None:
        self._allocate()
        self._watchdog = Watchdog(self.context.store_group)

    def workspace(self, dtype: torch.dtype) -> Any:
        return self.workspaces[self.capacities.index(self.capacity(dtype))]

    def before_launch(self) -> None:
        """Must precede every launch on a workspace."""
        assert self._watchdog is not None
        if self._watchdog.failure:
            raise self._watchdog.failure
        if self.context.streams:
            self.context.streams.enter()
        self._watchdog.launches += 1

    def set_timeout(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s

    def count_replay(self, calls: int) -> None:
        assert self._watchdog is not None
        self._watchdog.launches += calls

    def fuses(self, pattern: Pattern) -> bool:
        shape, norm = pattern.shape, pattern.epilogue
        if pattern.name == "nvfp4":
            gpus = (topology.gpu for topology in self.context.topologies)
            if shape.dtype.itemsize > 2 or not all(gpu and gpu.capability[0] >= 10 for gpu in gpus):
                return False
        return pattern.name == "sum" or (
            pattern.name in self.patterns()
            and isinstance(norm, RmsNorm)
            and norm.weight.dtype == shape.dtype
            and self._normalises(shape.hidden, shape.dtype)
        )

    def bind(self, pattern: Pattern, launch: Launch) -> Kernel | None:
        api, shape, name = import_flashinfer("comm.allreduce"), pattern.shape, pattern.name
        is_whole = launch.rows == slice(0, shape.tokens)
        options = {
            "workspace": self.workspace(shape.dtype),
            "use_oneshot": launch.strategy == "oneshot",
            **self._options(launch.strategy, shape.dtype, name),
        }
        if isinstance(pattern.quantiser, NVFP4):
            if not is_whole or pattern.quantiser.layout != "swizzled":
                return None  # the scales of its rows are not together
            options["layout_code"] = 0  # QuantizationSFLayout.SWIZZLED_128x4
        plain = "kAllReduce" if name == "sum" else "kARResidualRMSNorm"
        code = getattr(
            api.AllReduceFusionPattern, _QUANTISING.get((name, pattern.keeps_norm), plain)
        )
        is_as_needed = is_whole and len(shape.size) == 2

        def rows(tensor: Any) -> Any:
            if is_as_needed or tensor is None:
                return tensor
            return tensor.view(shape.tokens, -1)[launch.rows]

        def reduce(x: torch.Tensor, out: torch.Tensor, _prefetch: object) -> bool:
            self.before_launch()
            api.allreduce_fusion(rows(x), pattern=code, output=rows(out), **options)
            return True

        def normalise(x: Any, weight: Any, residual: Any, eps: Any, bias: Any, *rest: Any) -> bool:
            scale, out, residual_out, values, scales, *_ = (
                (None, *rest[:2], None, None) if name == "norm" else rest
            )
            x = rows(x)
            residual = torch.zeros_like(x) if residual is None else rows(residual)
            self.before_launch()
            api.allreduce_fusion(
                x,
                pattern=code,
                residual_in=residual,
                residual_out=rows(residual_out),
                norm_out=rows(out),
                rms_gamma=weight,
                rms_eps=eps,
                weight_bias=bias,
                quant_out=rows(values),
                scale_out=scales if name == "nvfp4" else None,
                scale_factor=scale,
                **options,
            )
            return True

        return Kernel(reduce if name == "sum" else normalise)

    def check(self, wait: bool) -> None:
        if self._watchdog and self._watchdog.failure:
            raise self._watchdog.failure
        if wait and (failure := self._drain()):
            raise failure

    def _drain(self) -> PeerError | None:
        device, timeout_s = self.context.device, self._timeout_s
        try:
            if device.type == "cuda":
                call_with_deadline(lambda: torch.cuda.synchronize(device), timeout_s)
        except TimeoutError:
            self._is_stuck = True
            problem = f"FlashInfer's kernel is still waiting after {timeout_s:g} s"
            return name_absent_ranks(self.context, problem)
        return None

    def retire(self) -> None:
        if self._watchdog:
            self._watchdog.stop()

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
