"""How each backend lays a call out in a buffer, and its buffers out in an allocation."""

from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar, Literal

from fiar.capacity.units import (
    GIB,
    KIB,
    MAX_BYTES,
    MIB,
    dtype_name,
    element_bytes,
    round_down,
    round_up,
    whole_number,
)
from fiar.errors import UsageError

Strategy = Literal["oneshot", "twoshot"]

VECTOR_BYTES = 16  # what one GPU thread moves at a time
GRANULE_BYTES = 32 * VECTOR_BYTES  # and one warp
# FlashInfer's MNNVL crossover, counted over all ranks' input.
DEFAULT_ONESHOT_LIMIT_BYTES = MIB
GEMM_MAX_TOKENS = 64  # the most that fiar's GEMM takes


@dataclass(frozen=True)
class Layout(ABC):
    """The arithmetic of one backend at one world size. It allocates nothing."""

    world_size: int
    granularity_bytes: int = 2 * MIB

    backend: ClassVar[str]
    world_sizes: ClassVar[Container[int]]
    world_sizes_text: ClassVar[str]
    buffers: ClassVar[int]
    reserved_bytes: ClassVar[int]  # of the allocation, for flags
    buffer_alignment_bytes: ClassVar[int] = 32
    max_request_bytes: ClassVar[int] = 4 * GIB - 32

    def __post_init__(self) -> None:
        whole_number("granularity_bytes", self.granularity_bytes)
        if self.world_size not in self.world_sizes:
            raise UsageError(
                f"{self.backend} takes {self.world_sizes_text} ranks, not {self.world_size}"
            )

    def row_bytes(self, hidden: int, dtype: object) -> int:
        """One token as it is sent: padded with zeros to what the kernel can take."""
        return round_up(hidden * element_bytes(dtype), VECTOR_BYTES)

    @property
    def oneshot_limit_bytes(self) -> int:
        """One-shot is preferred while all ranks' input together is no larger than this."""
        return DEFAULT_ONESHOT_LIMIT_BYTES

    @property
    def gather_slots(self) -> int:
        """How many times its own size one rank's part of an all-gather takes in a buffer."""
        return 1

    def takes(self, dtype: object) -> bool:
        return True

    @abstractmethod
    def required_bytes(self, strategy: Strategy, tokens: int, row_bytes: int) -> int:
        """What one launch needs in one buffer."""

    @abstractmethod
    def fitting_tokens(self, strategy: Strategy, buffer_bytes: int, row_bytes: int) -> range:
        """The token counts that one launch can take."""

    def allocation_bytes(self, request_bytes: int) -> int:
        """What a rank allocates when it asks for `request_bytes` per buffer."""
        request_bytes = round_up(request_bytes, self.buffer_alignment_bytes)
        return round_up(self.buffers * request_bytes + self.reserved_bytes, self.granularity_bytes)

    def buffer_bytes(self, allocation_bytes: int) -> int:
        """The largest buffer whose allocation stays within `allocation_bytes`."""
        usable_bytes = round_down(allocation_bytes, self.granularity_bytes) - self.reserved_bytes
        return round_down(max(usable_bytes, 0) // self.buffers, self.buffer_alignment_bytes)

    def granted_bytes(self, request_bytes: int) -> int:
        """The buffer that a request really gets, with the allocation's slack shared out."""
        return self.buffer_bytes(self.allocation_bytes(request_bytes))


def _up_to(last: int) -> range:
    return range(1, last + 1)


@dataclass(frozen=True)
class MnnvlLayout(Layout):
    """FlashInfer's MNNVL workspace: three rotating buffers; two-shot deals out whole tokens."""

    backend = "mnnvl"
    world_sizes = (2, 4, 8, 16, 32, 64)
    world_sizes_text = "2, 4, 8, 16, 32 or 64"
    buffers = 3
    reserved_bytes = 2048

    def required_bytes(self, strategy: Strategy, tokens: int, row_bytes: int) -> int:
        if strategy == "oneshot":
            return tokens * row_bytes * self.world_size
        return 2 * round_up(tokens, self.world_size) * row_bytes

    def fitting_tokens(self, strategy: Strategy, buffer_bytes: int, row_bytes: int) -> range:
        if strategy == "oneshot":
            if row_bytes > 8 * 1024 * VECTOR_BYTES:  # a vector per thread, in one cluster
                return range(0)
            return _up_to(buffer_bytes // (row_bytes * self.world_size))
        if buffer_bytes % (2 * VECTOR_BYTES):
            # FlashInfer 0.6.15 to 0.6.17 make such buffers, and fault on their second half.
            return range(0)
        return _up_to(round_down(buffer_bytes // (2 * row_bytes), self.world_size))


@dataclass(frozen=True)
class TrtllmLayout(Layout):
    """FlashInfer's one-node workspace: three Lamport buffers, a two-shot buffer, and flags."""

    fp32: bool = False  # a workspace serves either fp32 or the 16-bit dtypes
    # Two-shot takes what its kernel needs, as on fiar's backend. FlashInfer's own check holds it to
    # what one-shot needs, which is N / 2 times that.
    tight: bool = True

    backend = "trtllm"
    world_sizes = (2, 4, 8, 16)
    world_sizes_text = "2, 4, 8 or 16"
    buffers = 3
    reserved_bytes = 2048  # in each of its three allocations
    buffer_alignment_bytes = 16 * VECTOR_BYTES  # whole vectors per rank, at every world size
    max_request_bytes = 2_145_386_496

    def row_bytes(self, hidden: int, dtype: object) -> int:
        # Two-shot's barrier takes a thread per rank. A long row must divide over eight blocks.
        row_bytes = max(super().row_bytes(hidden, dtype), self.world_size * VECTOR_BYTES)
        return round_up(row_bytes, 8 * VECTOR_BYTES) if row_bytes > 8 * KIB else row_bytes

    @property
    def oneshot_limit_bytes(self) -> int:
        # This two-shot waits at two full barriers, so FlashInfer switches to it much later.
        return {2: 256, 4: 32, 8: 21}.get(self.world_size, 1) * MIB

    def takes(self, dtype: object) -> bool:
        return (dtype_name(dtype) == "float32") == self.fp32

    def required_bytes(self, strategy: Strategy, tokens: int, row_bytes: int) -> int:
        return tokens * row_bytes * (2 if self.tight and strategy == "twoshot" else self.world_size)

    def fitting_tokens(self, strategy: Strategy, buffer_bytes: int, row_bytes: int) -> range:
        if row_bytes > 8 * 512 * VECTOR_BYTES:  # registers allow a block no more threads
            return range(0)
        first = 1 if strategy == "oneshot" else self.world_size + 1
        return range(first, buffer_bytes // self.required_bytes(strategy, 1, row_bytes) + 1)

    def allocation_bytes(self, request_bytes: int) -> int:
        request_bytes = round_up(request_bytes, self.buffer_alignment_bytes)
        others = (request_bytes, self.world_size * KIB)
        return super().allocation_bytes(request_bytes) + sum(
            round_up(size + self.reserved_bytes, self.granularity_bytes) for size in others
        )

    def buffer_bytes(self, allocation_bytes: int) -> int:
        page = self.granularity_bytes
        flags_bytes = round_up(self.world_size * KIB + self.reserved_bytes, page)
        pages = (allocation_bytes - flags_bytes) // page
        # The best split gives the two-shot buffer a quarter of the pages, rounded one way or other.
        return max(
            min(
                round_down(max(own * page - self.reserved_bytes, 0), self.buffer_alignment_bytes),
                Layout.buffer_bytes(self, (pages - own) * page),
            )
            for own in (pages // 4, pages // 4 + 1)
        )

    def granted_bytes(self, request_bytes: int) -> int:
        return round_up(request_bytes, self.buffer_alignment_bytes)  # it never uses the slack


@dataclass(frozen=True)
class CudaLayout(Layout):
    """fiar's GPU workspace: two buffers; two-shot deals out 512-byte granules, not tokens."""

    backend = "cuda"
    world_sizes = range(2, 73)
    world_sizes_text = "2 to 72"
    buffers = 2
    reserved_bytes = 16 * KIB  # the kernel's control block and torch's signal pad
    buffer_alignment_bytes = 512

    @property
    def _round_bytes(self) -> int:
        """One granule for each rank."""
        return GRANULE_BYTES * self.world_size

    @property
    def gather_slots(self) -> int:
        return 2 * self.world_size  # each has a second one, for words that look like the sentinel

    def required_bytes(self, strategy: Strategy, tokens: int, row_bytes: int) -> int:
        if strategy == "oneshot":
            return tokens * row_bytes * self.world_size
        return 2 * round_up(tokens * row_bytes, self._round_bytes)

    def fitting_tokens(self, strategy: Strategy, buffer_bytes: int, row_bytes: int) -> range:
        if strategy == "oneshot":
            return _up_to(buffer_bytes // (row_bytes * self.world_size))
        return _up_to(round_down(buffer_bytes // 2, self._round_bytes) // row_bytes)


@dataclass(frozen=True)
class HostLayout(Layout):
    """fiar's CPU workspace: two buffers per rank, each as large as its input."""

    granularity_bytes: int = 4 * KIB

    backend = "host"
    world_sizes = range(1, 257)
    world_sizes_text = "1 to 256"
    buffers = 2
    reserved_bytes = 512
    buffer_alignment_bytes = 64

    def row_bytes(self, hidden: int, dtype: object) -> int:
        return hidden * element_bytes(dtype)

    @property
    def oneshot_limit_bytes(self) -> int:
        # With two ranks, two-shot reads as much as one-shot and waits twice.
        return MAX_BYTES if self.world_size <= 2 else DEFAULT_ONESHOT_LIMIT_BYTES

    def required_bytes(self, strategy: Strategy, tokens: int, row_bytes: int) -> int:
        return tokens * row_bytes

    def fitting_tokens(self, strategy: Strategy, buffer_bytes: int, row_bytes: int) -> range:
        return _up_to(buffer_bytes // row_bytes)


LAYOUTS: dict[str, type[Layout]] = {
    "mnnvl": MnnvlLayout,
    "trtllm": TrtllmLayout,
    "cuda": CudaLayout,
    "host": HostLayout,
}
BACKEND_NAMES = (*LAYOUTS, "collective")


def auto_order(on_gpus: bool) -> tuple[str, ...]:
    """The backends that `auto` tries, in the order that decides where nothing was measured."""
    return ("cuda", "mnnvl", "trtllm") if on_gpus else ("host",)
