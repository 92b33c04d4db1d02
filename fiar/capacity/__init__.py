"""Lamport arithmetic: what a call needs, what a buffer holds, and the route between. No torch."""

# ruff: noqa: F401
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
