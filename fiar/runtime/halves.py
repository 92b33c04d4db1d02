"""Routes of the two halves of an all-reduce: reduce-scatter and all-gather. Both take one hop."""

import math
from collections.abc import Iterable
from itertools import pairwise

from fiar.backends.base import Backend
from fiar.backends.settings import Settings
from fiar.capacity import MAX_CHUNKS, Launch, Route, format_bytes
from fiar.capacity.layouts import GRANULE_BYTES
from fiar.capacity.route import COLLECTIVE
from fiar.patterns.pattern import Pattern

# The routing table's names. After a gather along any dimension but the first, as of logits, NCCL
# needs a copy, so that is timed apart.
GATHERS = "all_gather", "all_gather_strided"
HALVES = *GATHERS, "reduce_scatter"


def half_name(collective: str, rows: int) -> str:
    """`rows` is the product of the dimensions before the one that is gathered."""
    return "all_gather_strided" if collective == "all_gather" and rows > 1 else collective


def route_half(pattern: Pattern, backends: Iterable[Backend], settings: Settings) -> Route:
    """A reduce-scatter's launches take rows of each share, and an all-gather's granules of `x`."""
    backend = next((held for held in backends if held.fuses(pattern.plain)), None)
    if backend is None:
        return Route(COLLECTIVE, f"no backend that is held has {pattern.collective}")
    shape, capacity = pattern.shape, backend.capacities[0]
    layout, size_bytes = capacity.layout, math.prod(shape.size) * shape.dtype.itemsize
    if size_bytes == 0:
        return Route(backend.name, "there is nothing to send")
    if pattern.collective == "all_gather":
        units, unit_bytes = -(-size_bytes // GRANULE_BYTES), layout.gather_slots * GRANULE_BYTES
    else:
        units = shape.tokens
        unit_bytes = layout.world_size * layout.row_bytes(shape.hidden, shape.dtype)
    if unit_bytes > capacity.buffer_bytes:
        return Route(COLLECTIVE, "the workspace takes no piece of it")
    chunks = -(-units // (capacity.buffer_bytes // unit_bytes))
    if not settings.batch_invariant:
        cutoff_bytes = settings.of_backend(backend.name).cutoff_or_default_bytes
        if size_bytes * layout.world_size > cutoff_bytes:
            return Route(COLLECTIVE, f"past the cutoff of {format_bytes(cutoff_bytes)}")
        if chunks > MAX_CHUNKS:
            return Route(COLLECTIVE, f"more than {MAX_CHUNKS} chunks")
    edges = (-(-units * index // chunks) for index in range(chunks + 1))
    launches = tuple(Launch(slice(start, stop), "oneshot") for start, stop in pairwise(edges))
    return Route(backend.name, "fits" if chunks == 1 else "one launch cannot hold it", launches)
