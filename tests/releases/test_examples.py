"""The examples in each release's docs, but for those that need GPUs or a cluster, still run."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.releases import RELEASES
from tests.support.forks import context

EXAMPLES = [path for release in RELEASES for path in sorted(release.glob("examples/*.*"))]
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",  # a hit would skip the fusion pass
}


def is_slow(path):
    return path.suffix == ".sh" or path.stem in ("attention_1", "compile", "launching_2")


def run_in_turn(paths):
    os.environ.update(ENVIRONMENT)
    for path in paths:
        runpy.run_path(str(path), run_name="__main__")


def test_the_quick_examples_in_one_process():
    paths = [path for path in EXAMPLES if path.suffix == ".py" and not is_slow(path)]
    process = context.Process(target=run_in_turn, args=(paths,), daemon=True)
    process.start()
    process.join()
    assert paths and process.exitcode == 0


@pytest.mark.release
@pytest.mark.parametrize(
    "path", list(filter(is_slow, EXAMPLES)), ids=lambda path: f"{path.parts[-3]}-{path.name}"
)
def test_a_slow_example(path, tmp_path):
    command = [sys.executable] if path.suffix == ".py" else ["bash", "-euo", "pipefail"]
    subprocess.run([*command, path], cwd=tmp_path, env=os.environ | ENVIRONMENT, check=True)
