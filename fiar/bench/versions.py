"""The versions of the software on this rank, which label a result."""

import importlib.metadata
import re
import shlex
import subprocess
from collections.abc import Callable
from contextlib import suppress

import pynvml
import torch

import fiar
from fiar.errors import SetupError
from fiar.kernels.toolchain import find_cuda_home, find_cxx


def installed_versions() -> dict[str, str | None]:
    """None for what is missing. FlashInfer and vLLM are not imported, which is slow or fails."""
    return {
        "driver": _driver_version(),
        "torch": str(torch.__version__),
        "flashinfer": package_version("flashinfer-python"),
        "vllm": package_version("vllm"),
        "nvcc": _tool_version(lambda: [str(find_cuda_home() / "bin/nvcc")], r"\bV(\d[\d.]+)"),
        "cxx": _tool_version(lambda: shlex.split(find_cxx()), r"\s(\d+\.\d+\.\d+)\s"),
        "fiar": fiar.__version__,
    }


def _driver_version() -> str | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlSystemGetDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    return None


def package_version(name: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return None


def _tool_version(find_command: Callable[[], list[str]], pattern: str) -> str | None:
    with suppress(SetupError, OSError, ValueError, subprocess.SubprocessError):
        command = [*find_command(), "--version"]
        output = subprocess.check_output(command, timeout=30, errors="replace")
        match = re.search(pattern, output)
        return match[1] if match else "unknown"
    return None
