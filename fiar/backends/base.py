"""The interface of a backend, and how its native code is told a pattern's arguments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from fiar.backends.settings import Settings
from fiar.backends.streams import StreamOrder
from fiar.capacity import Capacity, Launch, Layout, Plan, plan_workspace
from fiar.distributed.store import StoreGroup
from fiar.distributed.topology import RankTopology
from fiar.errors import PeerError
from fiar.patterns.operand import Operand
from fiar.patterns.pattern import Pattern


class Kernel(NamedTuple):
    """Both take (*inputs, *outputs, prefetch) of the whole call, and say whether they took them."""

    launch: Callable[..., bool]  # for tensors that have been checked, and are dense and aligned
    # Checks them itself, and returns False, having done nothing, if they need Python's care.
    shortcut: Callable[..., bool] | None = None


@dataclass(frozen=True)
class BackendContext:
    """All that a backend is set up from. It is the same on every rank, but for the rank's own."""

    group: torch.distributed.ProcessGroup
    device: torch.device
    store_group: StoreGroup
    topologies: Sequence[RankTopology]
    settings: Settings
    streams: StreamOrder | None  # one for all backends, so that their calls stay in order too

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
    """The constructor only checks and compiles. `open` runs on all ranks together."""

    name: ClassVar[str]
    exact: ClassVar[bool] = False  # follows the numerical recipe bit for bit
    may_hide_failure = True  # a call can fail after it has returned, and none has been raised
    multicast = False  # its stores go through the switch's multicast

    def __init__(self, context: BackendContext) -> None:
        self.context = context
        self.capacities: list[Capacity] = []  # one per workspace, as read back from it
        self.allocation_bytes = 0

    @classmethod
    def patterns(cls) -> Sequence[str]:
        """Those that it fuses at usual shapes. This decides whether it is set up at all."""
        return "sum", "norm"

    @abstractmethod
    def open(self) -> None:
        """Allocates the workspace, and sets `capacities` and `allocation_bytes`."""

    @abstractmethod
    def fuses(self, pattern: Pattern) -> bool:
        """Whether it has a kernel for all of `pattern`. Every backend has the plain sum."""

    @abstractmethod
    def bind(self, pattern: Pattern, launch: Launch) -> Kernel | None:
        """The kernel for some rows of a pattern that it fuses, or None if it cannot take them.

        The rows fit, and need no padding. It may compile, and keeps none of the pattern's tensors.
        """

    @abstractmethod
    def check(self, wait: bool) -> None:
        """Raises PeerError if a call has failed. With `wait`, queued calls finish first."""

    @abstractmethod
    def close(self) -> None:
        """Frees what is held, at any stage of set-up, without waiting for other ranks."""

    def hold_failed_calls(self) -> None:  # noqa: B027
        """From now until `close`, a failed call does not end, so nothing queued behind it runs.

        For callers that watch `check(wait=False)` from a thread, and whose NaN would travel on.
        """

    def retire(self) -> None:  # noqa: B027
        """Comes when `close` has to wait, because graphs that use the workspace still exist."""

    def set_timeout(self, timeout_s: float) -> None:  # noqa: B027
        """For backends that keep a copy of the store group's timeout."""

    def announce(self, pattern: Pattern) -> None:  # noqa: B027
        """Comes before a call that is padded or not one launch, for backends that compare tags."""

    def share_failure(self, failure: PeerError) -> None:  # noqa: B027
        """Tells the other ranks of the fallback's `failure`, or raises one that they found first.

        Without it, a rank that exits on one of the two would be blamed by those that see the other.
        """

    def count_replay(self, calls: int) -> None:  # noqa: B027
        """Comes before a graph with these `calls` is replayed, for backends that count launches."""

    def waited_s(self) -> list[float] | None:
        """How long this rank's calls have waited for each rank, if its kernel counts that."""
        return None

    def capacity(self, dtype: torch.dtype | str) -> Capacity:
        """The workspace that takes `dtype`, or else one that will refuse it."""
        fitting = (capacity for capacity in self.capacities if capacity.layout.takes(dtype))
        return next(fitting, self.capacities[0])

    def padding(self, pattern: Pattern) -> int:
        """The elements that each row is extended by, for the kernels to take it."""
        shape = pattern.shape
        if pattern.collective == "all_gather":
            return 0
        return self.padded_hidden(shape.hidden, shape.dtype) - shape.hidden

    def padded_hidden(self, hidden: int, dtype: torch.dtype) -> int:
        return self.capacity(dtype).layout.row_bytes(hidden, dtype) // dtype.itemsize


def functor_words(pattern: Pattern) -> list[list[Operand | int]]:
    """Step by step, what each field of the functor holds: an operand, or a constant."""
    steps = zip(pattern.steps, pattern.operands(), strict=True)
    return [[*operands, *map(int, step.constants(pattern.shape))] for step, operands in steps]


def operand_rules(pattern: Pattern, first_token: int, vector_bytes: int) -> list[list[Any]]:
    """As kernels/operands.h reads them, in the order of a kernel's arguments: inputs, outputs."""
    words = enumerate(field for step in functor_words(pattern) for field in step)
    operands = [(word, field) for word, field in words if isinstance(field, Operand)]
    leading = len(pattern.shape.leading)
    return [
        [word, *_describe(operand, leading, first_token, vector_bytes)]
        for word, operand in sorted(operands, key=lambda pair: pair[1].is_output)
    ]


def _describe(operand: Operand, leading: int, first_token: int, vector_bytes: int) -> Iterator[Any]:
    if (size := operand.size) is None:
        return
    yield from (operand.is_output, operand.is_optional, operand.works_in_place)
    yield operand.by_token * first_token * math.prod(size[leading:]) * operand.dtype.itemsize
    yield vector_bytes if operand.by_vector else operand.dtype.itemsize
    yield str(operand.dtype).removeprefix("torch.")
    yield list(size)
    yield list(operand.strides or (math.prod(size[axis + 1 :]) for axis in range(len(size))))
