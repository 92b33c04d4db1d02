"""An AllReduce's arguments, checked. All ranks must hold the same Settings."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from fiar.capacity import BACKEND_NAMES, DEFAULT_CUTOFF_BYTES, Demand, parse_bytes
from fiar.capacity.profile import Tuning
from fiar.capacity.units import MAX_BYTES
from fiar.errors import UsageError
from fiar.patterns.pattern import pattern_names


@dataclass(frozen=True)
class Settings:
    demands: tuple[Demand, ...]
    device_type: str
    backend: str | tuple[str, ...]
    max_workspace_bytes: int | None
    batch_invariant: bool
    has_fallback: bool
    cutoff_bytes: int | None
    max_cutoff_bytes: int | None
    oneshot_limit_bytes: int | None  # None: the backend's own
    check_shapes: bool
    pdl: bool
    release_early: bool
    profile: tuple[Tuning, ...] = ()
    own_patterns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.release_early and not self.pdl:
            raise UsageError("release_early needs pdl=True")

    @property
    def cutoff_or_default_bytes(self) -> int:
        return self.cutoff_bytes or self.max_cutoff_bytes or DEFAULT_CUTOFF_BYTES

    def of_backend(self, name: str) -> "Settings":
        """With the profile's sizes for that backend, where the caller gave none."""
        tuning = next((entry for entry in self.profile if entry.backend == name), Tuning(name))
        measured_bytes = tuning.cutoff_bytes and min(
            tuning.cutoff_bytes, self.max_cutoff_bytes or MAX_BYTES
        )
        is_floor = tuning.is_fallback_for_small_calls  # the caller's cutoff is a ceiling
        limit_bytes = self.oneshot_limit_bytes
        return replace(
            self,
            cutoff_bytes=measured_bytes if is_floor else self.cutoff_bytes or measured_bytes,
            oneshot_limit_bytes=tuning.oneshot_limit_bytes if limit_bytes is None else limit_bytes,
        )

    def for_comparison(self) -> dict[str, object]:
        return vars(self) | {"demands": ", ".join(map(str, self.demands))}


def read_backend(backend: Any) -> str | tuple[str, ...]:
    if isinstance(backend, list | tuple):
        if backend and all(name in BACKEND_NAMES for name in backend):
            return tuple(backend)
    elif backend in ("auto", *BACKEND_NAMES):
        return backend
    choices = ", ".join(BACKEND_NAMES)
    raise UsageError(f"backend must be auto, or one or a list of {choices}, not {backend!r:.80}")


def read_patterns(names: Any) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not all(name in pattern_names() for name in names):
        raise UsageError(f"own_patterns must be a list of patterns' names, not {names!r:.80}")
    return tuple(sorted(names))


def read_demands(demands: Any) -> tuple[Demand, ...]:
    """Sorted and without repeats, so that the order in which callers declare has no effect."""
    try:
        listed = [demands] if isinstance(demands, Demand) else list(demands)
    except TypeError:
        listed = []
    if not listed or not all(isinstance(demand, Demand) for demand in listed):
        raise UsageError(f"demands must be one or more fiar.Demand, not {demands!r:.80}")
    return tuple(sorted(set(listed)))


def read_size(name: str, size: Any, *, zero_allowed: bool = False) -> int | None:
    if size is None or (zero_allowed and size == 0):
        return size
    return parse_bytes(size, name)


def read_device(device: Any) -> torch.device:
    """With its index filled in. By default the current GPU, or the CPU where there is none."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device must be 'cpu' or a CUDA device, not {device!r}") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise UsageError(f"device must be 'cpu' or a CUDA device, not {str(device)!r}")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= gpus:
        raise UsageError(f"device is {str(device)!r}, but torch finds {gpus} GPUs")
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )
