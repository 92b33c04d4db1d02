"""The kernel while another holds most of the GPU."""

import ctypes

import pytest
import torch

from fiar.backends.cuda_geometry import SmBudget
from fiar.backends.cuda_variants import load_kernels, variant_of
from fiar.bench.cases import PatternCase
from fiar.bench.workspaces import FiarSolo
from fiar.distributed.deadline import poll
from fiar.kernels.toolchain import compile_library, find_cuda_home
from fiar.patterns.operand import Shape
from fiar.runtime.signature import Signature

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
# A block takes an SM's shared memory, until it is told to stop or some seconds have passed.
HOG = b"""
__global__ void hog(volatile int* words) {
  words[1 + blockIdx.x] = 1;
  for (const long long start = clock64(); !words[0] && clock64() - start < 8'000'000'000;) {
    __nanosleep(100'000);
  }
}
extern "C" void start_hog(cudaStream_t stream, int* words, long blocks) {
  int bytes;
  cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
  cudaFuncSetAttribute(hog, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  hog<<<blocks, 1, bytes, stream>>>(words);
}
"""


@pytest.fixture(scope="module")
def start_hog(tmp_path_factory):
    command = [f"{find_cuda_home()}/bin/nvcc", "-arch=native", "-Xcompiler=-fPIC", "hog.cu"]
    library = tmp_path_factory.mktemp("hog") / "hog.so"
    library.write_bytes(compile_library(command, {"hog.cu": HOG}, "the hog"))
    return lambda *numbers: ctypes.CDLL(str(library)).start_hog(*map(ctypes.c_int64, numbers))


def norm_case(tokens):
    return PatternCase.random("norm", 8, 0, Shape((tokens, 7168), torch.bfloat16), GPU, seed=0)


@pytest.mark.parametrize(("tokens", "held_share"), [(64, 0.35), (120, 0.35), (1000, 0.9)])
def test_two_shot_ends_with_part_of_its_grid_resident(start_hog, tokens, held_share):
    """The peers' data is there, so it waits only for sums from its own blocks.

    Fewer tokens take clusters, which start only on pairs of SMs where the hog has neither.
    """
    case = norm_case(tokens)
    solo, outputs = (
        FiarSolo(case.sums, case.pattern, "twoshot", 1, False),
        Signature(case.pattern, GPU).complete(),
    )
    solo.refill()
    held_sms = int(torch.cuda.get_device_properties(GPU).multi_processor_count * held_share)
    words, hog_stream = (
        torch.zeros(1 + held_sms, dtype=torch.int32, pin_memory=True),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    start_hog(hog_stream.cuda_stream, words.data_ptr(), held_sms)
    assert any(words[1:].all() for _ in poll(10))
    solo.launches[0](case.pattern, outputs)
    torch.cuda.current_stream().synchronize()
    hog_outlasted_it = not hog_stream.query()
    words[0] = 1
    torch.cuda.synchronize()
    assert hog_outlasted_it
    assert case.wrong(outputs, exact=True) == 0


@pytest.mark.parametrize("strategy", ["oneshot", "twoshot"])
def test_a_second_workspace_leaves_sms_untouched(strategy):
    kernels = load_kernels(variant_of(norm_case(1).pattern, 8, torch.cuda.get_device_capability()))
    for rows in 1, 30, 100, 5000:
        geometry = SmBudget(0, 132, 8, 1, max_sms=66).geometry(kernels, strategy, rows, 896, True)
        assert geometry.rows * geometry.row_blocks <= (66 if geometry.threads <= 256 else 33)
