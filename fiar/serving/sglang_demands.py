"""From an SGLang server to its demands and backends. The plugin and `fiar plan` both ask here."""

from dataclasses import dataclass

from fiar.capacity import Demand, element_bytes
from fiar.serving.demands import Caller
from fiar.serving.hidden_sizes import HiddenSizes

FUSED_TOKENS = 2048  # SGLang's FUSE_ALLREDUCE_MAX_BATCH_SIZE
_FINALIZING_BACKENDS = ("cuda", "host")  # the others leave a MoE finalize to torch


@dataclass(frozen=True)
class ServedModel:
    role: str  # target or drafter
    sizes: HiddenSizes
    dtype: str  # a drafter has its own


@dataclass(frozen=True)
class SglangDeployment:
    tp: int
    models: tuple[ServedModel, ...]
    batch_invariant: bool = False

    def demands(self) -> list[Demand]:
        return [
            Demand(hidden, FUSED_TOKENS, model.dtype, f"{model.role} {label}".strip())
            for model in self.models
            for label, hidden in (("", model.sizes.hidden), *model.sizes.others)
        ]

    def callers(self) -> list[Caller]:
        """A workspace that takes every batch up to the bound needs no model of SGLang's graphs."""
        return [
            Caller(demand.source, demand.hidden, (), (), FUSED_TOKENS, demand)
            for demand in self.demands()
        ]

    def cutoff_bytes(self) -> int:
        row_bytes = max(demand.hidden * element_bytes(demand.dtype) for demand in self.demands())
        return FUSED_TOKENS * row_bytes

    def fusion_token_bound(self) -> int:
        return FUSED_TOKENS


@dataclass(frozen=True)
class SglangOptions:
    """The settings that decide whether fiar serves, and on what."""

    tp: int
    fusion_backend: str | None  # --flashinfer-allreduce-fusion-backend
    forbids_fusion: bool
    splits_tp_group: bool
    has_all_to_all: bool
    saves_graphs: bool

    def wanted_backend(self, fiar_backend: str, *, on_gpus: bool) -> str | tuple[str, ...]:
        """A name, or those to try."""
        if fiar_backend != "auto":
            return fiar_backend
        if self.fusion_backend == "cutedsl":
            return ("cuda" if on_gpus else "host",)
        return self.fusion_backend or "auto"

    def idle_reason(self, fiar_backend: str) -> str | None:
        """Why SGLang keeps its own all-reduce, if it does."""
        reasons = {
            "the tensor-parallel size is 1": self.tp == 1,
            "--enforce-disable-flashinfer-allreduce-fusion or deterministic inference is on": (
                self.forbids_fusion
            ),
            "attention or the experts sum over a part of the tensor-parallel group": (
                self.splits_tp_group
            ),
            "--moe-a2a-backend is set, and --flashinfer-allreduce-fusion-backend is not": (
                self.has_all_to_all and not self.fusion_backend
            ),
            "--cuda-graph-persistence cannot save fiar's workspace": self.saves_graphs,
            "FIAR_BACKEND is collective": fiar_backend == "collective",
            f"cutedsl fuses the MoE finalize, and fiar's backend {fiar_backend} does not": (
                self.fusion_backend == "cutedsl"
                and fiar_backend not in ("auto", *_FINALIZING_BACKENDS)
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)
