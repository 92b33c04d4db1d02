"""A profile: which backend, strategy and cutoff were measured fastest on one topology."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fiar.capacity.layouts import BACKEND_NAMES
from fiar.capacity.route import COLLECTIVE
from fiar.capacity.units import MAX_BYTES, MIB, parse_count
from fiar.errors import UsageError
from fiar.files import read_file, write_json

FORMAT, VERSION = "fiar-profile", 1
MAX_FILE_BYTES = MIB


@dataclass(frozen=True)
class Tuning:
    backend: str
    oneshot_limit_bytes: int | None = None  # None keeps the default
    cutoff_bytes: int | None = None

    @property
    def is_fallback_for_small_calls(self) -> bool:
        """The fallback up to a cutoff of its own, past which the later entries serve."""
        return self.backend == COLLECTIVE and self.cutoff_bytes is not None


@dataclass(frozen=True)
class Profile:
    topology: dict[str, Any]
    tunings: tuple[Tuning, ...]  # fastest first


def save_profile(profile: Profile, path: Path) -> None:
    write_json({"format": FORMAT, "version": VERSION, **asdict(profile)}, path, "profile")


def load_profile(path: str | os.PathLike[str]) -> Profile:
    contents = read_file(path, f"profile {path}", MAX_FILE_BYTES)
    try:
        document = json.loads(contents)  # given bytes, it handles a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise UsageError(f"profile {path} is damaged: it is not JSON ({error})") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UsageError(f'{path} is not a fiar profile: it lacks "format": "{FORMAT}"')
    if (version := document.get("version")) != VERSION:
        raise UsageError(
            f"profile {path} has format version {version!r:.20}, and this fiar reads {VERSION}"
        )
    topology, tunings = document.get("topology"), document.get("tunings")
    if not isinstance(topology, dict) or not isinstance(tunings, list) or not tunings:
        raise UsageError(f"profile {path} is damaged: it needs a topology and a list of tunings")
    return Profile(topology, tuple(_read_tuning(entry, path) for entry in tunings))


def _read_tuning(entry: Any, path: object) -> Tuning:
    if not isinstance(entry, dict) or entry.get("backend") not in BACKEND_NAMES:
        raise UsageError(f"profile {path} is damaged: {entry!r:.80} names no backend")
    sizes = []
    for key, least in ("oneshot_limit_bytes", 0), ("cutoff_bytes", 1):
        size, name = entry.get(key, "nothing"), f"profile {path} is damaged: {key}"
        sizes.append(
            None if size is None else parse_count(size, name, minimum=least, maximum=MAX_BYTES)
        )
    return Tuning(entry["backend"], *sizes)
