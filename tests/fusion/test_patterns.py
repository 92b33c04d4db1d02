"""What the pass makes of each graph. The graph runs as the pass left it, with no code generated."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._inductor import compile_fx, config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes.post_grad import view_to_reshape

import fiar.fusion
from fiar import UsageError
from fiar.fusion import Report
from tests.fusion.models import (
    Block,
    assert_close,
    builtin,
    gemma,
    llama,
    normalise,
    operands,
    summed,
)


def up_to_code_generation(module, inputs):
    """Inductor's own decompositions and graph passes. test_compiled.py covers what follows them."""

    def inner(graph_module, inputs, is_inference=False, **options):
        view_to_reshape(graph_module)
        fake_mode = torch._guards.detect_fake_mode(inputs)
        with torch._inductor.virtualized.V.set_fake_mode(fake_mode):
            compile_fx._recursive_post_grad_passes(graph_module, is_inference)
        return torch._functorch.aot_autograd.make_boxed_func(graph_module)

    return compile_fx.compile_fx(module, inputs, inner_compile=inner)


def compiled_report(ar, function, *arguments, **options):
    """Checks the results against eager mode, and that fiar makes the calls that are reported."""
    with fiar.fusion.enable(ar) as fusion, torch.no_grad():
        expected = function(*(each.clone() for each in arguments))
        compiled = torch.compile(function, fullgraph=True, backend=up_to_code_generation, **options)
        with (
            mock.patch.object(ar, "all_reduce", wraps=ar.all_reduce) as lone,
            mock.patch.object(ar, "all_reduce_rmsnorm", wraps=ar.all_reduce_rmsnorm) as fused,
        ):
            assert_close(compiled(*arguments), expected)
    [report] = fusion.reports
    assert (fused.call_count, lone.call_count) == (report.fused, report.lone)
    return report


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("norm", [builtin, llama, gemma])
def test_each_form_is_fused(ar, norm, dtype, dynamic):
    x, residual, weight = operands(dtype=dtype)
    block = Block(norm, weight, eps=0.5)  # large enough to show in the result
    assert compiled_report(ar, block, x, residual, dynamic=dynamic) == Report(fused=1)


def in_place(x, residual, weight):
    own = x * 2
    dist.all_reduce(own)
    return llama(own + residual, weight)


def sum_is_the_residual(x, residual, weight):
    total = summed(x)
    return llama(total, weight), total + residual


def two_sums(x, residual, weight):
    return llama(summed(x) + summed(residual), weight)


def two_norms(x, residual, weight):
    added = summed(x) + residual
    return llama(added, weight), gemma(added, weight, 0.25)


def sum_used_again(x, residual, weight):
    total = summed(x)
    return llama(total + residual, weight), total * 2


def rows_used_again(x, residual, weight):
    rows = normalise(summed(x) + residual, 1e-5).to(x.dtype)
    return weight * rows, rows


def variance_used_again(x, residual, weight):
    wide = (summed(x) + residual).float()
    variance = wide.pow(2).mean(-1, keepdim=True)
    return weight * (wide * torch.rsqrt(variance + 1e-5)).to(x.dtype), variance.to(x.dtype)


def weight_from_the_residual(x, residual, weight):
    added = summed(x) + residual
    return llama(added, added[0] + weight)


def over_columns(x, residual, weight):
    wide = (summed(x) + residual).float()
    return (wide * torch.rsqrt(wide.pow(2).mean(0, keepdim=True) + 1e-5)).to(x.dtype) * weight


def collective_before_the_residual(x, residual, weight):
    total = summed(x)
    return llama(total + summed(residual, "max"), weight)


