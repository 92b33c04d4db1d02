"""Compiles the kernels through apache-tvm-ffi, and loads them."""

import hashlib
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ninja

from fiar.errors import SetupError
from fiar.kernels.cache import cached_library
from fiar.kernels.toolchain import find_cuda_home, find_cxx, native_cpu_flags

SOURCES = Path(__file__).parent
# No fused multiply-add: a row must round alike in every loop that the compiler makes of it.
HOST_FLAGS = ("-O3", "-ffp-contract=off", "-fno-math-errno")


def build_host(sources: Path = SOURCES) -> Path:
    return _build(sources / "host.cc", [*HOST_FLAGS, *native_cpu_flags()])


def build_cuda(world_size: int, capability: tuple[int, int], sources: Path = SOURCES) -> Path:
    """The world size is compiled in, so that loops over ranks unroll."""
    architecture = f"{capability[0]}.{capability[1]}"
    return _build(sources / "cuda.cu", ["-O3", f"-DFIAR_WORLD_SIZE={world_size}"], architecture)


def load(library: Path) -> Any:
    try:
        return _import_tvm_ffi().load_module(str(library))
    except RuntimeError as error:
        raise SetupError(f"cannot load the compiled kernel {library}: {error}") from error


def _import_tvm_ffi() -> Any:
    """Late, because importing it starts CUDA, after which a process cannot fork its ranks."""
    import tvm_ffi.cpp

    return tvm_ffi


def _build(main: Path, flags: list[str], cuda_architecture: str = "") -> Path:
    tvm_ffi = _import_tvm_ffi()
    files = {
        path.name: path.read_bytes()
        for path in sorted([*main.parent.glob(f"{main.stem}*"), main.with_name("operands.h")])
        if path.suffix in (".cc", ".h", ".cu", ".cuh")
    }
    recipe = (files, flags, cuda_architecture, tvm_ffi.__version__, platform.machine())
    key = hashlib.sha256(repr((*recipe, platform.libc_ver())).encode()).hexdigest()[:16]

    def compile_in(scratch: Path) -> Path:
        for (
            name,
            contents,
        ) in files.items():  # ninja cannot take a checkout with a space in its path
            (scratch / name).write_bytes(contents)
        search_path = os.pathsep.join([os.environ.get("PATH", os.defpath), ninja.BIN_DIR])
        variables = {"CXX": find_cxx(), "PATH": search_path}
        options: dict[str, Any] = {"extra_cflags": flags}
        if cuda_architecture:
            home = find_cuda_home()
            variables |= {"CUDA_HOME": str(home), "TVM_FFI_CUDA_ARCH_LIST": cuda_architecture}
            linker_flags = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib64:{home}/lib"]
            options = {"extra_cuda_cflags": flags, "extra_ldflags": linker_flags, "backend": "cuda"}
        try:
            with _environment(variables):
                return Path(
                    tvm_ffi.cpp.build(
                        f"fiar_{main.stem}",
                        sources=str(scratch / main.name),
                        build_directory=str(scratch),
                        **options,
                    )
                )
        except (RuntimeError, OSError) as error:
            raise SetupError(f"compiling {main.name} failed: {str(error)[-1500:]}") from error

    return cached_library(f"{main.stem}-{key}", compile_in)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """tvm-ffi takes these settings from the environment alone."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
