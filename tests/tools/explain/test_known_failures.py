"""Each row of the table of failures, on examples of its own."""

import re
import tomllib
from pathlib import Path

import pytest

from fiar.distributed.topology import GpuInfo, RankTopology, why_no_multicast
from fiar.tools.explain.known_failures import KNOWN_FAILURES, matching_patterns

EXAMPLES = tomllib.loads(Path(__file__).with_name("examples.toml").read_text())
WORKER = "(Worker_TP1 pid=71, ip=192.0.2.7) "


@pytest.mark.parametrize("known", KNOWN_FAILURES, ids=lambda known: known.name)
def test_a_row_takes_its_examples_and_they_use_all_its_patterns(cli, known):
    is_cause = known.role not in ("harmless", "echo", "hint")
    used = set()
    for example in EXAMPLES[known.name]:
        used |= {mark for line in example.splitlines() for mark in matching_patterns(line)}
        for log in example, re.sub("(?m)^", WORKER, example):
            causes = cli.json("explain", "-", input=log)["causes"]
            assert [cause["name"] for cause in causes] == [known.name] * is_cause, log
            assert all(cause[key] for cause in causes for key in ("cause", "remedy", "command"))
    assert {*known.says, *sum(known.says_in.values(), [])} - used == set()  # noqa: RUF017


@pytest.mark.parametrize(
    ("second_host", "facts", "name"),
    [
        ("tray-1", {}, "no-multicast"),
        ("tray-1", {"unreachable": ("GPU-0",)}, "no-peer-access"),
        ("tray-2", {}, "no-common-fabric"),
        ("tray-2", {"nvlink_domain": "rack/1"}, "imex-channel"),
    ],
)
def test_fiars_own_reasons_as_it_words_them(cli, second_host, facts, name):
    topologies = [
        RankTopology(host, host, "1", GpuInfo(f"GPU-{rank}", "B200", (10, 0), False, **facts))
        for rank, host in enumerate(["tray-1", second_host])
    ]
    log = f"Error: backend 'mnnvl' is not usable: {why_no_multicast(topologies)}"
    assert [cause["name"] for cause in cli.json("explain", "-", input=log)["causes"]] == [name]
