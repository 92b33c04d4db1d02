"""The kernel's multicast path on a GPU without multicast, with the sender's own copy delayed."""

import ctypes
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch

from fiar.backends import cuda_launcher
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


def build_with_late_echo(folder, monkeypatch, waits_for_echo):
    """Every variant is then built from the edited sources. Returns the courier's start."""
    sources = Path(shutil.copytree(loader.SOURCES, folder / "kernels"))
    edit(
        sources / "gpu/protocol.cuh", r'asm volatile\("multimem.*?"memory"\);', STORES_TO_EVERY_RANK
    )
    if not waits_for_echo:
        unless_echo = r"if (first + i != space.rank) \g<0>"
        edit(sources / "gpu/strategies.cuh", r"largest = max\(", unless_echo)
    with (sources / "gpu/kernel.cuh").open("a") as kernel:
        kernel.write(Path(__file__).with_name("late_echo.cuh").read_text())

    def load_kernels(variant):
        libraries.append(loader.build_variant(variant, sources))
        return loader.load_variant(libraries[-1])

    libraries = []
    monkeypatch.setattr(cuda_launcher, "load_kernels", cache(load_kernels))
    return lambda *numbers: ctypes.CDLL(str(libraries[0])).start_courier(
        *map(ctypes.c_int64, numbers)
    )


def run_with_late_echo(start_courier):
    shadows = torch.full((8, 2 * BUFFER_BYTES), 0xFF, dtype=torch.uint8, device="cuda")
    addresses = [row.data_ptr() for row in shadows]
    local = local_ranks(8, BUFFER_BYTES, 5, multicast=addresses)
    # Few, narrow rows: all grids and the courier are resident together.
    steps = [
        Step(local, Problem.make(8, tokens, 1024, torch.bfloat16, seed), strategy, seed % 3 > 0)
        for seed, (tokens, strategy) in enumerate(
            [(n, "oneshot") for n in (4, 1, 7, 2, 16, 3, 1)]
            + [
                (n, strategy)
                for n in (1, 9, 16, 5, 2)
                for strategy in ("twoshot", "oneshot", "twoshot")
            ]
        )
    ]
    stop = torch.zeros(1, dtype=torch.int32, pin_memory=True)
    torch.cuda.synchronize()
    start_courier(
        *(rank_streams()[8].cuda_stream, shadows.data_ptr(), shadows.stride(0)),
        *(local.memory.data_ptr(), local.memory.stride(0), stop.data_ptr()),
    )
    launch_all(steps, range(8))
    for stream in rank_streams()[:8]:
        stream.synchronize()
    stop[0] = 1
    torch.cuda.synchronize()
    return local, steps


def test_a_late_echo_is_waited_for(tmp_path, monkeypatch):
    start_courier = build_with_late_echo(tmp_path, monkeypatch, True)
    local, steps = run_with_late_echo(start_courier)
    for step in steps:
        step.assert_right()
    assert is_clean(local, BUFFER_BYTES)


def test_a_kernel_that_does_not_wait_for_it_is_caught(tmp_path, monkeypatch):
    start_courier = build_with_late_echo(tmp_path, monkeypatch, False)
    local, _ = run_with_late_echo(start_courier)
    assert not is_clean(local, BUFFER_BYTES)  # echoes landed after the clear
