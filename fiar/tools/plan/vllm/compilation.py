"""The parts of vLLM's --compilation-config that bear on the all-reduce."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from fiar.capacity import parse_bytes
from fiar.errors import UsageError
from fiar.serving.widths import read_count
from fiar.tools.plan.flags import one_of, read_truth

_MODES = ("none", "stock_torch_compile", "dynamo_trace_once", "vllm_compile")
_GRAPH_MODES = {"0": "NONE", "1": "PIECEWISE", "2": "FULL"}
_MAX_SIZES = 4096


@dataclass(frozen=True)
class Compilation:
    compiled: bool  # by vLLM's own backend, the only mode that runs its passes
    fuses: bool | None  # None: wherever vLLM's default allows
    fusion_bytes: int | None
    splits_sequences: bool  # sequence parallelism, which replaces all-reduces
    cudagraph_mode: str
    config: Mapping[str, Any]

    def count(self, key: str) -> int:
        """0 if it is not given."""
        return read_count(self.config[key], key) if self.config.get(key) else 0

    def sizes(self, key: str) -> tuple[int, ...] | None:
        if (sizes := self.config.get(key)) is None:
            return None
        if not isinstance(sizes, list) or len(sizes) > _MAX_SIZES:
            raise UsageError(f"{key} must be a list of at most {_MAX_SIZES} numbers")
        return tuple(read_count(size, f"each of {key}") for size in sizes)


def read_compilation(flags: SimpleNamespace) -> Compilation:
    """The optimization level fills in what the config leaves open."""
    config, level = dict(flags.compilation_config or {}), int(flags.optimization_level or 2)
    for key in "cudagraph_capture_sizes", "max_cudagraph_capture_size":
        config[key] = getattr(flags, key) or config.get(key)
    passes = config.get("pass_config") or {}
    if not isinstance(passes, dict):
        raise UsageError(f"pass_config must be a JSON object, not {passes!r:.60}")

    def truth(key: str, default: bool | None = None) -> bool | None:
        return default if passes.get(key) is None else read_truth(str(passes[key]), key)

    mode, graph_mode = config.get("mode"), config.get("cudagraph_mode")
    mode = one_of(*"0123", *_MODES)(str(3 * (level > 0) if mode is None else mode), "mode")
    if graph_mode is None:
        graph_mode = level if level < 2 else "FULL_AND_PIECEWISE"
    key, fusion_bytes = "fi_allreduce_fusion_max_size_mb", None
    if (size := passes.get(key)) is not None:
        fusion_bytes = parse_bytes(size if str(size)[-1:].isalpha() else f"{size}MiB", key)
    return Compilation(
        compiled=mode in ("3", _MODES[3]),
        fuses=truth("fuse_allreduce_rms", False if level < 2 else None),
        fusion_bytes=fusion_bytes,
        splits_sequences=bool(truth("enable_sp") or truth("fuse_gemm_comms")),
        cudagraph_mode=_GRAPH_MODES.get(str(graph_mode), str(graph_mode).upper()),
        config=config,
    )
