"""The time that each rank has waited for each peer."""

import subprocess
import time

import pytest
import torch
import torch.distributed as dist

import fiar
from fiar.kernels.loader import SOURCES
from fiar.kernels.toolchain import find_cuda_home, find_cxx
from tests.support.ranks import run_ranks

DELAY_S = 1.0


def with_rank_1_late(group, device, backend):
    with fiar.AllReduce(group, [fiar.Demand(512, 8)], device=device, backend=backend) as ar:
        x = torch.ones(4, 512, dtype=torch.bfloat16, device=device)
        ar.all_reduce(x)
        ar.check()
        before = torch.tensor(ar.waited_s())
        dist.all_reduce(torch.zeros(1), group=group)
        time.sleep(DELAY_S * (ar.rank == 1))
        ar.all_reduce(x)
        if device == "cuda" and ar.rank != 1:
            ar.waited_s()
            assert not torch.cuda.current_stream().query(), "the reading waited for the call"
        ar.check()
        waited_s = torch.tensor(ar.waited_s()) - before
        if device == "cuda":
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                ar.all_reduce(x)
                assert len(ar.waited_s()) == 3
    with pytest.raises(fiar.UsageError, match="closed"):
        ar.waited_s()
    return waited_s


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "host"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
)
def test_the_wait_is_put_down_to_the_late_rank_alone(device, backend):
    waited_s = torch.stack(run_ranks(3, with_rank_1_late, device, backend, device=device))
    is_waiting_for_1 = [[False, True, False], [False] * 3, [False, True, False]]
    assert (waited_s > DELAY_S / 2).tolist() == is_waiting_for_1
    assert waited_s.max() < 3 * DELAY_S


def test_the_sample_of_short_waits_reaches_every_call_of_a_step():
    """The compiler runs the kernel's own function."""
    program = """
        #include "gpu/call.h"
        constexpr bool is_even(unsigned calls) {
          for (unsigned call = 0; call < calls; ++call) {
            unsigned samples = 0;
            for (unsigned n = call; n < 640 * calls; n += calls) samples += fiar::is_sampled(n);
            if (samples < 10 || samples > 30) return false;
          }
          return true;
        }
        static_assert(is_even(31) && is_even(32) && is_even(64) && is_even(124) && is_even(161));
    """
    includes = f"-I{SOURCES}", f"-I{find_cuda_home()}/include"
    command = [find_cxx(), "-std=c++17", "-fsyntax-only", *includes, "-xc++", "-"]
    subprocess.run(command, input=program, text=True, check=True)
