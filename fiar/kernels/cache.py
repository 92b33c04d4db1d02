"""Compiled kernels on disk: built once, however many ranks start together."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fiar.errors import SetupError


def cached_library(name: str, build: Callable[[], bytes]) -> Path:
    """The library called `name`. `build` gives its contents."""
    problems = []
    for folder in configured_folder(), None:
        try:
            folder = folder or _private_temporary_folder()  # noqa: PLW2901
            if library := _find_intact(folder, name):
                return library
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / f"{name}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                return _find_intact(folder, name) or _build_into(folder, name, build)
        except OSError as error:
            problems.append(str(error))
    raise SetupError(
        f"cannot write a kernel cache ({'; '.join(problems)})", remedy="Set FIAR_CACHE_DIR"
    )


def configured_folder() -> Path:
    if folder := os.environ.get("FIAR_CACHE_DIR"):
        return Path(os.path.expanduser(folder)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fiar")


def _private_temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"fiar-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:  # code is loaded from it
        raise PermissionError(f"{folder} is open to other users")
    return folder


def _file_name(name: str, contents: bytes) -> str:
    # The name carries a checksum, because loading a cut-off library kills the process.
    return f"{name}.{hashlib.sha256(contents).hexdigest()[:16]}.so"


def _find_intact(folder: Path, name: str) -> Path | None:
    for library in folder.glob(f"{name}.*.so"):
        with suppress(OSError):
            if library.name == _file_name(name, library.read_bytes()):
                return library
    return None


def _build_into(folder: Path, name: str, build: Callable[[], bytes]) -> Path:
    try:
        contents = build()
    except OSError as error:  # no fault of the cache folder's
        raise SetupError(f"cannot run the compiler: {error}") from error
    partial = folder / f"{name}.partial"
    partial.write_bytes(contents)
    return partial.replace(folder / _file_name(name, contents))
