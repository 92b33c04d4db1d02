"""Demands, and the one workspace size that serves them all, whatever the order of the calls."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from fiar.capacity.buffer import Capacity
from fiar.capacity.layouts import Layout
from fiar.capacity.route import DEFAULT_CUTOFF_BYTES
from fiar.capacity.units import dtype_name, element_bytes, whole_number
from fiar.errors import UsageError


@dataclass(frozen=True, order=True)
class Demand:
    """A caller will reduce up to `max_tokens` rows of `hidden` elements.

    `dtype` is a torch.dtype or its name, and is kept as the name. `source` labels the caller in
    reports and has no effect on the plan.
    """

    hidden: int
    max_tokens: int
    dtype: Any = "bfloat16"
    source: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", whole_number("hidden", self.hidden))
        object.__setattr__(self, "max_tokens", whole_number("max_tokens", self.max_tokens))
        object.__setattr__(self, "dtype", dtype_name(self.dtype))

    def __str__(self) -> str:
        return f"{self.max_tokens}x{self.hidden} {self.dtype}"


@dataclass(frozen=True)
class Plan:
    """What to ask a backend for, and what its layout predicts. The live workspace may differ."""

    layout: Layout
    request_bytes: int  # for each buffer
    capped: bool  # the demands wanted more than they get

    @property
    def allocation_bytes(self) -> int:
        return self.layout.allocation_bytes(self.request_bytes)

    @property
    def buffer_bytes(self) -> int:
        return self.layout.granted_bytes(self.request_bytes)

    @property
    def capacity(self) -> Capacity:
        return Capacity(self.layout, self.buffer_bytes)


def plan_workspace(
    layout: Layout,
    demands: Iterable[Demand],
    max_workspace_bytes: int | None = None,
    *,
    cutoff_bytes: int | None = DEFAULT_CUTOFF_BYTES,
    oneshot_limit_bytes: int | None = None,
) -> Plan:
    """The smallest workspace in which every declared call below the cutoff fits one launch, both
    two-shot and with its preferred strategy, or the largest one within `max_workspace_bytes`."""
    sizes = [
        _demand_bytes(Capacity(layout, 0, oneshot_limit_bytes), demand, cutoff_bytes)
        for demand in demands
        if layout.takes(demand.dtype)
    ]
    if not sizes:
        raise UsageError(f"demands must hold at least one Demand that {layout.backend} can take")
    request_bytes = min(max(sizes), layout.max_request_bytes)
    if max_workspace_bytes is not None:
        request_bytes = min(request_bytes, layout.buffer_bytes(max_workspace_bytes))
        if request_bytes == 0:
            raise UsageError(
                f"max_workspace_bytes is {max_workspace_bytes}, and the smallest {layout.backend} "
                f"workspace takes {layout.allocation_bytes(1)} bytes"
            )
    return Plan(layout, request_bytes, capped=request_bytes < max(sizes))


def _demand_bytes(unsized: Capacity, demand: Demand, cutoff_bytes: int | None) -> int:
    layout, tokens = unsized.layout, demand.max_tokens
    if cutoff_bytes is not None:
        tokens = max(min(tokens, cutoff_bytes // (demand.hidden * element_bytes(demand.dtype))), 1)
    row_bytes = layout.row_bytes(demand.hidden, demand.dtype)
    crossover = unsized.crossover_tokens(demand.hidden, demand.dtype)
    # The largest one-shot call can need more than the largest call: that is where holes come from.
    return max(
        layout.required_bytes("oneshot", min(tokens, crossover), row_bytes),
        layout.required_bytes("twoshot", tokens, row_bytes),
    )
