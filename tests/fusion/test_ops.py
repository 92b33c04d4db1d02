"""The operators, and AllReduce's methods as torch.compile traces them."""

import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fiar
from fiar.quant import MXFP8, FP8Group, Quantised
from tests.fusion.models import operands


def traced(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def quantised(ar, x, weight, **options):
    return ar.all_reduce_rmsnorm_quant(x, weight, MXFP8(), **options)


@pytest.mark.parametrize("form", ["sum", "fused", "no residual", "strided"])
def test_opcheck(ar, form):
    x, residual, weight = operands()
    ops = torch.ops.fiar
    fused = ops.all_reduce_rmsnorm.default
    operator, *arguments = {
        "sum": (ops.all_reduce.default, x),
        "fused": (fused, x, weight, residual, 1e-6, 1.0),
        "no residual": (fused, x[None], weight, None, 1e-6, 0.0),
        "strided": (fused, x.T.contiguous().T, weight, residual, 1e-6, 0.0),
    }[form]
    results = torch.library.opcheck(operator, (*arguments, ar.name))
    assert set(results.values()) == {"SUCCESS"}


def test_eager_calls_do_not_pass_through_the_dispatcher(ar):
    class Forbid(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert operator.namespace != "fiar"
            return operator(*args, **(kwargs or {}))

    x, residual, weight = operands()
    with Forbid():
        ar.all_reduce_rmsnorm(ar.all_reduce(x), weight, residual)
        with pytest.raises(AssertionError):
            torch.ops.fiar.all_reduce(x, ar.name)


def test_outputs_may_be_the_inputs(ar):
    def step(x, residual, weight):
        ar.all_reduce(x, out=x)
        ar.all_reduce_rmsnorm(x, weight, residual, 0.5, 1, out=x, residual_out=residual)

    eager, compiled = operands(), operands()
    compiled[2].requires_grad_()  # as a module's weight does
    step(*eager)
    traced(step, fullgraph=True)(*compiled)
    assert all(map(torch.equal, eager, compiled))
    assert not torch.equal(eager[0], operands()[0])


def test_unused_and_repeated_calls_are_all_made(ar):
    def calls(x):
        ar.all_reduce(x)
        return ar.all_reduce(x) + ar.all_reduce(x)

    before = sum(ar.stats().values())
    traced(calls, fullgraph=True)(operands()[0])
    assert sum(ar.stats().values()) == before + 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ar, x, w: ar.all_reduce(x, out=x.float()), "out has dtype"),
        (lambda ar, x, w: ar.all_reduce(x.int()), "x has dtype"),
        (lambda ar, x, w: ar.all_reduce(x * w), "x requires grad"),
        (lambda ar, x, w: ar.all_reduce_rmsnorm(x, w[1:]), "weight has shape"),
        (lambda ar, x, w: ar.all_reduce_rmsnorm(x, w, out=x, residual_out=x), "overlap"),
        (lambda ar, x, w: ar.all_reduce_rmsnorm(x, w, x * w), "residual requires grad"),
    ],
)
def test_bad_arguments_are_named(ar, call, message):
    x, _, weight = operands()
    ar.all_reduce_rmsnorm(x, weight, ar.all_reduce(x))  # a later call of a shape takes a shortcut
    for function in call, traced(call):
        with pytest.raises(fiar.UsageError, match=message):
            function(ar, x, weight.requires_grad_())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ar, x, w: ar.all_reduce_rmsnorm(x[1:], w, out=x[1:], residual_out=x[:4]), "overl"),
        (lambda ar, x, w: quantised(ar, x, w, out=Quantised(None, None, x, x[:])), "overlap"),
        (lambda ar, x, w: quantised(ar, x, w, residual=x * w), "refuse_gradients"),
        (lambda ar, x, w: ar.all_reduce(x, out=x * w), "refuse_gradients"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused_as_it_is_traced(ar, call, message):
    """With fullgraph=True, Dynamo turns any error into its own, and quotes the source."""
    x, _, weight = operands()
    with pytest.raises(torch._dynamo.exc.Unsupported, match=message):
        traced(call, fullgraph=True)(ar, x, weight.requires_grad_())


def test_outputs_may_be_parts_of_one_buffer_at_any_token_count(ar):
    def step(x, weight):
        buffer = x.new_empty(len(x), 128)
        ar.all_reduce_rmsnorm(x, weight, out=buffer[:, :64], residual_out=buffer[:, 64:])
        return buffer

    compiled = traced(step, fullgraph=True, dynamic=True)
    for tokens in 3, 5:
        x, _, weight = operands(tokens)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert torch.equal(compiled(x, weight), step(x, weight))


def test_packed_scales_of_one_word_can_be_dequantised(ar):
    x, _, weight = operands(tokens=1, hidden=512)
    quantiser = FP8Group(128, power_of_two=True, layout="packed")
    result = ar.all_reduce_rmsnorm_quant(x, weight, quantiser, keep_norm=True)
    restored = quantiser.dequantise(result.values, result.scales)
    torch.testing.assert_close(restored, result.norm.float(), rtol=1 / 16, atol=1e-3)


def test_a_graph_that_outlives_its_object_says_so(ar):
    other = fiar.AllReduce(ar.group, [fiar.Demand(64, 8)], device="cpu")
    name = other.name
    other.close()
    with pytest.raises(fiar.UsageError, match="closed"):
        torch.ops.fiar.all_reduce(operands()[0], name)
    del other
    gc.collect()
    with pytest.raises(fiar.UsageError, match="Keep the object"):
        torch.ops.fiar.all_reduce(operands()[0], name)
