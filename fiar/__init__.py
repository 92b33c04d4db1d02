"""Capacity-safe fused all-reduce + RMSNorm. Importing fiar loads neither torch nor CUDA."""

import importlib
from typing import TYPE_CHECKING, Any

from fiar.capacity import Demand, Route
from fiar.errors import FiarError, PeerError, SetupError, UsageError

if TYPE_CHECKING:
    from fiar.allreduce import AllReduce
    from fiar.cluster.bootstrap import init
    from fiar.epilogues.hyper_connection import HyperConnection
    from fiar.epilogues.moe_finalize import MoEFinalize
    from fiar.gemm.linear import Gemm, linear

__version__ = "0.2.0"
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
    "HyperConnection": "fiar.epilogues.hyper_connection",
    "MoEFinalize": "fiar.epilogues.moe_finalize",
    "Gemm": "fiar.gemm.linear",
    "linear": "fiar.gemm.linear",
    "init": "fiar.cluster.bootstrap",
}


def __getattr__(name: str) -> Any:
    if name in ("eager", "fusion", "quant"):
        return importlib.import_module(f"fiar.{name}")
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'fiar' has no attribute {name!r}")
    return getattr(importlib.import_module(_NEEDS_TORCH[name]), name)
