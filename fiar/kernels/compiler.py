"""Runs a compiler in a scratch folder. Neither outlives this process, however it ends."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from fiar.errors import SetupError

# It leads the compiler's process group, and acts when its input closes.
_REAPER = 'trap "" TERM; read _; kill -TERM 0; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'


def compile_library(command: Sequence[str], files: Mapping[str, bytes], what: str) -> bytes:
    """The shared library that `command` makes of `files`, which it names by relative paths."""
    scratch = Path(tempfile.mkdtemp(prefix="fiar-build-"))
    with subprocess.Popen(
        ["/bin/sh", "-c", _REAPER, scratch], stdin=subprocess.PIPE, process_group=0
    ) as reaper:
        for name, contents in files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(contents)
        done = subprocess.run(
            [*command, "-shared", "-o", "library.so"],
            cwd=scratch,
            env=os.environ | {"TMPDIR": "."},  # so that its own temporary files go too
            process_group=reaper.pid,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
        if done.returncode:
            raise SetupError(
                f"compiling {what} failed: exit status {done.returncode}: {done.stdout[-1500:]}"
            )
        return (scratch / "library.so").read_bytes()
