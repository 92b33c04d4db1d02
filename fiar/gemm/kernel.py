"""Builds and launches the GEMM kernel."""

import ctypes
import functools
import itertools
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fiar.capacity.layouts import GEMM_MAX_TOKENS, VECTOR_BYTES
from fiar.gemm.operands import SCALE_BLOCK, Operands
from fiar.gemm.tiling import Tiling, padded_tokens
from fiar.kernels import loader
from fiar.quant import FP8

_ELEMENTS = {torch.bfloat16: "__nv_bfloat16", torch.float16: "__half", FP8: "__nv_fp8_e4m3"}
_PROBLEM = struct.Struct("9i 5i P Pii Pii")  # in gemm.cuh
_BUCKETS = {padded_tokens(tokens) for tokens in range(1, GEMM_MAX_TOKENS + 1)}
_MAX_ELEMENTS = 1 << 24  # of n and of k, so that the kernel's indices fit in 32 bits


class Destination(NamedTuple):
    """Where a GEMM's epilogue sends its result, as the first half of an all-reduce."""

    world_size: int
    simulated_wire_ns: int
    packed: bytes  # Destination in call.h


class Build(NamedTuple):
    """One library. A `world_size` of 0 stores its result, and any other sends it."""

    capability: tuple[int, int]
    element: torch.dtype
    result: torch.dtype
    scales_chunks: bool
    tokens: int
    world_size: int = 0
    simulated_wire_ns: int = 0

    def compile(self) -> Path:
        epilogue = "Send" if self.world_size else "Store"
        tile = f"<{_ELEMENTS[self.element]}, {int(self.scales_chunks)}, {self.tokens // 8}>"
        rest = f"{_ELEMENTS[self.result]}>(*problem, x, weight, *epilogue, stream);"
        has_wgmma = self.capability == (9, 0) and self.tokens > 8
        lines = [
            f"#define FIAR_WORLD_SIZE {self.world_size}",
            f"#define FIAR_SIMULATED_WIRE_NS {self.simulated_wire_ns}",
            '#include "gemm/launch.cuh"',
            '#include "gemm/send.cuh"' if self.world_size else "",
            f"using namespace fiar; static_assert(sizeof(Problem) == {_PROBLEM.size});",
            'extern "C" const char* fiar_gemm(const Problem* problem, const void* x,',
            f"const void* weight, const {epilogue}* epilogue, bool wgmma, cudaStream_t stream) {{",
            f"if (wgmma) return launch_gemm<WarpgroupTile{tile}, {rest}" if has_wgmma else "",
            f"return launch_gemm<WarpTile{tile}, {rest} }}",
        ]
        headers = loader.read_sources(["gemm/*.cuh", "gpu/*.cuh", "gpu/*.h"])
        return loader.build_cuda_library("gemm", "\n".join(lines), headers, self.capability)


def takes(operands: Operands) -> bool:
    """Whether the kernel can multiply these as they are."""
    x, weight, bias, x_scales, _, dtype = operands
    (n, k), dense = weight.shape, [tensor for tensor in (x, weight, bias) if tensor is not None]
    if not (weight.is_cuda and 0 < operands.tokens <= GEMM_MAX_TOKENS and dtype in _ELEMENTS):
        return False
    if operands.scales_chunks:
        assert x_scales is not None
        if n % 16 or (operands.has_group_scales and x_scales.shape[1] * SCALE_BLOCK != k):
            return False
    return (
        capability_of(weight.device)[0] in (9, 10)
        and 0 < min(n, k) <= max(n, k) <= _MAX_ELEMENTS
        and n % 8 == k * x.itemsize % VECTOR_BYTES == 0
        and all(tensor.is_contiguous() and not tensor.is_neg() for tensor in dense)
        and x.data_ptr() % VECTOR_BYTES == weight.data_ptr() % VECTOR_BYTES == 0
    )


