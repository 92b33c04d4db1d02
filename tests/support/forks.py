"""New processes in a fraction of a second, where a new interpreter takes five to load torch."""

import multiprocessing
import os
import tempfile
from pathlib import Path

# They fork from a server that has imported torch once, and has never touched CUDA or OpenMP.
# tvm-ffi would touch CUDA, but its ml_dtypes, which takes a second to load, does not.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["fiar.allreduce", "fiar.kernels.loader", "ml_dtypes", "pytest"])


def run_fiar(*words, status=0, **variables):
    """The (stdout, stderr) of a `fiar` command, in a process of its own that sees no GPU."""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **variables}
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "out"), Path(folder, "err")
        process = context.Process(target=_fiar, args=(list(map(str, words)), environment, paths))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        out, err = (path.read_text() for path in paths)
    assert process.exitcode == status, f"exit status {process.exitcode}\n{out}\n{err}"
    return out, err


def _fiar(words, environment, paths):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    from fiar.tools.main import main

    main(words, "fiar")
