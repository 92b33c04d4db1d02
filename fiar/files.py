"""Writing the files that users keep."""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from fiar.errors import UsageError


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
