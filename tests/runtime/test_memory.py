"""What an engine's backends take from the KV cache, by the sizes that each one wins."""

import re
import weakref
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fiar.capacity import LAYOUTS, Demand, plan_workspace
from fiar.capacity.backend_order import served_bytes
from fiar.capacity.units import KIB, MIB
from fiar.runtime.routing_table import RoutingTable, bands_by_cutoff, bands_by_time
from fiar.runtime.selector import _patterns_of
from fiar.serving import opening

SIZES = [tokens * 16 * KIB for tokens in (1, 5, 21, 97, 446, 2048)]  # as timed at 8192


def plugin_options(**options):
    with mock.patch.object(opening, "AllReduce") as created:
        anything = mock.Mock()
        opening.open_allreduce(
            *[anything] * 4, backend="auto", fallback=abs, timeout_s=1, **options
        )
    return created.call_args.kwargs


def engine_table(bands, names, **options):
    own_patterns = plugin_options(**options)["own_patterns"]
    return RoutingTable("timing", bands, _patterns_of(names), own_patterns)


def allocations_mib(norm_winners, sum_winners, cutoff_bytes, **options):
    times = {
        name: {
            (pattern, size): 1 if winner == name else 2
            for pattern, winners in (("norm", norm_winners), ("sum", sum_winners))
            for size, winner in zip(SIZES, winners, strict=True)
        }
        for name in ("cuda", "mnnvl", "collective")
    }
    table = engine_table(bands_by_time(times, cutoff_bytes), ["cuda", "mnnvl"], **options)
    demands = [Demand(8192, cutoff_bytes // (2 * 8192))]
    return {
        name: plan_workspace(
            LAYOUTS[name](8), demands, cutoff_bytes=table.largest_input_bytes(name)
        ).allocation_bytes
        // MIB
        for name in table.winners()
    }


def split(small, count, large):
    return [small] * count + [large] * (len(SIZES) - count)


@pytest.mark.parametrize(
    ("winners", "cutoff_mib", "expected"),
    [
        (split("cuda", 6, ""), 32, {"cuda": 130}),
        (split("cuda", 3, "collective"), 32, {"cuda": 4}),
        (split("cuda", 4, "collective"), 32, {"cuda": 14}),
        (split("cuda", 3, "mnnvl"), 128, {"cuda": 18, "mnnvl": 770}),
        (split("mnnvl", 6, ""), 128, {"cuda": 18, "mnnvl": 770}),
        (split("mnnvl", 3, "cuda"), 128, {"cuda": 514, "mnnvl": 6}),
    ],
)
def test_each_backend_is_sized_for_what_it_wins(winners, cutoff_mib, expected):
    assert allocations_mib(winners, winners, cutoff_mib * MIB) == expected


def test_only_one_backend_is_held_at_full_size():
    assert allocations_mib(["cuda"] * 6, ["mnnvl"] * 6, 128 * MIB) == {"cuda": 130, "mnnvl": 770}


def test_a_pattern_that_the_engine_cannot_run_keeps_its_kernel_at_every_size():
    held = allocations_mib(["mnnvl"] * 6, ["mnnvl"] * 6, 128 * MIB, needed_patterns=["moe+norm"])
    assert held == {"cuda": 514, "mnnvl": 770}


@pytest.mark.parametrize(
    "cutoffs_mib",
    [{"mnnvl": 128, "cuda": 128, "trtllm": 8}, {"cuda": 1, "mnnvl": 64}, {"mnnvl": 2, "cuda": 1}],
)
def test_the_plan_sizes_a_profiles_backends_as_the_selector_does(cutoffs_mib):
    cutoffs = {name: size * MIB for name, size in cutoffs_mib.items()}
    table = engine_table(bands_by_cutoff(cutoffs | {"collective": 128 * MIB}), cutoffs)
    assert served_bytes(cutoffs) == {n: table.largest_input_bytes(n) for n in table.winners()}


def test_the_manuals_profile_is_taken_with_the_plugins_settings():
    page = (Path(__file__).parents[2] / "docs/operating.md").read_text()
    [command], options = re.findall(r"fiar bench .*--save-profile.*", page), plugin_options()
    assert ("--pdl" in command.split()) == options["pdl"] == options["release_early"]


@pytest.mark.parametrize("is_registered", [True, False])
def test_an_input_that_the_engine_maps_into_its_peers_is_never_freed(is_registered):
    custom = SimpleNamespace(disabled=False, should_custom_ar=lambda x: is_registered)
    fallback = plugin_options(graph_capture=nullcontext, custom_all_reduce=custom)["fallback"]
    with fallback.graph_capture(x := torch.zeros(1)):
        reference = weakref.ref(x)
    del x
    assert (reference() is not None) == is_registered
