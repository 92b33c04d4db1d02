"""`fiar bench`, on CPU ranks."""

import json

from fiar.capacity.profile import load_profile
from tests.support.forks import run_fiar


def fiar(line):
    return run_fiar(*line.split())[0]


def test_bench_times_fiar_beside_a_peer_and_plots(tmp_path):
    line = f"bench --nproc 2 --device cpu --tokens 1 8 --repeats 2 --json --plot {tmp_path}/a.png"
    rows = json.loads(fiar(line))["rows"]
    assert [(row["tokens"], row["implementation"]) for row in rows] == [
        (tokens, name) for tokens in (1, 8) for name in ("fiar-host", "gloo", "gloo+norm")
    ]
    for row in rows:
        assert (row["hidden"], row["dtype"], row["mode"]) == (7168, "bfloat16", "eager")
        assert row["wrong"] == 0 and row["time_us"] > 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_bench_times_the_plain_sum_and_says_why_each_gpu_baseline_is_missing():
    line = "bench --nproc 2 --device cpu --backend host --pattern sum --tokens 3 --repeats 2 --json"
    report = json.loads(fiar(line))
    assert [(row["implementation"], row["wrong"]) for row in report["rows"]] == [
        ("fiar-host", 0),
        ("gloo", 0),
    ]
    for name in [
        "flashinfer-mnnvl",
        "flashinfer-trtllm",
        "flashinfer-cutedsl",
        "sglang-push",
        "torch-symm",
        "nccl",
    ]:
        assert "GPU" in report["skipped"][name]


def test_bench_saves_a_profile_that_loads(tmp_path):
    line = f"bench --nproc 3 --device cpu --tokens 1 16 --repeats 2 --save-profile {tmp_path}/p"
    data = [line.split() for line in fiar(line).splitlines() if not line.startswith("#")]
    assert {"fiar-host-oneshot", "fiar-host-twoshot", "fiar-collective"} < {row[3] for row in data}
    profile = load_profile(tmp_path / "p")
    assert {tuning.backend for tuning in profile.tunings} == {"host", "collective"}
    assert profile.topology["ranks_per_host"] == [3]