def launch(operands: Operands, tiling: Tiling, loads_early: bool, to: Tensor | Destination) -> None:
    """On the current stream, for operands that the kernel `takes`."""
    x, weight, bias, x_scales, weight_scales, _ = operands
    problem = _PROBLEM.pack(
        *tiling[:-1],
        *(operands.tokens, len(weight), weight.shape[1] * weight.itemsize),
        *(loads_early, operands.has_block_scales),
        0 if bias is None else bias.data_ptr(),
        *_scales_fields(x_scales),
        *_scales_fields(weight_scales),
    )
    if isinstance(to, Tensor):
        library, epilogue = _load(_build_for(operands)), struct.pack("P", to.data_ptr())
    else:
        library, epilogue = _load(_build_for(operands, *to[:2])), to.packed
    with torch.cuda.device(weight.device):
        pointers = x.data_ptr(), weight.data_ptr()
        _check(library.fiar_gemm(problem, *pointers, epilogue, tiling.uses_wgmma, _stream(weight)))


def product(operands: Operands, tiling: Tiling, loads_early: bool) -> Tensor:
    """As `launch`, into a new tensor."""
    out = operands.x.new_empty(operands.result_size, dtype=operands.dtype)
    launch(operands, tiling, loads_early, out)
    return out


def sender(operands: Operands, tiling: Tiling, loads_early: bool) -> Callable[..., None]:
    """Launches it as the send half of a call, given the fields of a Destination."""
    return lambda *to: launch(operands, tiling, loads_early, Destination(*to))


def pause(operands: Operands, pause_ns: int) -> None:
    """A kernel that stands for an all-reduce beside this GEMM."""
    _check(_load(_build_for(operands)).fiar_pause(pause_ns, _stream(operands.weight)))


def compile_all_buckets(operands: Operands) -> None:
    """Side by side, for a caller that will go on to every token count."""
    _compile_all_buckets(_build_for(operands)._replace(tokens=GEMM_MAX_TOKENS))


@functools.cache
def _compile_all_buckets(build: Build) -> None:
    with ThreadPoolExecutor() as pool:  # a failure is reported when that kernel is loaded
        for tokens in _BUCKETS:
            pool.submit(build._replace(tokens=tokens).compile)


def build_gemms(world_size: int, capability: tuple[int, int], name: str) -> list[Path]:
    """Every library with results in the dtype `name`: from it or from FP8, stored or sent."""
    dtype = getattr(torch, name)
    if capability[0] not in (9, 10) or dtype not in _ELEMENTS:
        return []
    formats = (dtype, False), (FP8, False), (FP8, True)
    builds = [
        Build(capability, element, dtype, scales_chunks, tokens, ranks)
        for (element, scales_chunks), tokens, ranks in itertools.product(
            formats, _BUCKETS, (0, world_size)
        )
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(Build.compile, builds))


@functools.cache
def capability_of(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def _build_for(operands: Operands, *destination: int) -> Build:
    formats = operands.x.dtype, operands.dtype, operands.scales_chunks
    capability = capability_of(operands.weight.device)
    return Build(capability, *formats, padded_tokens(operands.tokens), *destination)


@functools.cache
def _load(build: Build) -> ctypes.CDLL:
    library = loader.load_cuda_library(build.compile())
    text, address = ctypes.c_char_p, ctypes.c_void_p
    library.fiar_gemm.argtypes = text, address, address, text, ctypes.c_bool, address
    library.fiar_pause.argtypes = ctypes.c_uint32, address
    library.fiar_gemm.restype = library.fiar_pause.restype = text
    return library


def _scales_fields(scales: Tensor | None) -> tuple[int, ...]:
    if scales is None:
        return 0, 0, 0
    return scales.data_ptr(), *(scales.stride(i) * (scales.shape[i] > 1) for i in range(2))


def _stream(like: Tensor) -> int:
    return torch._C._cuda_getCurrentRawStream(like.device.index)


def _check(error: bytes | None) -> None:
    if error:
        raise RuntimeError(f"CUDA error in fiar's GEMM: {error.decode()}")
