"""Reading and writing the files that users keep."""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from fiar.errors import UsageError


def read_file(path: str | os.PathLike[str], name: str, max_bytes: int) -> bytes:
    """Bounded, since a mistyped path may lead to a model's weights. Errors call the file `name`."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            contents = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
    if len(contents) > max_bytes:
        limit = f"{max_bytes / 2**10:g} KiB" if max_bytes % 2**20 else f"{max_bytes >> 20} MiB"
        raise UsageError(f"{name} is over {limit}, the limit for such a file")
    return contents


def require_writable(path: Path) -> None:
    """For before minutes of measuring, not after."""
    folder = path.resolve().parent
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise UsageError(f"cannot write {path}: its folder is missing or read-only")
    if os.path.exists(path) and not os.path.isfile(path):  # replacing would remove a device or pipe
        raise UsageError(f"cannot write {path}: it is not a regular file")


def write_json(document: Any, path: Path, what: str) -> None:
    """Readers see the old file or the new one, never a part."""
    path = path.resolve()  # write through a link, not over it
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("x") as file:
            file.write(json.dumps(document, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise UsageError(f"cannot write {what} {path}: {error.strerror}") from error
