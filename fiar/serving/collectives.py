"""Takes an engine's gathers and reduce-scatters, and counts the collectives that are left to it.

Each choice rests on shapes, dtypes and the routing table, which are the same on every rank.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fiar.capacity import MAX_CHUNKS
from fiar.capacity.layouts import VECTOR_BYTES
from fiar.patterns.operand import DTYPES
from fiar.runtime.halves import half_name
from fiar.runtime.traffic import CallKind
from fiar.serving.workspace import WorkspaceProxy


def takes_gather(live: WorkspaceProxy | None, x: Tensor, dim: int) -> bool:
    """Whether fiar is to gather `x` along `dim`."""
    if live is None or not -x.ndim <= dim < x.ndim:
        return False
    return _takes(live, "all_gather", x, x.shape[:dim].numel(), x.shape[dim:].numel())


def takes_reduce_scatter(live: WorkspaceProxy | None, x: Tensor, dim: int) -> bool:
    """Whether fiar is to sum `x` and share it out along `dim`."""
    if live is None or x.ndim < 2 or dim % x.ndim or len(x) % live.world_size:
        return False
    rows, hidden = x.shape[:-1].numel(), x.shape[-1]
    return x.dtype in DTYPES and _takes(live, "reduce_scatter", x, rows, hidden)


def leave(
    live: WorkspaceProxy | None, name: str, x: Tensor | Sequence[Tensor], own: Callable[[], Any]
) -> Any:
    """Runs the engine's `own` call, and counts it unless a hook beneath it has done so."""
    if live is None:
        return own()
    before = live.traffic.added
    result = own()
    if live.traffic.added == before:
        count_left(live, name, x)
    return result


def counting(name: str, workspace_of: Callable[[Any], WorkspaceProxy | None]) -> Callable[..., Any]:
    """A hook for a method that stays the engine's, and whose first argument is its input."""

    def hook(original: Any, owner: Any, input_: Any, *args: Any, **kwargs: Any) -> Any:
        return leave(workspace_of(owner), name, input_, partial(original, input_, *args, **kwargs))

    return hook


def count_left(live: WorkspaceProxy, name: str, x: Tensor | Sequence[Tensor]) -> None:
    size_bytes = x.nbytes if isinstance(x, Tensor) else sum(part.nbytes for part in x)
    live.traffic.add(CallKind(0, name, live.engine, ""), size_bytes)


def _takes(live: WorkspaceProxy, collective: str, x: Tensor, rows: int, hidden: int) -> bool:
    if half_name(collective, rows) not in live.allreduce.routing_table.bands:
        return False
    # Only whole vectors are timed. Other rows take slower paths in the kernels.
    is_like_the_timed = x.numel() and hidden * x.itemsize % VECTOR_BYTES == 0
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    if not is_like_the_timed or needs_grad or x.device != live.allreduce.device:
        return False
    return 0 < len(live.route(rows, hidden, x.dtype, collective).launches) <= MAX_CHUNKS
