"""Finds the compilers, and says what is missing."""

import importlib.metadata
import os
import platform
import shlex
import shutil
from pathlib import Path

from fiar.errors import SetupError

_USUAL_CUDA_HOME = Path("/usr/local/cuda")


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
