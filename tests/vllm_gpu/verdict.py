"""Judges an engine with fiar against stock vLLM."""

from typing import NamedTuple

import numpy as np

from tests.vllm_gpu.stall import DEADLINE_S, GOOD_STEPS, LATE_RANK, STALL_S
from tests.vllm_gpu.trace import ALL_REDUCES, FIAR, GATHERS, GEMMS, NCCL, count_kernels

BACKEND = "cuda"
# As shares of a step's largest logit. FP8 turns a difference of one bf16 rounding into one of its
# own wherever a value lies near a boundary.
TOLERANCES = {"bf16": 8 * 2**-8, "fp8": 2 * 2**-4}
MIN_COMPARED_SHARE = 0.25  # in FP8, random weights tie at about one step in ten
MIN_ACCEPTED_SHARE = 0.7  # the drafter is the target, widened
SERVING_TIMEOUT_S = 240  # under vLLM's default of 300
MAX_WAIT_S = 300  # far more than all the requests take
STALL_MARGIN_S = 10  # past the deadline


class Check(NamedTuple):
    passed: bool
    text: str


def judge(case, stock, fiar):
    yield from check_answers(stock["answers"], fiar["answers"], TOLERANCES[case.weights])
    yield from check_calls(fiar["stats"], case)
    yield check_replays(stock["launches"], fiar["launches"])
    yield check_gathers(stock["launches"], fiar["launches"])
    yield from check_gemms(fiar["stats"], fiar["launches"], case)
    yield from check_health(*fiar["health"], fiar["launches"])
    if case.drafter_hidden:
        yield Check(
            fiar["accepted"] > MIN_ACCEPTED_SHARE * fiar["drafted"],
            f"drafts accepted: {fiar['accepted']} of {fiar['drafted']} "
            f"(stock: {stock['accepted']} of {stock['drafted']})",
        )
    if case.stalls:
        yield from check_stall(fiar["stall"])


def check_answers(stock, fiar, tolerance):
    """Each answer counts up to its first different token, after which the inputs differ."""
    lengths = [[len(answer["tokens"]) for answer in side] for side in (stock, fiar)]
    if lengths[0] != lengths[1]:
        yield Check(False, f"answer lengths: {lengths[1]} (stock: {lengths[0]})")
        return
    errors, margins = [], []
    for theirs, ours in zip(stock, fiar, strict=True):
        for step, (expected, token) in enumerate(
            zip(theirs["tokens"], ours["tokens"], strict=True)
        ):
            logits = np.array(theirs["logits"][step])
            largest = np.abs(logits).max()
            errors.append(np.abs(ours["logits"][step] - logits).max() / largest)
            if token != expected:
                margins.append((logits[expected] - logits[token]) / largest)
                break
    worst, steps = np.max(errors), sum(lengths[0])  # np.max keeps a NaN
    yield Check(worst <= tolerance, f"logits: off by {worst:.2%} at most (limit {tolerance:.2%})")
    ties = sum(margin <= tolerance for margin in margins)
    yield Check(
        ties == len(margins),
        f"tokens: {len(stock) - len(margins)} answers equal, {ties} part at a tie, "
        f"{len(margins) - ties} elsewhere",
    )
    yield Check(
        len(errors) >= MIN_COMPARED_SHARE * steps, f"steps compared: {len(errors)} of {steps}"
    )


def check_calls(stats, case):
    """The calls made in Python, which include each graph's capture."""
    backends = [str(rank["backend"]) for rank in stats]
    yield Check(backends == [BACKEND] * case.tp, f"backend by rank: {' '.join(backends)}")
    for hidden in case.hidden_sizes:
        calls = [call for call in stats[0]["calls"] if call["hidden"] == hidden]
        counts = {"{backend} {pattern} {route}".format(**call): call["count"] for call in calls}
        served = {call["pattern"] for call in calls if call["backend"] == BACKEND}
        missing = [f"; no {name} on {BACKEND}" for name in case.patterns if name not in served]
        yield Check(
            not missing, f"calls at hidden size {hidden}: {_listed(counts)}{''.join(missing)}"
        )


