"""From a pattern to the build of the GPU kernel that carries it out."""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fiar.backends.base import functor_words
from fiar.capacity import dtype_name
from fiar.errors import SetupError
from fiar.kernels import loader
from fiar.kernels.toolchain import find_cuda_home
from fiar.patterns.operand import DTYPES, Shape
from fiar.patterns.pattern import Pattern, example_pattern, half_names, pattern_names
from fiar.patterns.plain import Input, Product


def kernel_dtype(pattern: Pattern) -> torch.dtype:
    """A gather only moves bits, so one build serves every dtype."""
    return torch.float32 if pattern.collective == "all_gather" else pattern.shape.dtype


def variant_of(
    pattern: Pattern, world_size: int, capability: tuple[int, int], simulated_wire_ns: int = 0
) -> loader.Variant:
    functors = tuple(
        (type(step).__name__, len(words))
        for step, words in zip(pattern.steps, functor_words(pattern), strict=True)
    )
    dtype = dtype_name(kernel_dtype(pattern))
    return loader.Variant(world_size, capability, dtype, functors, simulated_wire_ns)


def build_ahead(
    world_size: int,
    capability: tuple[int, int],
    names: Collection[str],
    dtypes: Iterable[str],
    after_gemm: bool = False,
) -> list[Path]:
    """The libraries of the patterns `names`, or of "all", and then the launcher's.

    With `after_gemm`, also their forms that only receive, since fiar's GEMM has sent the input.
    """
    names = pattern_names() + half_names() if "all" in names else dict.fromkeys(names)
    variants = [
        _example_variant(name, getattr(torch, dtype), world_size, capability)
        for dtype in dict.fromkeys(dtypes)
        for name in names
    ]
    variants += [
        variant._replace(functors=((Product.__name__, 1), *variant.functors[1:]))
        for variant in variants
        if after_gemm and variant.functors[0][0] == Input.__name__ and variant.dtype != "float32"
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        launcher = pool.submit(loader.build_launcher)
        return [*pool.map(loader.build_variant, dict.fromkeys(variants)), launcher.result()]


def unbuildable(world_size: int, capability: tuple[int, int]) -> set[tuple[str, torch.dtype]]:
    """With no compiler here, each pattern and dtype that was not built ahead."""
    with suppress(SetupError):
        find_cuda_home()
        return set()
    missing = set()
    for name, dtype in itertools.product(pattern_names() + half_names(), DTYPES):
        try:
            loader.build_variant(_example_variant(name, dtype, world_size, capability))
        except SetupError:
            missing.add((name, dtype))
    return missing


def _example_variant(
    name: str, dtype: torch.dtype, world_size: int, capability: tuple[int, int]
) -> loader.Variant:
    pattern = example_pattern(name, Shape((1, 128), dtype), torch.device("cpu"))
    return variant_of(pattern, world_size, capability)


@functools.cache
def load_launcher() -> Any:
    return loader.load(loader.build_launcher())


@functools.cache
def load_kernels(variant: loader.Variant) -> Callable[[bool, bool], int]:
    return loader.load_variant(loader.build_variant(variant))