FUSED, LONE = Report(fused=1), Report(lone=1)
GRAPHS = {
    "no residual": (lambda x, r, w: builtin(summed(x), w), FUSED),
    "no weight": (lambda x, r, w: builtin(summed(x) + r, None), FUSED),
    "the default eps": (lambda x, r, w: builtin(summed(x) + r, w, None), FUSED),
    "an eps of zero": (lambda x, r, w: llama(summed(x) + r, w, 0), FUSED),
    "an fp32 weight": (lambda x, r, w: gemma(summed(x) + r, w.float() * 2), FUSED),
    "a view between": (
        lambda x, r, w: llama(summed(x.view(-1)).view(1, 5, 64) + r[None], w),
        FUSED,
    ),
    "narrower rows": (lambda x, r, w: llama(summed(x).view(10, 32), w[:32]), FUSED),
    "a late residual": (lambda x, r, w: llama(summed(x) + r.abs(), w), FUSED),
    "dist.all_reduce": (in_place, FUSED),
    "the sum as residual": (sum_is_the_residual, FUSED),
    "two sums": (two_sums, Report(fused=1, lone=1)),
    "two norms": (two_norms, FUSED),
    "a mask after it": (lambda x, r, w: builtin(summed(x) + r, None) * (w > 0), FUSED),
    "its input as its gain": (lambda x, r, w: builtin(h := summed(x[0]) + r[0], None) * h, LONE),
    "no norm": (lambda x, r, w: summed(x) + r, LONE),
    "the sum used again": (sum_used_again, LONE),
    "the rows used again": (rows_used_again, LONE),
    "the variance used again": (variance_used_again, LONE),
    "a weight from the residual": (weight_from_the_residual, LONE),
    "a norm over columns": (over_columns, LONE),
    "a norm over two axes": (lambda x, r, w: torch.rms_norm(summed(x), x.shape, r), LONE),
    "a broadcast residual": (lambda x, r, w: llama(summed(x) + r[0], w), LONE),
    "a scaled residual": (lambda x, r, w: llama(summed(x).add(r, alpha=2), w), LONE),
    "a wider residual": (lambda x, r, w: llama(summed(x) + r.float(), w), LONE),
    "a wider result": (lambda x, r, w: normalise(summed(x) + r, 1e-5) * w, LONE),
    "a sum added to itself": (lambda x, r, w: llama((t := summed(x)) + t, w), LONE),
    "a collective between": (collective_before_the_residual, Report(0, 1, ("not a sum",))),
    "a maximum": (lambda x, r, w: llama(summed(x, "max") + r, w), Report(left=("not a sum",))),
    "integers": (lambda x, r, w: summed(x.int()), Report(left=("dtype torch.int32",))),
    "a scalar": (lambda x, r, w: summed(x.sum()), Report(left=("no rows",))),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(ar, name):
    function, report = GRAPHS[name]
    assert compiled_report(ar, function, *operands()) == report


def test_another_group_is_left_alone(ar):
    other = dist.new_group([0])
    report = compiled_report(ar, lambda x, r, w: llama(summed(x, group=other), w), *operands())
    assert str(report) == "0 all-reduces fused with RMSNorm, 0 alone; 1 left: another group"


def test_a_pass_whose_allreduce_is_closed_steps_aside(ar):
    with fiar.AllReduce(ar.group, [fiar.Demand(64, 8)], device="cpu") as earlier:
        forgotten = fiar.fusion.enable(earlier)
    with forgotten:
        assert compiled_report(ar, lambda x, r, w: llama(summed(x), w), *operands()) == FUSED


def test_a_graph_that_needs_gradients_is_left_alone(ar):
    x, residual, weight = operands(dtype=torch.float32)
    block = Block(llama, weight, 1e-5)
    [expected] = torch.autograd.grad(block(x, residual)[0].sum(), block.weight)
    with fiar.fusion.enable(ar) as fusion:
        torch.compile(block, backend=up_to_code_generation)(x, residual)[0].sum().backward()
    assert fusion.reports == [Report(left=("the graph needs gradients",))]
    assert_close(block.weight.grad, expected)


class Versioned(CustomGraphPass):
    def __init__(self, version):
        self.version, self.graphs = version, []

    def __call__(self, graph):
        self.graphs.append(str(graph))

    def uuid(self):
        return self.version


def test_the_users_pass_runs_first_and_is_put_back(ar):
    with config.patch(post_grad_custom_post_pass=(own := Versioned(1))):
        assert compiled_report(ar, sum_is_the_residual, *operands()) == FUSED
        assert config.post_grad_custom_post_pass is own
    [graph] = own.graphs
    assert "_c10d_functional.all_reduce" in graph


def test_the_key_follows_the_object_and_the_users_pass(ar):
    with fiar.AllReduce(ar.group, [fiar.Demand(64, 8)], device="cpu") as other:
        choices = [(ar, None), (other, None), (ar, Versioned(1)), (ar, [Versioned(2)])]
        keys = [fiar.fusion.FusionPass(*each).uuid() for each in choices]
    assert len(set(keys)) == 4
    assert fiar.fusion.FusionPass(ar, lambda graph: None).uuid() is None


def test_passes_may_be_switched_off_in_any_order(ar):
    with config.patch(post_grad_custom_post_pass=None), torch.no_grad():
        first, second = fiar.fusion.enable(ar), fiar.fusion.enable(ar)
        first.disable()
        torch.compile(sum_is_the_residual, backend=up_to_code_generation)(*operands())
    assert (first.reports, second.reports) == ([], [FUSED])


def test_something_else_than_an_allreduce_is_refused(ar):
    with pytest.raises(UsageError, match=r"ar must be a fiar\.AllReduce"):
        fiar.fusion.enable(ar.group)
