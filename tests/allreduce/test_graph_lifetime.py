"""The real cuda-bindings over a stand-in driver. tests/gpu/test_lifetime.py has the real one."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fiar.backends import graphs
from fiar.errors import FiarError


def capture_twice_and_destroy():
    driver, freed = ctypes.CDLL("libcuda.so.1"), []
    assert [graphs.capture_id(stream) for stream in (0, 1, 2)] == [0, 1001, 1002]
    with pytest.raises(FiarError, match="cuStreamGetCaptureInfo returned 1"):
        graphs.capture_id(99)
    for stream in 1, 1, 2:
        graphs.retain("captured", stream)
    assert graphs.free_after_graphs("never captured", lambda: freed.append("never captured"))
    assert not graphs.free_after_graphs("captured", lambda: freed.append("captured"))
    driver.destroy_graph(1)
    graphs.collect()
    assert freed == ["never captured"]
    driver.destroy_graph(2)
    graphs.collect()
    graphs.collect()
    assert freed == ["never captured", "captured"]


def test_a_workspace_is_freed_once_after_its_last_graph(tmp_path):
    source = Path(__file__).with_name("graph_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    program = f"import {__name__} as test; test.capture_twice_and_destroy()"
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=env, check=True)
