"""The CPU kernel on each instruction set: the other one under QEMU, and races under a sanitizer."""

import itertools
import platform
import subprocess
from pathlib import Path

import pytest
import torch

from fiar.kernels.loader import HOST_FLAGS, SOURCES
from tests.support.reference import DTYPES, PAYLOADS, Problem

TARGETS = {
    "aarch64": ("aarch64", []),
    "sse2": ("x86_64", []),
    "avx2": ("x86_64", ["-mavx2", "-mf16c"]),
    # QEMU on x86 keeps x86's strong ordering. This checks the C++ ordering that Grace relies on.
    "races": (platform.machine(), ["-fsanitize=thread", "-O1"]),
}


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(name, marks=pytest.mark.extended if name == "races" else pytest.mark.release)
        for name in TARGETS
    ],
)
def test_the_recipe_holds(target, tmp_path):
    machine, flags = TARGETS[target]
    is_native = machine == platform.machine()
    driver, source = tmp_path / "driver", Path(__file__).with_name("host_driver.cc")
    options = ["-std=c++17", "-pthread", *HOST_FLAGS, *flags, *([] if is_native else ["-static"])]
    compiler = f"{machine}-linux-gnu-g++"
    subprocess.run([compiler, *options, f"-I{SOURCES}", source, "-o", driver], check=True)
    # ThreadSanitizer's fixed address map can clash with address randomisation.
    runner = ["setarch", "-R"] if is_native else [f"qemu-{machine}"]
    for ranks, (code, dtype) in itertools.product((2, 3), enumerate(DTYPES)):
        for twoshot, payload in (0, PAYLOADS[1]), (1, PAYLOADS[2]):
            tokens, hidden = 22, 7173  # several steps, and a tail on each row
            problem = Problem.make(ranks, tokens, hidden, dtype, code, payload)
            tensors = problem.inputs, problem.residual, problem.weight
            done = subprocess.run(
                [*runner, driver, *map(str, (ranks, tokens, hidden, code, twoshot))],
                input=b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in tensors),
                capture_output=True,
                check=False,
            )
            assert done.returncode == 0, done.stderr.decode()[-3000:]
            outputs = torch.frombuffer(bytearray(done.stdout), dtype=dtype)
            for normed, residual in outputs.view(ranks, 2, tokens, hidden):
                problem.assert_fused(normed, residual, exact=True)
