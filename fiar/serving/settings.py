"""The environment variables that every engine's plugin reads."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from fiar.capacity import BACKEND_NAMES, parse_bytes
from fiar.capacity.profile import load_profile
from fiar.errors import UsageError

VARIABLES = ("FIAR_BACKEND", "FIAR_MAX_WORKSPACE", "FIAR_PROFILE", "FIAR_GEMM")

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_BACKENDS = ("auto", *BACKEND_NAMES)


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
