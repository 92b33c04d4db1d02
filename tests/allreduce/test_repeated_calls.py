"""A known shape skips the making of its pattern. It must get the answers of a new one."""

import math
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import fiar
from tests.support.flashinfer_on_cpu import mnnvl_on_cpu, trtllm_on_cpu
from tests.support.ranks import run_threads

TOKENS, HIDDEN = 4, 64
SIZES = dict.fromkeys(("x", "residual", "out", "residual_out", "prefetch"), (TOKENS, HIDDEN))
SIZES["weight"] = (HIDDEN,)
STAND_INS = {"mnnvl": mnnvl_on_cpu, "trtllm": trtllm_on_cpu}


def plain(*size):
    return (torch.arange(math.prod(size)) % 7.0).view(size)


ODD_TENSORS = {
    "plain": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.t().contiguous().t(),
    "misaligned": lambda tensor: plain(tensor.numel() + 1)[1:].view_as(tensor),
    "negated": lambda tensor: tensor._neg_view(),
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
    "with grad": lambda tensor: tensor.requires_grad_(),
    "short": lambda tensor: tensor[:1],
    "fp64": lambda tensor: tensor.double(),
    "meta": lambda tensor: tensor.to("meta"),
    "sparse": lambda tensor: tensor.to_sparse(),
    "nested": lambda tensor: torch.nested.nested_tensor([tensor]),
    "fake": lambda tensor: FakeTensorMode().from_tensor(tensor),
    "an array": np.asarray,
    "a list": lambda tensor: tensor.tolist(),
    "absent": lambda tensor: None,
}
ODD_NUMBERS = 0, -1.0, 0.5, math.nan, math.inf, True, None, np.float32(0.5)


def changes(names):
    """By what they say, the changes to a call's arguments."""
    for name in names:
        for kind, make in ODD_TENSORS.items():
            yield f"{name} is {kind}", lambda given, n=name, make=make: {n: make(given[n])}
    for output in (name for name in names if name.endswith("out")):
        for name in names:
            yield f"{output} is {name}", lambda given, o=output, n=name: {o: given[n]}
            yield f"{output} overlaps {name}", partial(overlapping, output, name)
    for name in ("eps", "weight_bias") if "weight" in names else ():
        for number in ODD_NUMBERS:
            yield f"{name} is {number!r}", lambda given, n=name, number=number: {n: number}


def overlapping(output, name, given):
    memory = plain(TOKENS + 1, HIDDEN)
    return {name: memory[1] if name == "weight" else memory[1:], output: memory[:-1]}


def outcome(call, names, change):
    given = {name: plain(*SIZES[name]) for name in names}
    given |= change(given)
    try:
        results = call(**given)
    except fiar.UsageError as error:
        return str(error)
    written = [given[name] for name in ("out", "residual_out") if given.get(name) is not None]
    return [result.tolist() for result in results], [tensor._version > 0 for tensor in written]


def first_and_repeated(group, backend):
    first, repeated = {}, {}
    demand = fiar.Demand(HIDDEN, TOKENS, "float32")
    with fiar.AllReduce(group, demand, backend=backend, device="cpu") as ar:
        for call, names in (ar.all_reduce, ["x", "out"]), (ar.all_reduce_rmsnorm, list(SIZES)):
            for label, change in changes(names):
                ar._runner.calls.clear()
                first[call.__name__, label] = outcome(call, names, change)
                outcome(call, names, lambda given: {})
                repeated[call.__name__, label] = outcome(call, names, change)
    return first, repeated


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "backend", ["host", *(pytest.param(name, marks=pytest.mark.extended) for name in STAND_INS)]
)
def test_a_repeated_call_is_answered_as_the_first(backend):
    with STAND_INS.get(backend, nullcontext)():
        [(first, repeated), *_] = run_threads(1 + (backend != "host"), first_and_repeated, backend)
    assert repeated == first
    norms = {label: call for (name, label), call in first.items() if name == "all_reduce_rmsnorm"}
    for kind in "meta", "sparse", "nested":  # a hint that cannot be followed is dropped
        assert norms[f"prefetch is {kind}"] == norms["prefetch is absent"]
