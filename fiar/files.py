"""Writing the files that users keep."""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from fiar.errors import UsageError


def require_writable(path: Path) -> None:
    """For before minutes of measuring, not after."""
    if not os.access(path.resolve().parent, os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is missing or read-only")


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
        partial.unlink(missing_ok=True)
        raise UsageError(f"cannot write {what} {path}: {error.strerror}") from error
