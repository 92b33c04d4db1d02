"""The buffer-reuse protocol holds in every interleaving, and each deliberate break is caught."""

import pytest

from tests.kernels.protocol_model import Call, Protocol, Violation

pytestmark = pytest.mark.release

ONE, TWO = "oneshot", "twoshot"
# With one granule, two-shot leaves all ranks but one with nothing to own.
SMALL = (Call(ONE, 1), Call(ONE, 2), Call(TWO, 1), Call(TWO, 3))
BLOCKS = (Call(ONE, 1), Call(ONE, 2, blocks=2), Call(TWO, 1), Call(TWO, 3, blocks=2))
WIDE = (*BLOCKS, Call(ONE, 3), Call(TWO, 2, blocks=2), Call(TWO, 4), Call(TWO, 5, blocks=2))
# In a gather of one vector no data comes from most ranks, so only the tags hold the sender back.
HALVES = (Call("gather", 1), Call("gather with low bits", 2), Call(ONE, 1), Call(TWO, 2))
EMPTY = Call(ONE, 0)

each_fault = pytest.mark.parametrize("fault", [None, "timeouts", "absence"])


@each_fault
@pytest.mark.parametrize(
    ("ranks", "menu"),
    [
        pytest.param(2, BLOCKS, id="2 ranks"),
        pytest.param(2, HALVES, id="2 ranks, with gathers"),
        pytest.param(3, HALVES, id="3 ranks, with gathers"),
        pytest.param(3, SMALL, id="3 ranks"),
        pytest.param(2, WIDE, id="2 ranks, more shapes"),
        pytest.param(3, BLOCKS, id="3 ranks of 2 blocks"),
    ],
)
def test_no_wrong_result_no_deadlock_and_no_wrong_blame(ranks, menu, fault):
    assert Protocol(ranks, menu, fault).verify() > 100


@pytest.mark.parametrize("fault", [None, "timeouts", "absence", "mismatch"])
@pytest.mark.parametrize(("ranks", "menu"), [(2, BLOCKS), (3, SMALL[1:3])])
def test_it_all_holds_when_any_rank_may_send_from_a_gemm(ranks, menu, fault):
    assert Protocol(ranks, menu, fault, gemms=True).verify() > Protocol(ranks, menu, fault).verify()


def test_sending_again_after_the_gemm_is_caught():
    with pytest.raises(Violation, match="wrong result"):
        Protocol(2, SMALL, None, "sends again after its GEMM", gemms=True).verify()


@pytest.mark.parametrize(("ranks", "menu"), [(2, BLOCKS), (2, HALVES), (3, SMALL[:3])])
def test_every_rank_fails_in_the_first_call_that_differs(ranks, menu):
    assert Protocol(ranks, menu, "mismatch").verify() > 100


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("flaw", "menu", "fault", "symptom"),
    [
        ("does not wait for its echo", SMALL[:2], None, "wrong result"),
        ("flips on zero tokens", (Call(ONE, 1), EMPTY), None, "wrong result"),
        ("pushes after a timeout", SMALL[:1], "timeouts", "wrong result"),
        ("has one buffer", SMALL, None, "wrong result"),
        ("never clears", SMALL, None, "wrong result"),
        ("tests one word", SMALL, None, "wrong result"),
        ("advances only its own epoch", BLOCKS, None, "wrong result"),
        ("puts sums over inputs", SMALL, None, "wrong result"),
        ("a rank that owns nothing does not wait", SMALL, None, "wrong result"),
        ("receives before it relays", SMALL, None, "deadlock"),
        ("has no tags", HALVES[:1], None, "wrong result"),
        ("does not wait for low bits", HALVES, None, "wrong result"),
        ("has no tags", SMALL[:2], "mismatch", "wrong result"),
        ("compares tags only after the data", SMALL[::2], "mismatch", "deadlock"),
    ],
)
def test_a_broken_protocol_is_caught(ranks, flaw, menu, fault, symptom):
    with pytest.raises(Violation, match=symptom):
        Protocol(ranks, menu, fault, flaw).verify()


def test_blaming_a_two_shot_owner_for_a_third_ranks_absence_is_caught():
    with pytest.raises(Violation, match="wrong blame"):
        Protocol(3, SMALL, "absence", "blames the rank it waits for").verify()
