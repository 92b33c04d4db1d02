"""What a release stored still opens, and today's report has all of its keys."""

import json
from dataclasses import asdict

import pytest

import fiar
from fiar.capacity.profile import load_profile
from tests.releases import RELEASES
from tests.support.forks import run_fiar
from tests.support.ranks import run_threads

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def key_paths(value, path=""):
    """The keys of a JSON value at every depth, such as ".rows[].tokens"."""
    if isinstance(value, list):
        return {key for item in value for key in key_paths(item, f"{path}[]")}
    keys = {f"{path}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {}
    return set(keys).union(*(key_paths(item, key) for key, item in keys.items()))


@each_release
def test_its_profile_opens_whole_and_chooses_the_backend(release):
    path = release / "profile.json"
    stored, profile = json.loads(path.read_text()), load_profile(path)
    assert profile.topology == stored["topology"]
    assert list(map(asdict, profile.tunings)) == stored["tunings"]

    def rank(group):
        with fiar.AllReduce(group, [fiar.Demand(64, 8)], device="cpu", profile=path) as ar:
            return ar.backend

    assert run_threads(2, rank) == [stored["tunings"][0]["backend"]] * 2


def test_a_reader_of_any_releases_report_can_read_todays(tmp_path):
    command = "report --nproc 2 --device cpu --hidden 64 --soak 0.1"
    run_fiar(*command.split(), tmp_path / "report.json")
    new = json.loads((tmp_path / "report.json").read_text())
    for release in RELEASES:
        old = json.loads((release / "report.json").read_text())
        assert (new["format"], new["version"]) == (old["format"], old["version"])
        assert key_paths(old) - key_paths(new) == set()
