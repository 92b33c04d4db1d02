"""Builds the kernels on demand, and loads them.

Not with `tvm_ffi.cpp.build`, which cannot link against pip's CUDA toolkit, asks a GPU for the
target, and fails on a path with a space.
"""

import ctypes
import hashlib
import importlib.metadata
import platform
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fiar.errors import SetupError
from fiar.kernels.cache import cached_library
from fiar.kernels.toolchain import (
    compile_library,
    cuda_runtime_flags,
    find_cuda_home,
    find_cxx,
    native_cpu_flags,
)

SOURCES = Path(__file__).parent
# No fused multiply-add: a row must round alike in every loop that the compiler makes of it.
HOST_FLAGS = ("-O3", "-ffp-contract=off", "-fno-math-errno")
_ELEMENTS = {"bfloat16": "__nv_bfloat16", "float16": "__half", "float32": "float"}


class Variant(NamedTuple):
    """One library of GPU kernels. The world size is compiled in, so loops over ranks unroll."""

    world_size: int
    capability: tuple[int, int]
    dtype: str
    functors: tuple[tuple[str, int], ...]  # of each step: its name, and its number of fields
    simulated_wire_ns: int = 0

    def source(self) -> str:
        steps = ", ".join([*(f"{name}<T>" for name, _ in self.functors), "NoQuantiser"][:3])
        lines = [
            f"#define FIAR_WORLD_SIZE {self.world_size}",
            f"#define FIAR_SIMULATED_WIRE_NS {self.simulated_wire_ns}",
            '#include "gpu/kernel.cuh"',
            *(f'#include "{header}"' for header in read_sources(["gpu/steps/*.cuh"])),
            f"using namespace fiar; using T = {_ELEMENTS[self.dtype]};",
            *(
                f"static_assert(sizeof({name}<T>) == 8 * {fields}, "
                '"the functor needs a field for each operand and constant");'
                for name, fields in self.functors
            ),
            'extern "C" const void* fiar_kernel(bool twoshot, bool many_rows) {',
            f"return find_kernel<T, {steps}>(twoshot, many_rows); }}",
        ]
        return "\n".join(lines)


def build_host() -> Path:
    files = read_sources(["host*.h", "host.cc", "operands.h"])
    return build_module("host", "host.cc", files, [*HOST_FLAGS, *native_cpu_flags()])


def build_launcher() -> Path:
    files = read_sources(["gpu/*.h", "gpu/launcher.cc", "operands.h"])
    return build_module("launcher", "gpu/launcher.cc", files, ["-O2"], needs_cuda=True)


def build_variant(variant: Variant, sources: Path = SOURCES) -> Path:
    headers = read_sources(["gpu/**/*.cuh", "gpu/*.h"], sources)
    return build_cuda_library("cuda", variant.source(), headers, variant.capability)


def read_sources(patterns: Iterable[str], folder: Path = SOURCES) -> dict[str, bytes]:
    """By relative path. A build sees only these files, so its cache key covers all it reads."""
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def build_module(
    name: str, main: str, files: Mapping[str, bytes], flags: list[str], needs_cuda: bool = False
) -> Path:
    """A tvm-ffi module for `load`, from the C++ file `main` among `files`."""

    def build() -> bytes:
        from tvm_ffi import libinfo

        command = [*shlex.split(find_cxx()), "-std=c++17", "-fPIC", *flags, main]
        command += [f"-I{folder}" for folder in libinfo.include_paths()]
        command += [f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"]
        if needs_cuda:
            home = find_cuda_home()
            command += [f"-I{home}/include", *cuda_runtime_flags(home)]
        return compile_library(command, files, main)

    return _cached(name, (files, flags, importlib.metadata.version("apache-tvm-ffi")), build)


def build_cuda_library(
    name: str, source: str, headers: Mapping[str, bytes], capability: tuple[int, int]
) -> Path:
    """A shared library from the CUDA text `source`, which may include `headers`."""
    files = {**headers, "main.cu": source.encode()}
    # Hopper's wgmma and Blackwell's conversion to FP4 are in the `a` targets only.
    target = "{}{}".format(*capability) + "a" * (capability >= (9, 0))
    flags = ["-std=c++17", "-O3", f"-gencode=arch=compute_{target},code=sm_{target}"]

    def build() -> bytes:
        home = find_cuda_home()
        command = [f"{home}/bin/nvcc", *flags, "-Xcompiler=-fPIC", "-cudart=none", "main.cu"]
        return compile_library([*command, *cuda_runtime_flags(home)], files, "the GPU kernel")

    return _cached(name, (files, flags), build)


def load(library: Path) -> Any:
    import tvm_ffi  # late, because it starts CUDA, after which a process cannot fork its ranks

    try:
        return tvm_ffi.load_module(str(library))
    except RuntimeError as error:
        raise SetupError(f"cannot load the compiled kernel {library}: {error}") from error


def load_cuda_library(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise SetupError(f"cannot load the compiled kernel {library}: {error}") from error


def load_variant(library: Path) -> Callable[[bool, bool], int]:
    """A kernel's address, from whether it is two-shot and whether its blocks take many rows."""
    find_kernel = load_cuda_library(library).fiar_kernel
    find_kernel.argtypes, find_kernel.restype = [ctypes.c_bool] * 2, ctypes.c_void_p
    return find_kernel


def _cached(name: str, recipe: object, build: Callable[[], bytes]) -> Path:
    described = repr((recipe, platform.machine(), platform.libc_ver()))
    return cached_library(f"{name}-{hashlib.sha256(described.encode()).hexdigest()[:16]}", build)
