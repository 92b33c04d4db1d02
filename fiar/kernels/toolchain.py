"""Finds the compilers, and runs them."""

import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from fiar.errors import SetupError

_USUAL_CUDA_HOME = Path("/usr/local/cuda")
# It leads the compiler's process group, and acts when its input closes.
_REAPER = 'trap "" TERM; read _; kill -TERM 0; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'


def find_cxx() -> str:
    command = os.environ.get("CXX") or "c++"
    if not shutil.which(shlex.split(command)[0]):
        raise SetupError(
            f"no C++ compiler: {command!r} was not found", remedy="Install g++, or set CXX"
        )
    return command


def find_cuda_home() -> Path:
    """The toolkit's folder. A variable that names one is believed or refused, never skipped."""
    for variable in "CUDA_HOME", "CUDA_PATH":
        if home := os.environ.get(variable):
            if not Path(home, "bin/nvcc").is_file():
                raise SetupError(f"no CUDA compiler: {variable} is {home}, which has no bin/nvcc")
            return Path(home)
    nvcc = shutil.which("nvcc")
    on_path = [Path(nvcc).resolve().parents[1]] if nvcc else []
    from_pip = [  # vLLM's install brings one
        Path(file.locate()).parents[1]
        for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc")
        for file in package.files or ()
        if file.match("bin/nvcc")
    ]
    # The nvcc on PATH may be a wrapper script far from its toolkit.
    for folder in [*on_path, _USUAL_CUDA_HOME, *from_pip]:
        if (folder / "bin/nvcc").is_file() and (folder / "include/cuda_runtime.h").is_file():
            return folder
    raise SetupError(
        "no CUDA compiler: nvcc was not found", remedy="Install the toolkit, or set CUDA_HOME"
    )


def cuda_runtime_flags(home: Path) -> list[str]:
    """The shared runtime, so that the launcher's is the one that knows a library's kernels."""
    # By its file name: pip's toolkit has libcudart.so.13, and no libcudart.so for -lcudart.
    name = min((path.name for path in home.glob("lib*/libcudart.so*")), default="libcudart.so")
    search_path = ["-Xlinker", "-rpath", "-Xlinker", f"{home}/lib64:{home}/lib"]
    return [f"-L{home}/lib64", f"-L{home}/lib", "-Xlinker", f"-l:{name}", *search_path]


def native_cpu_flags() -> list[str]:
    """Named features, not -march=native, so that a shared cache keeps unlike machines apart."""
    if platform.machine() != "x86_64":
        return []  # NEON is part of aarch64
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    present = next((line.split() for line in lines if line.startswith("flags")), [])
    wanted = ("avx2", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512dq")
    return [f"-m{feature}" for feature in wanted if feature in present]


def compile_library(command: Sequence[str], files: Mapping[str, bytes], what: str) -> bytes:
    """The shared library that `command` makes of `files`, which it names by relative paths.

    Neither the compiler nor its scratch folder outlives this process, however that ends.
    """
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
