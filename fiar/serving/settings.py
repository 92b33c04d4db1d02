"""The variables that both plugins read, and the backends that they and the engine's flags allow."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from fiar.capacity import BACKEND_NAMES, parse_bytes
from fiar.capacity.profile import load_profile
from fiar.errors import UsageError

VARIABLES = ("FIAR_BACKEND", "FIAR_MAX_WORKSPACE", "FIAR_PROFILE", "FIAR_GEMM")

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_BACKENDS = ("auto", *BACKEND_NAMES)
# Only these can unmap their workspace and map it again, as a checkpoint needs.
_UNMAPPING_BACKENDS = ("mnnvl", "trtllm")
_INVARIANT_BACKENDS = ("auto", "cuda", "host")


@dataclass(frozen=True)
class PluginSettings:
    backend: str
    max_workspace_bytes: int | None
    profile: str | None


def is_switched_on(switch: str) -> bool:
    value = os.environ.get(switch, "")
    if value.strip().lower() not in _ON + _OFF:
        raise UsageError(f"{switch} must be 1 or 0, not {value!r:.60}")
    return value.strip().lower() in _ON


def given_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Those that are set. An empty one counts as unset."""
    return {name: value for name in VARIABLES if (value := environ.get(name, "").strip())}


def read_settings(variables: Mapping[str, str]) -> PluginSettings:
    backend = variables.get("FIAR_BACKEND", "auto").lower()
    if backend not in _BACKENDS:
        raise UsageError(f"FIAR_BACKEND must be one of {', '.join(_BACKENDS)}, not {backend!r:.60}")
    cap = variables.get("FIAR_MAX_WORKSPACE")
    cap_bytes = None if cap is None else parse_bytes(cap, "FIAR_MAX_WORKSPACE")
    if profile := variables.get("FIAR_PROFILE"):
        load_profile(profile)  # a bad file is refused before any worker has started
    return PluginSettings(backend, cap_bytes, profile)


@dataclass(frozen=True)
class BackendChoice:
    wanted: str | tuple[str, ...] | None  # None: the plugin is disabled
    reason: str = ""  # why that is not what was asked for


def choose_backend(
    fiar_backend: str, vllm_backend: str, *, batch_invariant: bool, sleep_mode: bool
) -> BackendChoice:
    """From FIAR_BACKEND and VLLM_FLASHINFER_ALLREDUCE_BACKEND."""
    name = vllm_backend if fiar_backend == "auto" and not batch_invariant else fiar_backend
    choice = BackendChoice(name)
    if sleep_mode and name in ("auto", "cuda"):
        reason = "not cuda: in sleep mode a checkpoint must unmap its memory"
        choice = BackendChoice(_UNMAPPING_BACKENDS, reason)
    if batch_invariant and choice.wanted not in _INVARIANT_BACKENDS:
        return BackendChoice(None, "VLLM_BATCH_INVARIANT is set, which needs the backend cuda")
    return choice


def why_no_peer_stores(
    fiar_backend: str, *, custom_all_reduce_is_off: bool, stock_uses_flashinfer: bool
) -> str | None:
    """Why a plugin is disabled, if fiar's would be the only kernels to store into peers' memory.

    Where such stores do not arrive, users switch the engine's own off, or it does after a test.
    """
    if fiar_backend != "auto" or stock_uses_flashinfer or not custom_all_reduce_is_off:
        return None
    return (
        "its custom all-reduce and FlashInfer's are off, and fiar's needs the same access to "
        "peers. To use fiar all the same, name a backend in FIAR_BACKEND"
    )
