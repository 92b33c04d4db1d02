"""What the pass makes of each graph, and why."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch._inductor import config
from torch._inductor.codecache import FxGraphHashDetails
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V
from torch.distributed.tensor import DTensor, Partial
from torch.fx.experimental.proxy_tensor import make_fx

import fiar.eager
import fiar.fusion
from fiar import UsageError
from fiar.fusion import Report
from fiar.fusion.rewrite import rewrite
from tests.fusion.compiling import compiled_report, without_the_cpp_compiler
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


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.bfloat16, True), (torch.float32, False)])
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


def eps_after_the_root(x, residual, weight):
    wide = (summed(x) + residual).float()
    return (wide / (wide.pow(2).mean(-1, keepdim=True).sqrt() + 0.5)).to(x.dtype) * weight


def other_rows_divided(x, residual, weight):
    wide = (summed(x) + residual).float()
    return (x * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.5)).to(x.dtype) * weight


def sum_of_squares(x, residual, weight):
    wide = (summed(x) + residual).float()
    return (wide * torch.rsqrt(wide.pow(2).sum(-1, keepdim=True) / 32)).to(x.dtype) * weight


def root_over_the_rows(x, residual, weight):
    wide = (summed(x) + residual).float()
    return (wide.pow(2).mean(-1, keepdim=True).sqrt() / wide).to(x.dtype) * weight


def residual_used_before_the_weight(x, residual, weight):
    added = summed(x) + residual
    return added * 2, llama(added, weight.abs())


def residual_overwritten(x, residual, weight):
    added = summed(x) + residual
    residual[0] = 7
    return llama(added, weight)


def in_own_dtype(rows):
    return rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + 0.5)


FUSED = Report(fused=1)
FUSIBLE = {
    "no residual": lambda x, r, w: builtin(summed(x), w),
    "no weight": lambda x, r, w: builtin(summed(x) + r, None),
    "the default eps": lambda x, r, w: builtin(summed(x) + r, w, None),
    "an eps of zero": lambda x, r, w: llama(summed(x) + r, w, 0),
    "an fp32 weight": lambda x, r, w: gemma(summed(x) + r, w.float() * 2),
    "an fp32 weight after the cast": lambda x, r, w: llama(summed(x) + r, w.float() / 3).to(
        x.dtype
    ),
    "a view between": lambda x, r, w: llama(summed(x).view(1, 5, 64) + r[None], w),
    "the residual updated in place": lambda x, r, w: llama(r.add_(summed(x)), w),
    "a late residual": lambda x, r, w: llama(summed(x) + r.abs(), w),
    "a late weight": residual_used_before_the_weight,
    "a broadcast residual": lambda x, r, w: llama(summed(x) + r[0], w),
    "dist.all_reduce": in_place,
    "the sum as residual": sum_is_the_residual,
    "two norms": two_norms,
    "the rows used again": rows_used_again,
    "a mask after it": lambda x, r, w: builtin(summed(x) + r, None) * (w > 0),
}
UNFUSIBLE = {
    "no norm": (lambda x, r, w: (summed(x) + r).sigmoid(), "reaches aten.sigmoid, and no RMSNorm"),
    "the last sum": (lambda x, r, w: summed(x) + r, "reaches the graph's output"),
    "LayerNorm": (lambda x, r, w: torch.layer_norm(summed(x) + r, [64], w), "aten.var_mean"),
    "a scaled sum": (lambda x, r, w: llama(summed(x) * 0.25 + r, w), "reaches aten.mul"),
    "a scaled residual": (lambda x, r, w: llama(summed(x).add(r, alpha=2), w), "reaches aten.add"),
    "the sum used again": (sum_used_again, "aten.mul also uses the sum"),
    "the variance used again": (variance_used_again, "inside the norm is used elsewhere"),
    "its input as its gain": (
        lambda x, r, w: builtin(h := summed(x[0]) + r[0], None) * h,
        "depends on the sum",
    ),
    "a weight from the residual": (weight_from_the_residual, "depends on the sum"),
    "a sum added to itself": (lambda x, r, w: llama((t := summed(x)) + t, w), "depends on the sum"),
    "a norm over columns": (over_columns, "not over the last axis"),
    "a norm over two axes": (lambda x, r, w: torch.rms_norm(summed(x), x.shape, r), "last axis"),
    "eps after the root": (eps_after_the_root, "aten.add where fiar's has the division"),
    "other rows divided": (other_rows_divided, "divides other values than it squares"),
    "half of the row": (sum_of_squares, "where fiar's has a division by the hidden size"),
    "the root over the rows": (root_over_the_rows, "aten.div where fiar's has the division"),
    "narrower rows": (lambda x, r, w: llama(summed(x).view(10, 32), w[:32]), "not as wide"),
    "a residual that is written to": (residual_overwritten, "also writes to the residual"),
    "squares in float16": (lambda x, r, w: in_own_dtype(summed(x.half())), "may overflow"),
    "a wider result": (
        lambda x, r, w: normalise(summed(x) + r, 1e-5) * w,
        "the sum is torch.bfloat16, and the norm gives torch.float32",
    ),
    "a norm in fp64": (
        lambda x, r, w: builtin(summed(x.float()).double(), w.double()),
        "the norm gives torch.float64",
    ),
    "a sum that is narrowed": (
        lambda x, r, w: llama(summed(x.float() / 3).to(r.dtype) + r, w),
        "the sum is torch.float32, and goes through torch.bfloat16",
    ),
    "a transposed residual": (
        lambda x, r, w: llama(r.t().contiguous().t() + summed(x), w),
        "not contiguous",
    ),
}
LEFT = {
    "not a sum": lambda x, r, w: llama(summed(x, "max") + r, w),
    "dtype torch.int32": lambda x, r, w: summed(x.int()),
    "no rows": lambda x, r, w: summed(x.sum()),
}


@pytest.mark.parametrize("name", FUSIBLE)
def test_fused(ar, name):
    assert compiled_report(ar, FUSIBLE[name], *operands()) == FUSED


@pytest.mark.parametrize("name", UNFUSIBLE)
def test_moved_alone_with_the_reason_and_the_line(ar, name):
    function, expected = UNFUSIBLE[name]
    report = compiled_report(ar, function, *operands())
    assert report == Report(lone=1)
    assert expected in report.unfused[0]
    assert re.search(r" \((test_patterns|models)\.py:\d+\)$", report.unfused[0])


@pytest.mark.parametrize("reason", LEFT)
def test_left_with_the_reason(ar, reason):
    assert compiled_report(ar, LEFT[reason], *operands()) == Report(left=(reason,))


def test_of_two_sums_the_later_is_fused(ar):
    assert compiled_report(ar, two_sums, *operands()) == Report(fused=1, lone=1)


def test_no_collective_is_overtaken(ar):
    assert re.fullmatch(
        r"0 all-reduces fused with RMSNorm, 1 alone; 1 unfused: the residual or the norm's weight "
        r"waits for _c10d_functional.all_reduce, after the sum \(.*\); 1 left: not a sum",
        str(compiled_report(ar, collective_before_the_residual, *operands())),
    )


def test_no_weight_is_read_before_it_is_written(ar):
    """Only such things as FSDP leave a mutation in a graph, so this one is traced as it is."""

    def model(x, residual, weight):
        added = summed(x) + residual
        weight.mul_(2)
        return llama(added, weight)

    graph = make_fx(model, tracing_mode="fake")(*operands(dtype=torch.float32)).graph
    with V.set_fake_mode(next(iter(graph.nodes)).meta["val"].fake_mode):
        [reason] = rewrite(graph, ar, prefetch=False).unfused
    assert "aten.mul_" in reason


def test_the_pass_and_the_eager_redirection_may_both_be_on(ar):
    with fiar.eager.enable(ar) as redirection:
        before = ar.stats()["oneshot"]
        assert compiled_report(ar, in_place, *operands()) == FUSED
    assert (ar.stats()["oneshot"] - before, redirection.left) == (2, {})  # eager, then compiled


def test_a_dtensor_is_refused_by_name_under_compile(ar):
    mesh = dist.DeviceMesh.from_group(ar.group, "cpu")
    partial = DTensor.from_local(operands()[0], mesh, [Partial()])
    with pytest.raises(UsageError, match=r"^x is a DTensor"):
        torch.compile(ar.all_reduce, backend="aot_eager")(partial)


def test_another_group_is_left_alone(ar):
    other = dist.new_group([0])
    report = compiled_report(ar, lambda x, r, w: llama(summed(x, group=other), w), *operands())
    assert str(report) == "0 all-reduces fused with RMSNorm, 0 alone; 1 left: another group"


def test_a_pass_whose_allreduce_is_closed_steps_aside(ar):
    with fiar.AllReduce(ar.group, [fiar.Demand(64, 8)], device="cpu") as earlier:
        forgotten = fiar.fusion.enable(earlier)
    with forgotten:
        assert compiled_report(ar, lambda x, r, w: llama(summed(x), w), *operands()) == FUSED


def test_a_graph_that_needs_gradients_is_not_rewritten(ar):
    x, residual, weight = operands(dtype=torch.float32)
    block = Block(llama, weight, 1e-5)
    [expected] = torch.autograd.grad(block(x, residual)[0].sum(), block.weight)
    before = ar.stats()["oneshot"]
    with fiar.fusion.enable(ar) as fusion:
        torch.compile(block, backend=without_the_cpp_compiler)(x, residual)[0].sum().backward()
    assert ar.stats()["oneshot"] == before + 1  # as on a rank under no_grad
    assert fusion.reports == [Report(left=("the graph needs gradients",))]
    assert_close(block.weight.grad, expected)


class Versioned(CustomGraphPass):
    def __init__(self, version):
        self.version, self.graphs = version, []

    def __call__(self, graph):
        self.graphs.append(str(graph))

    def uuid(self):
        return self.version


def test_the_users_pass_runs_first(ar):
    with config.patch(post_grad_custom_post_pass=(own := Versioned(1))):
        assert compiled_report(ar, sum_is_the_residual, *operands()) == FUSED
    [graph] = own.graphs
    assert "_c10d_functional.all_reduce" in graph


def test_the_key_follows_what_the_pass_does(ar):
    def key():
        return FxGraphHashDetails(None, [], {}, []).custom_backend_passes

    keys = [key()]
    with fiar.AllReduce(dist.new_group([0]), [fiar.Demand(64, 8)], device="cpu") as other:
        for chosen, prefetch in (ar, False), (ar, True), (other, False):
            with fiar.fusion.enable(chosen, prefetch=prefetch):
                keys.append(key())
    assert len(set(keys)) == 4


def test_passes_may_be_switched_off_in_any_order(ar):
    first, second = fiar.fusion.enable(ar), fiar.fusion.enable(ar)
    first.disable()
    compiled = torch.compile(sum_is_the_residual, backend=without_the_cpp_compiler)
    with second:
        expected = compiled(*operands())
    before = ar.stats()
    assert_close(compiled(*operands()), expected)  # with torch's sum
    assert (first.reports, second.reports, ar.stats()) == ([], [FUSED], before)


def test_the_pass_is_on_in_every_thread(ar):
    compiled = torch.compile(sum_is_the_residual, backend=without_the_cpp_compiler)
    with fiar.fusion.enable(ar) as fusion, ThreadPoolExecutor() as pool:
        pool.submit(compiled, *operands()).result()
    assert fusion.reports == [FUSED]


def test_the_pass_may_be_an_option_of_one_model(ar):
    with fiar.fusion.FusionPass(ar) as fusion:
        model = lambda x, r, w: builtin(summed(x) + r, w)  # noqa: E731
        torch.compile(model, options={"post_grad_custom_post_pass": fusion})(*operands())
    assert fusion.reports == [FUSED]


def test_a_sum_outside_the_graph_runs_on_fiar_and_says_so_once(ar, caplog):
    x, _, weight = operands()
    norm = torch.compile(llama, backend=without_the_cpp_compiler)  # all that nano-vllm compiles
    before = ar.stats()["oneshot"]
    with fiar.fusion.enable(ar):
        for _ in range(2):
            dist.all_reduce(x)
            norm(x, weight)
    assert ar.stats()["oneshot"] == before + 2
    assert caplog.text.count("made the sum and did not fuse it") == 1


def test_something_else_than_an_allreduce_is_refused(ar):
    with pytest.raises(UsageError, match=r"ar must be a fiar\.AllReduce"):
        fiar.fusion.enable(ar.group)
