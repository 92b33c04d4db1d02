"""Capacity-safe fused all-reduce + RMSNorm. Importing fiar loads neither torch nor CUDA."""

import importlib
from typing import TYPE_CHECKING, Any

from fiar.capacity import Demand, Route
from fiar.errors import FiarError, PeerError, SetupError, UsageError

if TYPE_CHECKING:
    from fiar.allreduce import AllReduce
    from fiar.distributed.bootstrap import init
    from fiar.gemm.linear import Gemm, linear
    from fiar.patterns.hyper_connection import HyperConnection
    from fiar.patterns.moe_finalize import MoEFinalize

__version__ = "0.3.0"
__all__ = [
    "AllReduce",
    "Demand",
    "FiarError",
    "Gemm",
    "HyperConnection",
    "MoEFinalize",
    "PeerError",
    "Route",
    "SetupError",
    "UsageError",
    "init",
    "linear",
]

_NEEDS_TORCH = {
    "AllReduce": "fiar.allreduce",
    "HyperConnection": "fiar.patterns.hyper_connection",
    "MoEFinalize": "fiar.patterns.moe_finalize",
    "Gemm": "fiar.gemm.linear",
    "linear": "fiar.gemm.linear",
    "init": "fiar.distributed.bootstrap",
}


def __getattr__(name: str) -> Any:
    if name in ("eager", "fusion", "quant"):
        return importlib.import_module(f"fiar.{name}")
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'fiar' has no attribute {name!r}")
    return getattr(importlib.import_module(_NEEDS_TORCH[name]), name)
