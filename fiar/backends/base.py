"""The interface of a backend that has a workspace."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from fiar.backends.settings import Settings
from fiar.capacity import Capacity, Layout, Plan, Strategy, plan_workspace
from fiar.cluster.council import Council
from fiar.cluster.topology import Place


class Norm(NamedTuple):
    """What follows the sum in a fused call."""

    weight: torch.Tensor
    residual: torch.Tensor | None
    residual_out: torch.Tensor
    eps: float
    weight_bias: float
    fp8_scale: torch.Tensor | None = None


# What fiar's own kernels take in place of a Norm's fields, for a plain all-reduce.
NO_NORM = (None, None, None, 0.0, 0.0, None)

# (x, out, norm), all contiguous and aligned, with rows as wide as the layout pads them. It returns
# whether it took them.
Kernel = Callable[[torch.Tensor, torch.Tensor, Norm | None], bool]
# (x, out, *norm), unchecked. It returns False, having done nothing, if they need Python's care.
Shortcut = Callable[..., bool]


@dataclass(frozen=True)
class Site:
    """All that a backend is set up from. It is the same on every rank, but for the rank's own."""

    group: torch.distributed.ProcessGroup
    device: torch.device
    council: Council
    places: Sequence[Place]
    settings: Settings

    def plan(self, layout: Layout, share: int = 1) -> Plan:
        """The plan for `layout`, within one `share`th of the memory cap."""
        settings = self.settings
        cap_bytes = settings.max_workspace_bytes
        return plan_workspace(
            layout,
            settings.demands,
            None if cap_bytes is None else cap_bytes // share,
            cutoff_bytes=settings.cutoff_or_default_bytes,
            oneshot_limit_bytes=settings.oneshot_limit_bytes,
        )

    def capacity(self, layout: Layout, buffer_bytes: int) -> Capacity:
        return Capacity(layout, buffer_bytes, self.settings.oneshot_limit_bytes)


class Backend(ABC):
    """The constructor only checks and compiles. `open` runs on all ranks together, and may vote."""

    name: ClassVar[str]
    exact: ClassVar[bool] = False  # follows the numerical recipe bit for bit
    takes_fp32_weights: ClassVar[bool] = False
    writes_fp8: ClassVar[bool] = False

    def __init__(self, site: Site) -> None:
        self.site = site
        self.capacities: list[Capacity] = []  # one a workspace, as read back from it
        self.allocation_bytes = 0

    @abstractmethod
    def open(self) -> None:
        """Allocates the workspace, and sets `capacities` and `allocation_bytes`."""

    @abstractmethod
    def bind(self, strategy: Strategy, tokens: int, hidden: int, dtype: torch.dtype) -> Kernel:
        """The launch for a shape that fits."""

    @abstractmethod
    def fuses(self, hidden: int, dtype: torch.dtype) -> bool:
        """Whether its kernels can normalise such a row. If not they are given no Norm."""

    @abstractmethod
    def check(self, wait: bool) -> None:
        """Raises PeerError if a call has failed. With `wait`, queued calls finish first."""

    @abstractmethod
    def close(self) -> None:
        """Frees what is held, at any stage of set-up, without waiting for other ranks."""

    def bind_shortcut(
        self, strategy: Strategy, tokens: int, hidden: int, dtype: torch.dtype
    ) -> Shortcut | None:
        """As `bind`, for backends whose native code checks the operands."""
        return None

    def announce(self, tokens: int, hidden: int, dtype: torch.dtype) -> None:  # noqa: B027
        """Comes before a call that is not one launch, for backends that compare ranks' shapes."""

    def capacity(self, dtype: torch.dtype | str) -> Capacity:
        """The workspace that takes `dtype`, or else one that will refuse it."""
        takers = (each for each in self.capacities if each.layout.takes(dtype))
        return next(takers, self.capacities[0])