def check_replays(stock, fiar):
    """Stock's count shows that the trace does see all-reduces other than fiar's."""
    replayed, theirs = (count_kernels(ALL_REDUCES, side["replayed"]) for side in (fiar, stock))
    return Check(
        set(replayed) == {FIAR} and set(theirs) == {NCCL},
        f"all-reduce kernels in replayed graphs: {_listed(replayed)} (stock: {_listed(theirs)}); "
        f"outside graphs: {_listed(count_kernels(ALL_REDUCES, fiar['direct']))}",
    )


def check_gathers(stock, fiar):
    """These are the logits', of the target and of the drafter."""
    ours, theirs = (count_kernels(GATHERS, *side.values()) for side in (fiar, stock))
    return Check(
        set(ours) == {FIAR} and set(theirs) == {NCCL},
        f"all-gather kernels: {_listed(ours)} (stock: {_listed(theirs)})",
    )


def check_gemms(stats, launches, case):
    replayed = count_kernels(GEMMS, launches["replayed"])
    yield Check(case.weights in replayed, f"fiar's GEMM in replayed graphs: {_listed(replayed)}")
    for hidden in case.hidden_sizes:
        kinds = [kind for kind in stats[0]["linear_layers"] if str(hidden) in kind["kind"]]
        taken = sum(kind["layers"] for kind in kinds if kind["fiar_tokens"])
        total = sum(kind["layers"] for kind in kinds)
        yield Check(taken > 0, f"layers on fiar's GEMM at hidden size {hidden}: {taken} of {total}")


def check_health(before, after, launches):
    """What each worker counted while it served, against the first rank's trace."""
    if not all(after):
        yield Check(False, "health: a worker has no workspace")
        return

    def served(health, key):
        return sum(total[key] for total in health["traffic"] if total["backend"] == BACKEND)

    pairs = list(zip(before, after, strict=True))
    counted = [[served(b, key) - served(a, key) for key in ("replayed", "calls")] for a, b in pairs]
    replayed, direct = (
        sum(count_kernels(forms, launches[kind])[FIAR] for forms in (ALL_REDUCES, GATHERS))
        for kind in ("replayed", "direct")
    )
    traced = [replayed, replayed + direct]
    yield Check(
        all(counts == traced for counts in counted),
        f"calls counted by rank, replayed and in all: {counted} (traced: {traced})",
    )
    if not all(health["waited_s"] for health in after):
        yield Check(False, "waits: a worker counts none")
        return
    waited_s = np.array([np.subtract(b["waited_s"], a["waited_s"]) for a, b in pairs])
    yield Check(
        waited_s.min() >= 0 and 0 < waited_s.max() < MAX_WAIT_S,
        f"waits for each rank, over all ranks: {waited_s.sum(0).round(3).tolist()} s",
    )
    states = {(health["timeout_s"], health["missed_deadlines"]) for health in after}
    yield Check(states == {(SERVING_TIMEOUT_S, 0)}, f"deadline and misses: {sorted(states)}")


def check_stall(seen):
    if seen["stalled_s"] is None:
        yield Check(False, f"stall: no graph was replayed in its step (error: {seen['error']})")
        return
    parts = (
        f"rank {LATE_RANK} did not join",
        f"within {DEADLINE_S} s",
        f"(hosts: rank {LATE_RANK}: {seen['host']})",
        "restart the server",
    )
    error = seen["error"] or "none"
    yield Check(all(part in error for part in parts), f"stall: the error: {error}")
    for text, time_s, limit_s in (
        ("the log named the rank", seen["logged_s"], STALL_S),  # while it still slept
        ("generation raised", seen["raised_s"], DEADLINE_S + STALL_MARGIN_S),
    ):
        when = "never" if time_s is None else f"after {time_s:.1f} s"
        yield Check(
            time_s is not None and time_s < limit_s, f"stall: {text} {when} (limit {limit_s} s)"
        )
    good = seen["expected"][:GOOD_STEPS]
    yield Check(
        seen["tokens"] == good, f"stall: tokens that left: {seen['tokens']} (before it: {good})"
    )


def _listed(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.items()) or "none"
