"""The kernel's multicast path on a GPU without multicast, with the sender's own copy delayed."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from fiar.kernels import loader
from tests.gpu.streams import Step, is_clean, launch_all, local_ranks, rank_streams
from tests.support.reference import Problem

pytestmark = pytest.mark.gpu

BUFFER_BYTES = 256 << 10
STORES_TO_EVERY_RANK = """
  for (int rank = 0; rank < kWorld; ++rank) {
    push((rank == space.rank ? space.multicast : space.peers[rank]) + index, v);
  }
"""


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.DOTALL)
    assert count == 1, f"{path.name} no longer has {pattern}"
    path.write_text(text)


def build_with_late_echo(folder, capability, waits_for_echo):
    sources = Path(shutil.copytree(loader.SOURCES, folder / "kernels"))
    edit(
        sources / "cuda_protocol.cuh",
        r'asm volatile\("multimem.*?"memory"\);',
        STORES_TO_EVERY_RANK,
    )
    if not waits_for_echo:
        edit(sources / "cuda_kernel.cuh", "unawaited = -1", "unawaited = space.rank")
    with (sources / "cuda.cu").open("a") as main:
        main.write(Path(__file__).with_name("late_echo.cuh").read_text())
    return loader.load(loader.build_cuda(8, capability, sources))


def run_with_late_echo(module):
    shadows = torch.full((8, 2 * BUFFER_BYTES), 0xFF, dtype=torch.uint8, device="cuda")
    addresses = [row.data_ptr() for row in shadows]
    local = local_ranks(8, BUFFER_BYTES, 5, module, multicast=addresses)
    # Few, narrow rows: all grids and the courier are resident together.
    steps = [
        Step(local, Problem.make(8, tokens, 1024, torch.bfloat16, seed), strategy, seed % 3 > 0)
        for seed, (tokens, strategy) in enumerate(
            [(n, "oneshot") for n in (4, 1, 7, 2, 16, 3, 1)]
            + [(n, each) for n in (1, 9, 16, 5, 2) for each in ("twoshot", "oneshot", "twoshot")]
        )
    ]
    stop = torch.zeros(1, dtype=torch.int32, pin_memory=True)
    torch.cuda.synchronize()
    module.start_courier(
        *(rank_streams()[8].cuda_stream, shadows.data_ptr(), shadows.stride(0)),
        *(local.memory.data_ptr(), local.memory.stride(0), stop.data_ptr()),
    )
    launch_all(steps, range(8))
    for stream in rank_streams()[:8]:
        stream.synchronize()
    stop[0] = 1
    torch.cuda.synchronize()
    return local, steps


def test_a_late_echo_is_waited_for(tmp_path):
    module = build_with_late_echo(tmp_path, torch.cuda.get_device_capability(), True)
    local, steps = run_with_late_echo(module)
    for step in steps:
        step.assert_right()
    assert is_clean(local, BUFFER_BYTES)


def test_a_kernel_that_does_not_wait_for_it_is_caught(tmp_path):
    module = build_with_late_echo(tmp_path, torch.cuda.get_device_capability(), False)
    local, _ = run_with_late_echo(module)
    assert not is_clean(local, BUFFER_BYTES)  # echoes landed after the clear
