"""How launches are spread, with an H100's limits standing in for the GPU's answers."""

from types import SimpleNamespace

import pytest

from fiar.backends import cuda_geometry
from fiar.backends.cuda_geometry import SmBudget

SMS, ROW_VECTORS = 132, 896


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    def resident_rows(device, most_threads, blocks, threads, is_cluster):
        return min(most_threads // threads * SMS, 512) // blocks

    launcher = SimpleNamespace(max_threads=lambda _, kernel: kernel, resident_rows=resident_rows)
    monkeypatch.setattr(cuda_geometry, "load_launcher", lambda: launcher)


def spread(strategy, rows, max_sms=None):
    def find_kernel(twoshot, many_rows):
        return 1024 if twoshot else 512  # known by its most threads

    return SmBudget(0, SMS, 8, 1, max_sms).geometry(find_kernel, strategy, rows, ROW_VECTORS, True)


@pytest.mark.parametrize(("rows", "row_blocks"), [(32, 4), (49, 4), (50, 2), (66, 2), (67, 4)])
def test_two_shot_takes_one_large_block_an_sm_in_place_of_two_small(rows, row_blocks):
    geometry = spread("twoshot", rows)
    assert (geometry.rows, geometry.row_blocks) == (rows, row_blocks)
    assert geometry.row_blocks * geometry.threads == ROW_VECTORS


@pytest.mark.parametrize("strategy", ["oneshot", "twoshot"])
def test_a_second_objects_large_blocks_leave_half_of_the_pairs_of_sms(strategy):
    geometries = [spread(strategy, rows, SMS // 2) for rows in range(1, 300)]
    small = [grid.rows * grid.row_blocks for grid in geometries if grid.threads <= 256]
    large = [grid.rows * grid.row_blocks for grid in geometries if grid.threads > 256]
    assert max(large) <= SMS // 4 < max(small) <= SMS // 2
