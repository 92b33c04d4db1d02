"""Closed forms against their definitions, and what plans and routes promise."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fiar import Demand, UsageError
from fiar.capacity import (
    LAYOUTS,
    MAX_CHUNKS,
    Capacity,
    CudaLayout,
    MnnvlLayout,
    Router,
    TrtllmLayout,
    dtype_name,
    parse_bytes,
    plan_workspace,
)

MIB = 1 << 20
seeded = settings(derandomize=True, deadline=None, database=None)

layouts = st.sampled_from(list(LAYOUTS.values())).flatmap(
    lambda kind: st.sampled_from([n for n in (2, 3, 4, 8, 12, 16) if n in kind.world_sizes]).map(
        kind
    )
)
hidden_sizes = st.integers(1, 16384)
demands = st.lists(st.builds(Demand, hidden_sizes, st.integers(1, 2048)), min_size=1, max_size=4)
capacities = st.builds(Capacity, layouts, st.integers(0, 1 << 18).map(lambda n: 32 * n))


@seeded
@given(capacities, hidden_sizes, st.sampled_from(["oneshot", "twoshot"]))
def test_the_last_count_that_fits_is_the_last_whose_bytes_do(capacity, hidden, strategy):
    layout, fitting = capacity.layout, capacity.tokens(strategy, hidden, "bf16")
    row_bytes = layout.row_bytes(hidden, "bf16")
    assert layout.required_bytes(strategy, max(fitting.stop, 1), row_bytes) > capacity.buffer_bytes
    if fitting:
        assert layout.required_bytes(strategy, fitting[-1], row_bytes) <= capacity.buffer_bytes


@seeded
@given(layouts, demands)
def test_a_plan_gives_every_declared_call_its_preferred_strategy(layout, declared):
    plan = plan_workspace(layout, declared)
    assert plan == plan_workspace(layout, declared[::-1])
    for demand in declared:
        assert plan.capacity.usable_tokens(demand.hidden, "bf16") >= demand.max_tokens
        auto = plan.capacity.auto_tokens(demand.hidden, "bf16")
        first = layout.world_size + 1 if layout.backend == "trtllm" else 1  # two-shot's minimum
        assert all(any(n in span for span in auto) for n in range(first, demand.max_tokens + 1))


@seeded
@given(layouts, demands, st.integers(1, 64 * MIB))
def test_a_cap_is_kept_and_used_up(layout, declared, cap_bytes):
    if cap_bytes < layout.allocation_bytes(1):
        with pytest.raises(UsageError, match="max_workspace_bytes"):
            plan_workspace(layout, declared, cap_bytes)
        return
    plan = plan_workspace(layout, declared, cap_bytes)
    assert plan.allocation_bytes <= cap_bytes
    assert plan.buffer_bytes >= plan.request_bytes
    if plan.capped:
        assert layout.allocation_bytes(plan.buffer_bytes + 1) > cap_bytes


@seeded
@given(capacities, hidden_sizes, st.integers(1, 3000))
def test_a_route_covers_each_row_once_with_launches_that_fit(capacity, hidden, tokens):
    route = Router(capacity).route(tokens, hidden, "bf16")
    usable = capacity.usable_tokens(hidden, "bf16")
    assert (route.backend == "collective") == (tokens > MAX_CHUNKS * usable)
    assume(route.launches)
    assert route.chunks == -(-tokens // usable)
    assert [row for rows, _ in route.launches for row in range(tokens)[rows]] == [*range(tokens)]
    for rows, strategy in route.launches:
        assert rows.stop - rows.start in capacity.tokens(strategy, hidden, "bf16")


@seeded
@given(capacities, st.integers(2000, 16384))
def test_spans_agree_with_the_route_of_each_count(capacity, hidden):
    router = Router(capacity, cutoff_bytes=4 * MIB)
    spanned = [route.kind for span, route in router.spans(hidden, "bf16", 300) for _ in span]
    assert spanned == [router.route(tokens, hidden, "bf16").kind for tokens in range(1, 301)]


def test_a_wider_drafter_on_trtllm():
    router = Router(Capacity(TrtllmLayout(2), 8192 * 2048 * 2 * 2))
    assert router.route(6553, 2560, "bf16").chunks == 1
    assert router.route(6554, 2560, "bf16").chunks == 2
    assert router.route(1, 2560, "fp32").backend == "collective"


def test_a_strategy_forced_past_its_buffer_gives_way():
    size_bytes = plan_workspace(MnnvlLayout(8), [Demand(6144, 42)]).buffer_bytes
    router = Router(Capacity(MnnvlLayout(8), size_bytes, oneshot_limit_bytes=1 << 30))
    assert router.route(14, 6144, "bf16").strategy == "oneshot"
    assert router.route(15, 6144, "bf16").strategy == "twoshot"


def test_a_misaligned_buffer_never_gets_two_shot():
    router = Router(Capacity(MnnvlLayout(8), 2_096_464))
    routes = [router.route(tokens, 7168, "bf16") for tokens in range(1, 200)]
    assert {strategy for route in routes for _, strategy in route.launches} == {"oneshot"}


def test_the_cutoff_bounds_both_routes_and_the_plan():
    plan = plan_workspace(MnnvlLayout(8), [Demand(8192, 10**9)])
    assert plan.request_bytes == 256 * MIB
    assert Router(plan.capacity).route(8192, 8192, "bf16").kind == "twoshot"
    assert "cutoff" in Router(plan.capacity).route(8193, 8192, "bf16").reason


@pytest.mark.parametrize(("strategy", "tokens"), [("oneshot", 7), ("twoshot", 56), ("twoshot", 10)])
def test_fiars_buffers_take_at_most_two_thirds_of_flashinfers(strategy, tokens):
    own, theirs = (
        layout.buffers * layout.required_bytes(strategy, tokens, 7168 * 2)
        for layout in (CudaLayout(8), MnnvlLayout(8))
    )
    assert 3 * own <= 2 * theirs


@pytest.mark.parametrize(
    "size", [2097152, 2.0 * MIB, "2,097,152", "2MiB", " 2 mib", "2048k", "2MB"]
)
def test_spellings_of_a_size(size):
    assert parse_bytes(size) == 2 * MIB


def test_a_fractional_size_is_an_integer():
    assert repr(parse_bytes("0.5MiB")) == "524288"


@pytest.mark.parametrize("size", [0, -1, "", "MiB", "2,5MiB", "698.368", "1e9", True, "9" * 5000])
def test_nonsense_sizes(size):
    with pytest.raises(UsageError, match="cap"):
        parse_bytes(size, "cap")


def test_spellings_of_a_dtype():
    assert {dtype_name(name) for name in ("bf16", "BF16", "torch.bfloat16")} == {"bfloat16"}
    assert dtype_name("half") == "float16"


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((0, 1), "hidden"),
        ((1.5, 1), "hidden"),
        ((8, True), "max_tokens"),
        ((8, 1, "int8"), "dtype"),
    ],
)
def test_bad_demands(arguments, name):
    with pytest.raises(UsageError, match=name):
        Demand(*arguments)
