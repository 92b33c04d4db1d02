import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fiar import FiarError, UsageError
from fiar.attention import get_workspaces, workspaces

NAMES = "scratch", "zeroed", "counters"
SMALL = {"scratch_bytes": 4096, "zeroed_bytes": "9MiB", "counter_bytes": 1024}


@pytest.fixture(autouse=True)
def no_workspaces_yet(monkeypatch):
    monkeypatch.setattr(workspaces, "_by_device_and_stream", {})


@pytest.fixture
def allocations(monkeypatch):
    sizes = []

    def slowly(make):
        def allocate(size, **options):
            sizes.append(size)
            time.sleep(0.02)  # lets the other threads in
            return make(size, **options)

        return allocate

    for name in "empty", "zeros":
        monkeypatch.setattr(torch, name, slowly(getattr(torch, name)))
    return sizes


def test_buffers_never_overlap_or_move():
    spaces = get_workspaces("cpu", **SMALL)
    buffers = [getattr(spaces, name) for name in NAMES]
    assert [buffer.nbytes for buffer in buffers] == [4096, 9 << 20, 1024]
    spans = sorted((buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes) for buffer in buffers)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    again = get_workspaces(torch.device("cpu"), scratch_bytes=16)
    assert all(getattr(again, n) is buffer for n, buffer in zip(NAMES, buffers, strict=True))


def test_a_buffer_is_made_at_first_use_and_once_though_threads_race(allocations):
    start = threading.Barrier(8)

    def use(_):
        start.wait(60)
        return get_workspaces("cpu", **SMALL).counters

    with ThreadPoolExecutor(start.parties) as pool:
        assert len({id(buffer) for buffer in list(pool.map(use, range(start.parties)))}) == 1
    assert allocations == [1024]


def test_a_size_grows_only_before_first_use():
    get_workspaces("cpu", scratch_bytes=8192)
    spaces = get_workspaces("cpu", **SMALL)
    assert spaces.scratch.nbytes == 8192
    with pytest.raises(UsageError, match="scratch already has 8192 bytes"):
        get_workspaces("cpu", scratch_bytes=8193, counter_bytes=2048)
    assert spaces.counters.nbytes == 1024


def test_default_counters_suit_flashinfer():
    from flashinfer.utils import get_trtllm_gen_multi_ctas_kv_counter_bytes as needed_bytes

    assert get_workspaces("cpu").counters.nbytes == needed_bytes(8192, 256, 148)


def test_check_passes_dirty_scratch_and_allocates_nothing(allocations):
    spaces = get_workspaces("cpu", **SMALL)
    spaces.check()
    assert not allocations
    spaces.scratch.fill_(7)
    spaces.zeroed[8 << 20 :].fill_(7)
    spaces.check()


@pytest.mark.parametrize(("name", "offset"), [("zeroed", (8 << 20) - 1), ("counters", 1023)])
def test_check_names_the_dirty_byte(name, offset):
    spaces = get_workspaces("cpu", **SMALL)
    getattr(spaces, name)[offset] = 1
    with pytest.raises(FiarError, match=f"{name} on cpu .* 1 bytes do not, from offset {offset}"):
        spaces.check()


def test_trtllm_gen_may_dirty_the_semaphore_bytes():
    spaces = get_workspaces("cpu", **SMALL)
    spaces.zeroed.fill_(1)
    spaces.check(xqa=False)


def test_a_buffer_made_in_inference_mode_can_be_written_outside_it():
    with torch.inference_mode():
        counters = get_workspaces("cpu", **SMALL).counters
    assert not counters.is_inference()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"device": "gpu"}, "device must look like"),
        ({"device": -1}, "device must look like"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"device": "meta"}, "no device meta"),
        ({"stream": 0}, "stream must be"),
        ({"zeroed_bytes": "8MiB"}, "zeroed_bytes must be at least"),
        ({"scratch_bytes": "lots"}, "scratch_bytes must look like"),
        ({"counter_bytes": 0}, "counter_bytes must be"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        get_workspaces(**{"device": "cpu", **arguments})
