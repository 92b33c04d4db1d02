"""The kernel cache, and the CUDA source on a machine that only compiles it."""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from fiar import SetupError
from fiar.backends.cuda_variants import build_ahead, unbuildable, variant_of
from fiar.capacity import CudaLayout
from fiar.distributed.deadline import poll
from fiar.kernels import loader, toolchain
from fiar.kernels.cache import cached_library
from fiar.kernels.toolchain import compile_library, find_cuda_home
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import example_pattern, pattern_names


@pytest.fixture
def builds(tmp_path, monkeypatch):
    monkeypatch.setenv("FIAR_CACHE_DIR", str(tmp_path / "my cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return []


def variant(name, world_size, capability):
    pattern = example_pattern(name, Shape((1, 128), torch.bfloat16), torch.device("cpu"))
    return variant_of(pattern, world_size, capability)


def library(builds):
    def build():
        builds.append("one")
        time.sleep(0.1)
        return b"machine code"

    return cached_library("kernel", build)


def test_ranks_that_start_together_build_once(builds):
    with ThreadPoolExecutor(8) as pool:
        [path] = set(pool.map(library, [builds] * 8))
    assert (len(builds), path.read_bytes()) == (1, b"machine code")


def test_a_half_written_library_is_built_again(builds):
    library(builds).write_bytes(b"machine")
    assert library(builds).read_bytes() == b"machine code"


def test_a_cache_that_cannot_be_written_gives_way_to_a_private_one(builds, tmp_path):
    (tmp_path / "my cache").touch()
    private = tmp_path / f"fiar-{os.getuid()}"
    assert library(builds).parent == private
    private.chmod(0o777)
    with pytest.raises(SetupError, match=r"open to other users.*FIAR_CACHE_DIR"):
        library(builds)


def test_a_wrong_cuda_home_is_named(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SetupError, match="no CUDA compiler: CUDA_HOME"):
        loader.build_variant(variant("sum", 8, (9, 0)))


def test_the_nvcc_that_pip_installs_is_found_and_links(builds, tmp_path, monkeypatch):
    for variable in "CUDA_HOME", "CUDA_PATH":
        monkeypatch.delenv(variable, raising=False)
    folders = os.environ["PATH"].split(os.pathsep)
    monkeypatch.setenv("PATH", os.pathsep.join(f for f in folders if not Path(f, "nvcc").exists()))
    monkeypatch.setattr(toolchain, "_USUAL_CUDA_HOME", tmp_path)
    assert find_cuda_home().is_relative_to(sys.prefix)
    source = 'extern "C" int version() { int v = 0; cudaRuntimeGetVersion(&v); return v; }'
    library = loader.build_cuda_library("version", source, {}, (9, 0))
    assert b"libcudart.so." in library.read_bytes()
    assert ctypes.CDLL(str(library), os.RTLD_NOW).version


def test_a_compiler_that_cannot_run_is_not_blamed_on_the_cache(builds, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SetupError, match=r"^cannot run the compiler: .*Permission denied.*nvcc'$"):
        loader.build_variant(variant("sum", 8, (9, 0)))


@pytest.mark.release
@pytest.mark.parametrize(("world_size", "capability"), [(72, (10, 0)), (3, (8, 0))])
def test_every_pattern_compiles(builds, world_size, capability):
    names = [name for name in pattern_names() if "+" not in name or name == "moe+norm"]
    *variants, launcher = build_ahead(world_size, capability, names, ["float16"])
    assert loader.load(launcher).control_bytes() < CudaLayout.reserved_bytes
    for path in variants:
        assert "sm_{}{}".format(*capability).encode() in path.read_bytes()


@pytest.mark.extended
@pytest.mark.parametrize(("capability", "target"), [((9, 0), b"sm_90"), ((10, 0), b"sm_100a")])
def test_nvfp4_compiles_with_and_without_the_hardware_conversion(builds, capability, target):
    path = loader.build_variant(variant("nvfp4", 2, capability))
    assert target in path.read_bytes()


def test_the_cache_key_covers_every_header(builds, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "compile_library", lambda *_: b"machine code")
    sources = Path(shutil.copytree(loader.SOURCES, tmp_path / "kernels"))
    headers = [path for path in (sources / "gpu").rglob("*") if path.suffix in (".h", ".cuh")]
    paths = {loader.build_variant(variant("sum", 2, (9, 0)), sources)}
    for header in headers:
        header.write_text(header.read_text() + "\n")
        paths.add(loader.build_variant(variant("sum", 2, (9, 0)), sources))
    assert len(paths) == len(headers) + 1 > 10


def test_a_space_in_the_temporary_folder_is_no_obstacle(tmp_path, monkeypatch):
    (folder := tmp_path / "my files").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    for compiler, source in ("c++", "one.cc"), (f"{find_cuda_home()}/bin/nvcc", "two.cc"):
        flags = ["-cudart=none", "-cudadevrt=none"] * compiler.endswith("nvcc")
        built = compile_library([compiler, *flags, source], {source: b"int f() { return 1; }"}, "f")
        assert built.startswith(b"\x7fELF")
    assert not list(folder.iterdir())


def test_a_terminated_build_leaves_no_compiler_and_no_folder(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    compiler = [
        "sh",
        "-c",
        f"sleep 60 & echo $! >{tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; wait",
    ]
    program = f"import fiar.kernels.toolchain as c; c.compile_library({compiler}, {{}}, 'it')"
    env = os.environ | {"TMPDIR": str(folder)}
    with subprocess.Popen([sys.executable, "-c", program], env=env) as builder:
        assert any((tmp_path / "pid").exists() for _ in poll(60))
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        builder.terminate()
    assert any(not list(folder.iterdir()) for _ in poll(20))
    with contextlib.suppress(psutil.NoSuchProcess):
        assert any(child.status() == psutil.STATUS_ZOMBIE for _ in poll(20))


def test_each_hand_over_has_the_scope_that_the_memory_model_asks_for(tmp_path):
    """One GPU would give the right sums with narrower scopes too."""
    (tmp_path / "one.cu").write_text("""
        #define FIAR_SIMULATED_WIRE_NS 0
        #include "gpu/kernel.cuh"
        #include "gpu/steps/plain.cuh"
        #include "gpu/steps/rmsnorm.cuh"
        using namespace fiar;
        using T = float;
        auto* kernel = all_reduce_kernel<TwoShot<T>, true, Input<T>, RmsNorm<T>, NoQuantiser>;
    """)
    nvcc = [find_cuda_home() / "bin/nvcc", "-std=c++17", "-arch=sm_100", "-DFIAR_WORLD_SIZE=8"]
    subprocess.run([*nvcc, "-I", loader.SOURCES, "-ptx", "one.cu"], cwd=tmp_path, check=True)
    ptx = (tmp_path / "one.ptx").read_text()

    def scopes(instruction):
        found = re.findall(rf"\s{instruction}([^\s;]*)", ptx)
        return {
            tuple({"cta", "cluster", "gpu", "sys"} & set(instruction.split(".")))
            for instruction in found
        }

    assert scopes("mbarrier.try_wait") == scopes("fence.acquire") == {("cluster",)}
    assert scopes("multimem.st") == scopes("st.relaxed") == {("sys",)}
    # Narrower are only the epoch and the failure flag, which earlier launches left.
    narrower = re.findall(r"\sld\.relaxed(?!\.sys)[^\s;]*", ptx)
    assert [line.strip() for line in narrower] == ["ld.relaxed.cta.global.b32"] * 2
    assert scopes("ld.relaxed") == {("sys",), ("cta",)}


def test_without_a_compiler_only_what_was_built_is_offered(builds, monkeypatch):
    with monkeypatch.context() as faked:
        faked.setattr(loader, "compile_library", lambda *_: b"machine code")
        loader.build_variant(variant("nvfp4", 2, (9, 0)))
    assert unbuildable(2, (9, 0)) == set()
    monkeypatch.setenv("CUDA_HOME", os.devnull)
    missing = unbuildable(2, (9, 0))
    assert ("nvfp4", torch.bfloat16) not in missing
    assert {("nvfp4", torch.float16), ("fp8", torch.bfloat16)} < missing
