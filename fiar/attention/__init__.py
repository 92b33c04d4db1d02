"""Attention-side fixes for speculative decoding: plan staging, workspaces and padding.

Importing this package, or using its dispatcher, loads no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fiar.attention.padding import Batch, Dispatcher

if TYPE_CHECKING:
    from fiar.attention.padded_rows import fill_padded_rows
    from fiar.attention.staging import Fence, guard_staging
    from fiar.attention.workspaces import Workspaces, get_workspaces

__all__ = [
    "Batch",
    "Dispatcher",
    "Fence",
    "Workspaces",
    "fill_padded_rows",
    "get_workspaces",
    "guard_staging",
]

_NEEDS_TORCH = {
    "Fence": "staging",
    "Workspaces": "workspaces",
    "fill_padded_rows": "padded_rows",
    "get_workspaces": "workspaces",
    "guard_staging": "staging",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEEDS_TORCH[name]}"), name)
