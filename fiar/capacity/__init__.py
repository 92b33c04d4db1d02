"""Lamport arithmetic: what a call needs, what a buffer holds, and the route between. No torch."""

from fiar.capacity.buffer import Capacity
from fiar.capacity.layouts import (
    BACKEND_NAMES,
    LAYOUTS,
    CudaLayout,
    HostLayout,
    Layout,
    MnnvlLayout,
    Strategy,
    TrtllmLayout,
    auto_order,
)
from fiar.capacity.plan import Demand, Plan, plan_workspace
from fiar.capacity.route import DEFAULT_CUTOFF_BYTES, MAX_CHUNKS, Launch, Route, Router
from fiar.capacity.units import dtype_name, element_bytes, format_bytes, parse_bytes

__all__ = [
    "BACKEND_NAMES",
    "DEFAULT_CUTOFF_BYTES",
    "LAYOUTS",
    "MAX_CHUNKS",
    "Capacity",
    "CudaLayout",
    "Demand",
    "HostLayout",
    "Launch",
    "Layout",
    "MnnvlLayout",
    "Plan",
    "Route",
    "Router",
    "Strategy",
    "TrtllmLayout",
    "auto_order",
    "dtype_name",
    "element_bytes",
    "format_bytes",
    "parse_bytes",
    "plan_workspace",
]
