"""Runs a test's launches under compute-sanitizer."""

import os
import shutil
import subprocess
import sys

from fiar.kernels.toolchain import find_cuda_home


def assert_memcheck_passes(launches, kernel):
    """`launches` is an importable function, and `kernel` part of the name of those to check."""
    tool = shutil.which("compute-sanitizer") or find_cuda_home() / "bin/compute-sanitizer"
    options = ["--tool=memcheck", "--error-exitcode=1", f"--kernel-name=kns={kernel}"]
    program = f"import {launches.__module__} as test; test.{launches.__name__}()"
    # Without the caching allocator, each tensor ends where its allocation does.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [tool, *options, sys.executable, "-c", program]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout
