import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

from fiar import AllReduce, PeerError, UsageError
from fiar.bench import job
from fiar.bench.sweep import Sweep
from fiar.files import require_writable
from fiar.tools.check import acceptance, soak
from fiar.tools.main import main
from tests.distributed import jobs
from tests.releases import RELEASES
from tests.support.forks import run_fiar
from tests.support.ranks import run_ranks

CPU = torch.device("cpu")


def test_report_covers_every_backend(tmp_path):
    path, plot = tmp_path / "my report.json", tmp_path / "times.svg"
    out, _ = run_fiar("report", "--nproc=2", "--soak=0.2", "--hidden=64", f"--plot={plot}", path)
    saved = json.loads(path.read_text())
    assert (saved["ok"], saved["unfinished"], saved["version"]) == (True, None, 1)
    assert len(saved["doctor"]["backends"]) == 5
    assert list(saved["check"]) == list(saved["soak"]) == ["host", "collective"]
    timed = {row["implementation"] for row in saved["bench"]["rows"]}
    assert timed == {"fiar-host", "gloo", "gloo+norm"}
    assert "not usable: it needs a GPU" in out and f"OK. Saved {path}" in out
    assert f"0 wrong in {len(saved['bench']['rows'])} timed rows" in out
    assert all(f"<!-- {name} -->" in plot.read_text() for name in timed)


def redraw(path, plot):
    return CliRunner().invoke(main, ["report", "--redraw", f"--plot={plot}", str(path)])


def test_a_saved_report_is_drawn_and_left_as_it_is(tmp_path):
    contents = (RELEASES[0] / "report.json").read_bytes()
    (tmp_path / "report").write_bytes(contents)
    assert redraw(tmp_path / "report", tmp_path / "times.svg").exit_code == 0
    assert "<!-- fiar-host -->" in (tmp_path / "times.svg").read_text()
    assert (tmp_path / "report").read_bytes() == contents


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "cannot read"),
        ("{", "is damaged"),
        ("[]", "not from fiar report"),
        ('{"unfinished": null, "bench": {}}', "is damaged"),
        ('{"unfinished": "doctor"}', "it stopped in doctor"),
    ],
)
def test_a_report_without_times_is_not_drawn(tmp_path, contents, message):
    if contents:
        (tmp_path / "report").write_text(contents)
    result = redraw(tmp_path / "report", tmp_path / "times.svg")
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize("row", [{"implementation": None}, {"time_us": 10**400}])
def test_a_report_with_a_damaged_row_is_not_drawn(tmp_path, row):
    report = json.loads((RELEASES[0] / "report.json").read_text())
    report["bench"]["rows"][0] |= row
    (tmp_path / "report").write_text(json.dumps(report))
    result = redraw(tmp_path / "report", tmp_path / "times.svg")
    assert result.exit_code == 2 and "is damaged" in result.stderr


def test_a_plot_that_cannot_be_saved_is_named(tmp_path):
    result = redraw(RELEASES[0] / "report.json", tmp_path / f"{'long' * 70}.svg")
    assert result.exit_code == 2 and "cannot write" in result.stderr


def time_an_a100_alone(group, path):
    gpu, sweep = torch.device("cuda", 0), Sweep((1,), (64,), "bfloat16")
    refusal = partial(pytest.raises, UsageError, match="capability 9.0")
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)),
        mock.patch.object(job, "read_topology", return_value=job.read_topology(CPU)),
    ):
        with refusal():
            acceptance.run_report(
                group, gpu, path=path, backends=[], sweep=sweep, soak_s=0, solo=True
            )
        for method in "solo", "layer":
            with refusal():
                job.run_bench(group, gpu, sweep=sweep, method=method, tp=8, for_profile=False)


def test_a_gpu_without_multicast_stores_is_not_timed_alone(tmp_path):
    run_ranks(1, time_an_a100_alone, tmp_path / "report")
    assert not (tmp_path / "report").exists()


def test_a_solo_report_is_refused_on_the_cpu_before_it_starts(tmp_path):
    _, errors = run_fiar("report", "--solo", "--device=cpu", tmp_path / "report", status=2)
    assert "--solo needs a GPU" in errors and not (tmp_path / "report").exists()


@pytest.mark.gpu
@pytest.mark.release
def test_a_solo_report_times_the_kernel_as_one_of_8_ranks(tmp_path):
    line = "-m fiar report --solo --soak 0"
    subprocess.check_call([sys.executable, *line.split(), tmp_path / "report"])
    saved = json.loads((tmp_path / "report").read_text())
    bench = saved["bench"]
    assert (saved["ok"], bench["method"], bench["world_size"]) == (True, "solo", 8)
    assert "fiar-cuda" in {row["implementation"] for row in bench["rows"]}


def report_until_the_soak_fails(group, path):
    with (
        mock.patch.object(acceptance, "run_soak", side_effect=PeerError("rank 1 died", [1])),
        pytest.raises(PeerError),
    ):
        sweep = Sweep((1,), (64,), "bfloat16")
        acceptance.run_report(group, CPU, path=path, backends=["host"], sweep=sweep, soak_s=0)


def test_a_report_that_is_cut_short_keeps_what_it_found(tmp_path):
    run_ranks(2, report_until_the_soak_fails, tmp_path / "report")
    saved = json.loads((tmp_path / "report").read_text())
    assert (saved["ok"], saved["error"]) == (False, "rank 1 died")
    assert saved["unfinished"] == "the soak of host"
    assert saved["check"]["host"]["ok"]


def soak_with_one_bad_element(group):
    original, calls = AllReduce.all_reduce_rmsnorm, iter(range(10**9))

    def faulty(*args, **options):
        normed, residual = original(*args, **options)
        if next(calls) == 60 and group.rank() == 1:  # after the first round
            residual[0, 0] += 1
        return normed, residual

    with mock.patch.object(AllReduce, "all_reduce_rmsnorm", faulty):
        return soak.run_soak(group, CPU, backend="host", hidden=64, duration_s=3, timeout_s=200)


def test_the_soak_finds_one_bad_element_on_one_rank():
    first, second = run_ranks(2, soak_with_one_bad_element)
    assert first == second and first["wrong"] > 0


def report_with_a_self_test_that_times_out(group, path):
    def self_test(backend, call):
        raise PeerError("rank 1 did not join the call", [1])

    with mock.patch("fiar.runtime.startup.self_test", self_test):
        sweep, backends = Sweep((1,), (64,), "bfloat16", repeats=1), ["host", "collective"]
        return acceptance.run_report(
            group, CPU, path=path, backends=backends, sweep=sweep, soak_s=0
        )


def test_a_backend_that_fails_its_self_test_fails_the_report(tmp_path):
    [result] = run_ranks(1, report_with_a_self_test_that_times_out, tmp_path / "report")
    assert (result["ok"], list(result["check"])) == (False, ["collective"])


def test_a_report_with_no_folder_is_refused(tmp_path):
    assert "its folder is missing" in run_fiar("report", tmp_path / "missing/r.json", status=2)[1]


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="not a regular file"):
        require_writable(tmp_path / "pipe")
    with pytest.raises(UsageError, match="folder is missing"):
        require_writable(tmp_path / "pipe/report.json")


@pytest.mark.extended
def test_build_does_not_settle_for_the_temporary_folder():
    result = CliRunner().invoke(main, ["build"], env={"FIAR_CACHE_DIR": f"{os.devnull}/kernels"})
    assert result.exit_code == 2
    assert "Set FIAR_CACHE_DIR" in result.stderr


@pytest.mark.release
def test_what_build_leaves_needs_no_compiler(tmp_path):
    env = jobs.environment(FIAR_CACHE_DIR=str(tmp_path))
    targets = ["--tp", "8", "--capability", "9.0", "sm_100", "--dtype", "bf16", "--json"]
    built = json.loads(jobs.run([*jobs.FIAR, "build", *targets], env)[0])
    assert [kernel["capability"] for kernel in built] == [None, "9.0", "10.0"]
    for kernel, name in zip(built[1:], [b"sm_90", b"sm_100"], strict=True):
        assert name in Path(kernel["path"]).read_bytes()
    program = (
        "import fiar; from fiar.backends.cuda_variants import build_ahead;"
        "print(build_ahead(8, (10, 0), ['sum', 'norm', 'fp8'], ['bfloat16']));"
        "fiar.AllReduce(fiar.init(), [fiar.Demand(64, 8)], backend='host')"
    )
    env |= {"CXX": "absent", "CUDA_HOME": os.devnull}
    assert built[2]["path"] in jobs.run([sys.executable, "-c", program], env)[0]
