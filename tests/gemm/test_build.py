"""The GEMM compiles for Hopper and Blackwell, which needs no GPU."""

import pytest
import torch

from fiar.backends.cuda_variants import build_ahead, variant_of
from fiar.gemm.kernel import Build
from fiar.kernels import loader
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import example_pattern
from fiar.patterns.plain import Product

FP8, SLOW = torch.float8_e4m3fn, pytest.mark.release


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(Build((10, 0), FP8, torch.bfloat16, True, 16, 8), marks=pytest.mark.extended),
        *(
            pytest.param(Build(capability, *others), marks=SLOW)
            for capability in ((9, 0), (10, 0), (10, 3))
            for others in (
                (torch.bfloat16, torch.bfloat16, False, 8),
                (torch.float16, torch.float16, False, 64, 72),
                (FP8, torch.float16, False, 32),
                (FP8, torch.bfloat16, True, 64, 2, 3000),
            )
        ),
    ],
    ids=str,
)
def test_it_compiles(build):
    assert loader.load_cuda_library(build.compile()).fiar_gemm


def variant_after_gemm(name):
    pattern = example_pattern(name, Shape((1, 128), torch.bfloat16), torch.device("cpu"))
    return variant_of(pattern._replace(prologue=Product(pattern.prologue.x, print)), 8, (9, 0))


def test_the_call_that_follows_a_sending_gemm_is_built_ahead(monkeypatch):
    monkeypatch.setattr(loader, "build_variant", lambda variant: variant)
    monkeypatch.setattr(loader, "build_launcher", lambda: None)
    built = build_ahead(8, (9, 0), ["all"], ["bfloat16"], after_gemm=True)
    assert {variant_after_gemm(name) for name in ("sum", "norm", "fp8-group")} <= set(built)


@SLOW
def test_fiar_build_leaves_nothing_for_a_first_call_to_compile(cli, monkeypatch):
    cli.text("build", "--tp", 8, "--capability", "9.0", "--dtype", "bf16", "--gemm")
    monkeypatch.setenv("CUDA_HOME", "/no-compiler")
    assert Build((9, 0), torch.bfloat16, torch.bfloat16, False, 8).compile().exists()
    assert Build((9, 0), FP8, torch.bfloat16, True, 64, 8).compile().exists()
