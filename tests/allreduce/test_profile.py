"""Profiles: derived from times, stored, refused when unfit, and obeyed."""

import json
from pathlib import Path

import pytest

import fiar
from fiar.bench.tuning import derive_tunings
from fiar.capacity.profile import Profile, Tuning, load_profile, save_profile
from tests.support.ranks import run_ranks

# As release 0.1 writes it. Every later release must open this file.
VERSION_1 = Path(__file__).with_name("profile_v1.json")
STORED = VERSION_1.read_text()


def rows(**times_us):
    return [
        {"implementation": "fiar-" + name.replace("_", "-"), "mode": "eager"}
        | {"size_bytes": 1000 << index, "time_us": time_us}
        for name, times in times_us.items()
        for index, time_us in enumerate(times)
    ]


def test_crossover_and_cutoff_follow_the_times_and_survive_one_noisy_size():
    measured = rows(
        cuda_oneshot=[1, 3.1, 2, 9, 30, 90],
        cuda_twoshot=[3, 3, 4, 5, 10, 40],
        collective=[20, 20, 20, 20, 20, 20],
    )
    assert derive_tunings(measured, 8) == (Tuning("cuda", 8 * 4000, 16000), Tuning("collective"))


def test_over_bridged_nvlink_the_fallback_comes_first():
    measured = rows(trtllm_oneshot=[259, 259], trtllm_twoshot=[300, 300], collective=[25, 25])
    assert derive_tunings(measured, 4)[0].backend == "collective"


def test_shapes_of_equal_size_all_count_whatever_their_order():
    narrow = rows(cuda_oneshot=[1], cuda_twoshot=[8], collective=[20])
    wide = rows(cuda_oneshot=[5], cuda_twoshot=[4], collective=[20])
    for measured in narrow + wide, wide + narrow:
        assert derive_tunings(measured, 8)[0] == Tuning("cuda", 8 * 1000)


def routes(group, path, options):
    try:
        ar = fiar.AllReduce(group, [fiar.Demand(1024, 64)], device="cpu", profile=path, **options)
    except fiar.SetupError as error:
        return str(error)
    with ar:
        return ar.backend, [ar.route(tokens, 1024, "bf16").kind for tokens in (2, 3, 8, 9)]


def test_a_version_1_file_sets_the_routes_and_arguments_win():
    expected = ("host", ["oneshot", "twoshot", "twoshot", "collective"])
    assert run_ranks(2, routes, VERSION_1, {}) == [expected] * 2
    assert run_ranks(2, routes, VERSION_1, {"cutoff_bytes": "1MiB"})[0][1][-1] == "twoshot"


def test_a_profile_reorders_the_backends(tmp_path):
    profile = load_profile(VERSION_1)
    save_profile(Profile(profile.topology, profile.tunings[::-1]), tmp_path / "p.json")
    assert run_ranks(2, routes, tmp_path / "p.json", {})[0][0] == "collective"


def test_another_topology_is_refused_on_every_rank():
    [message] = set(run_ranks(3, routes, VERSION_1, {}))
    assert "another topology (ranks_per_host [2] there, [3] here)" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "p.json").write_text(STORED, encoding=encoding, newline="\r\n")
    assert load_profile(tmp_path / "p.json") == load_profile(VERSION_1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STORED[:200], "not JSON"),
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "not a fiar profile"),
        (STORED.replace('"version": 1', '"version": 2'), "format version 2"),
        (STORED.replace("16384", "-1"), "cutoff_bytes must be"),
        (STORED.replace('"host"', '"hots"'), "names no backend"),
        (json.dumps(json.loads(STORED) | {"tunings": []}), "list of tunings"),
        (STORED + " " * (1 << 20), "over 1 MiB"),
    ],
    ids=range(9),
)
def test_damage_is_named(tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(fiar.UsageError, match=message) as refusal:
        load_profile(tmp_path / "p.json")
    assert "p.json" in str(refusal.value)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "p.json").write_text("old")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(fiar.UsageError, match="No space left"):
        save_profile(load_profile(VERSION_1), tmp_path / "p.json")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"p.json": "old"}
