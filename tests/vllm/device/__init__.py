"""A stand-in for a GB200, on which the unmodified vLLM wheel runs with no GPU.

Real: vLLM's config, compiler passes, communicator and engine, and all of FlashInfer's Python.
Replaced: the platform (CPU tensors over gloo), attention, and the allocations and kernels of
tests/support/flashinfer_on_cpu.py. The stand-in joins vLLM as a platform plugin, so it works in
any process that is started with `environment(folder)`.

STAND_IN_CAPABILITY ("10.0") and STAND_IN_MULTICAST ("1") describe the GPU.
"""

import os
import subprocess
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[3]
RELEASE = tuple(int(part) for part in metadata.version("vllm").split(".")[:2])

_ENTRY_POINTS = f"""\
[vllm.platform_plugins]
stand_in = {__name__}:platform_name
[vllm.general_plugins]
stand_in_kernels = {__name__}.kernels:install
"""
# What vLLM's extension needs of the driver in order to load. 100 is CUDA_ERROR_NO_DEVICE.
_DRIVER_SOURCE = "".join(
    f"int {name}(void) {{ return 100; }}\n"
    for name in ("cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled")
)


def platform_name():
    return f"{__name__}.gb200.StandInPlatform"


def environment(folder):
    """The variables of a process that runs vLLM on the stand-in, with its caches in `folder`."""
    folder = Path(folder)
    driver, package = folder / "driver.so", folder / "site" / "stand_in-0.dist-info"
    if not driver.exists():
        package.mkdir(parents=True, exist_ok=True)
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: stand_in\nVersion: 0\n")
        (package / "entry_points.txt").write_text(_ENTRY_POINTS)
        compiler = ["cc", "-xc", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", driver]
        subprocess.run(compiler, input=_DRIVER_SOURCE, text=True, check=True)
    switches = ("VLLM_", "FIAR_VLLM", "FIAR_BACKEND", "FIAR_MAX_WORKSPACE", "FIAR_PROFILE")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(switches)},
        "PYTHONPATH": os.pathsep.join([str(package.parent), str(ROOT)]),
        "STAND_IN_DRIVER": str(driver),
        "VLLM_CACHE_ROOT": str(folder / "vllm"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        # Nothing leaves the loopback interface.
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        # There is no GPU.
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "VLLM_DISABLE_PYNCCL": "1",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        # Ranks outnumber cores.
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_VEC_ISA_OK": "0",  # scalar code, which needs no probes and compiles sooner
    }
