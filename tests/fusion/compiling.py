"""Compiles with the pass, and compares with eager torch."""

from unittest import mock

import torch
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering

import fiar.fusion
from tests.fusion.models import assert_close


def without_the_cpp_compiler(module, inputs):
    """All of Inductor up to the source that it generates, whose build takes seconds a graph.

    What runs is the graph that it lowered. test_properties.py and test_compiled.py run the source.
    """

    def compile_to_module(lowering):
        lowering.codegen()
        raise Lowered(lowering.orig_gm)

    def inner(graph_module, inputs, **options):
        try:
            with mock.patch.object(GraphLowering, "compile_to_module", compile_to_module):
                compile_fx_inner(graph_module, inputs, **options)
        except Lowered as lowered:
            return torch._functorch.aot_autograd.make_boxed_func(lowered.args[0])

    return compile_fx(module, inputs, inner_compile=inner)


class Lowered(BaseException):
    """Not an Exception, which Inductor would wrap."""


def compiled_report(ar, function, *arguments, backend=without_the_cpp_compiler, **options):
    """Checks the results, and that fiar makes the calls that are reported, in the sum's dtype."""
    with torch.no_grad():
        expected = function(*(argument.clone() for argument in arguments))
        with (
            fiar.fusion.enable(ar) as fusion,
            mock.patch.object(ar, "all_reduce", wraps=ar.all_reduce) as lone,
            mock.patch.object(ar, "all_reduce_rmsnorm", wraps=ar.all_reduce_rmsnorm) as fused,
        ):
            compiled = torch.compile(function, fullgraph=True, backend=backend, **options)
            assert_close(compiled(*arguments), expected)
    [report] = fusion.reports
    assert (fused.call_count, lone.call_count) == (report.fused, report.lone)
    assert len(report.unfused) == report.lone
    assert all(call.args[0].dtype == arguments[0].dtype for call in fused.call_args_list)
    return report
