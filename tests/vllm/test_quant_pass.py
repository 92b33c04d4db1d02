"""vLLM's quantisers after an all-reduce and a norm, through torch.compile and vLLM's passes."""

from unittest.mock import Mock

import pytest
import torch

from fiar import quant
from tests.support.quantised import FP8
from tests.vllm import calls
from tests.vllm.calls import ON

pytestmark = pytest.mark.since((0, 35))

HIDDEN = 512
SETTINGS = {"hidden": HIDDEN, "tp": 2}
ENV = ON | {"FIAR_BACKEND": "host"}


def stand_in_for_vllms_kernels():
    """fiar's references, which tests/vllm_gpu/test_quantisers.py holds against the real ones."""

    def write(quantiser, x, *outputs):
        for output, result in zip(outputs, quantiser.reference(x), strict=True):
            output.copy_(result.view(output.dtype) if result.dtype != output.dtype else result)

    kernels = {
        "static_scaled_fp8_quant": lambda out, x, scale, group_shape=None: write(
            quant.FP8Static(scale), x, out
        ),
        "dynamic_per_token_scaled_fp8_quant": lambda out, x, scales, bound: write(
            quant.FP8PerToken(), x, out, scales
        ),
        "per_token_group_fp8_quant": lambda x, out, scales, size, *rest: write(
            quant.FP8Group(size, rest[3]), x, out, scales
        ),
        "per_token_group_fp8_quant_packed": lambda x, out, scales, size, *rest: write(
            quant.FP8Group(size, True, "packed"), x, out, scales
        ),
        "scaled_fp4_quant.out": lambda x, scale, is_swizzled, *, output, output_scale: write(
            quant.NVFP4(scale), x, output, output_scale
        ),
    }
    library = torch.library.Library("_C", "IMPL")
    for name, kernel in kernels.items():
        library.impl(name, kernel, "CPU")
    return library


def quantisers():
    """By name: the pattern that fiar must count, and a function of the norm and a scale."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils import fp8_utils, mxfp8_utils
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    fp8_utils.current_platform.is_cuda_alike = lambda: True  # or it would take Triton's kernel
    mxfp8_utils._flashinfer_mxfp8_quantize = lambda: None  # as before Blackwell

    def layer(method, shape, static=False, **options):
        options = {"use_ue8m0": False, "compile_native": False} | options
        forward = getattr(QuantFP8(static, shape, **options), method)
        return lambda x, scale: forward(x, scale)[:1] if static else forward(x)

    def packed(x, scale):
        return fp8_utils.per_token_group_quant_fp8_packed_for_deepgemm(x, 128, use_ue8m0=True)

    found = {}
    for kind in "cuda", "native":
        method, columns = f"forward_{kind}", {"column_major_scales": True}
        static = layer(method, GroupShape.PER_TENSOR, static=True)
        token = layer(method, GroupShape.PER_TOKEN)
        group = layer(method, GroupShape(1, 128))
        found |= {
            f"{kind} token": ("fp8-token", token),
            f"{kind} rows": ("fp8-group", group),
            f"{kind} columns": ("fp8-group", layer(method, GroupShape(1, 128), **columns)),
            f"{kind} powers": ("fp8-group", layer(method, GroupShape(1, 64), use_ue8m0=True)),
            f"{kind} static, kept": ("norm+fp8", lambda x, s, f=static: (*f(x, s), x + 1)),
            f"{kind} twice": ("fp8-token", lambda x, s, f=token: (*f(x, s), *f(x, s))),
            f"{kind} two formats": (
                "norm+fp8-token",
                lambda x, s, f=token, g=group: (*f(x, s), *g(x, s)),
            ),
            f"{kind} halves": ("norm", lambda x, s, f=token: f(x.view(-1, HIDDEN // 2), s)),
            f"{kind} doubled": ("norm", lambda x, s, f=token: f(x * 2, s)),
            f"{kind} own scale": ("norm", lambda x, s, f=static: f(x, x.float().amax().view(1))),
        }
    bounded = QuantFP8(False, GroupShape.PER_TOKEN, compile_native=False)
    tma = layer("forward_cuda", GroupShape(1, 128), tma_aligned_scales=True, **columns)
    return found | {
        "tma": ("fp8-group", tma),
        "packed": ("fp8-group", packed),
        "mxfp8": ("mxfp8", lambda x, s: mxfp8_utils.mxfp8_e4m3_quantize(x)),
        "mxfp8 swizzled": ("mxfp8", lambda x, s: mxfp8_utils.mxfp8_e4m3_quantize(x, True)),
        "nvfp4, kept": ("norm+nvfp4", lambda x, s: (*_custom_ops.scaled_fp4_quant(x, s), x + 1)),
        "cuda bounded": ("norm", lambda x, s: bounded.forward_cuda(x, None, s)),
        "native bounded": ("norm", lambda x, s: bounded.forward_native(x, None, s)),
        "another floor": (
            "norm",
            lambda x, s: fp8_utils.per_token_group_quant_fp8(x, 128, 0.5, use_ue8m0=False),
        ),
    }


def norms():
    from vllm import ir

    def plain(total, residual, weight):
        return ir.ops.fused_add_rms_norm(total, residual, weight, calls.EPS)

    def first(total, residual, weight):
        return ir.ops.rms_norm(total, weight, calls.EPS), total

    def gemma(total, residual, weight):
        return ir.ops.fused_add_rms_norm(total, residual, weight.float() + 1.0, calls.EPS)

    return {"plain": plain, "first": first, "gemma": gemma}


def compiled(layer, manager, generates_code):
    """vLLM's passes, at their place in Inductor. Generating code takes many seconds."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor import compile_fx, decomposition
    from vllm.config import get_current_vllm_config

    def run_passes(module, inputs):
        for graph_pass in manager.passes:
            graph_pass(module.graph)
        manager.post_cleanup(module.graph)
        module.recompile()
        return module

    def inductor(module, inputs):
        patches = get_current_vllm_config().compilation_config.inductor_compile_config
        patches = patches | {"post_grad_custom_post_pass": manager}
        return compile_fx.compile_fx(module, inputs, config_patches=patches)

    table = decomposition.select_decomp_table()
    torch._dynamo.reset()
    backend = (
        inductor if generates_code else aot_autograd(fw_compiler=run_passes, decompositions=table)
    )
    return torch.compile(layer, backend=backend, fullgraph=True)


def patterns_after_the_pass(rank, cases, generates_code=False, has_own_kernels=False):
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.compilation.passes.pass_manager import PostGradPassManager
    from vllm.config import get_current_vllm_config
    from vllm.config.utils import Range

    from fiar.vllm import quant_op

    quant_op.quantise = operator = Mock(wraps=quant_op.quantise)
    library, config = stand_in_for_vllms_kernels(), get_current_vllm_config()
    if has_own_kernels:
        library.impl("rms_norm", lambda *_: pytest.fail("fiar's kernel takes the norm"), "CPU")
    manager, known, seen = PostGradPassManager(), quantisers(), {}
    manager.configure(config)
    torch._inductor.config.enable_auto_functionalized_v2 = False
    for name, norm_name, *leading in cases or [(form, "plain") for form in known]:
        (pattern, quantiser), norm = known[name], norms()[norm_name]

        def layer(x, residual, weight, scale, norm=norm, quantiser=quantiser):
            normed, added = norm(calls.tp_group().all_reduce(x * 1), residual * 1, weight)
            return added, *quantiser(normed.view(-1, HIDDEN), scale)

        fused = compiled(layer, manager, generates_code)
        for tokens in 5, 130:
            case = calls.Case(*leading, tokens, HIDDEN)
            operands = case.x, case.residual, case.weight, torch.tensor([0.3])
            for tensor in operands[:2]:
                torch._dynamo.mark_dynamic(tensor, len(leading))
            expected, before = layer(*operands), calls.counts()
            with pass_context(Range(1, 2048)), torch.no_grad():
                results = fused(*operands)
            assert torch.equal(results[0], expected[0]), name
            for pair in zip(results, expected, strict=True):
                assert_alike(*pair, name)
            counted = [pattern for _, pattern, _ in calls.counts() - before]
            if has_own_kernels:  # the pass joins the quantiser, and fiar runs only the norm
                operator.assert_called_once()
                operator.reset_mock()
            if counted != ["norm" if has_own_kernels else pattern]:
                seen[name, norm_name] = counted
    return seen


def assert_alike(ours, theirs, name):
    """The fused norm rounds once and vLLM's twice, so some results are a step apart."""
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in (ours, theirs)]
    assert layouts[0] == layouts[1], name
    if ours.dtype == torch.int32:
        ours, theirs = (
            tensor.contiguous().flatten().view(torch.uint8) for tensor in (ours, theirs)
        )
    share = {torch.uint8: 0, FP8: 2**-3}.get(ours.dtype, 2**-6)
    close = ours.float().isclose(theirs.float(), share, 2**-6 * (ours.dtype == torch.bfloat16))
    assert close[theirs.float() != 0].float().mean() > 0.9, name  # rows of padding are zeros


def wrong_patterns(host, *args):
    return host.run(calls.run_on_ranks, SETTINGS, patterns_after_the_pass, *args, env=ENV)[0]


def test_a_quantiser_joins_the_norm_and_a_look_alike_does_not(host):
    names = "cuda columns", "native twice", "native doubled"
    assert wrong_patterns(host, [(name, "plain") for name in names]) == {}


@pytest.mark.release
def test_every_form_of_every_quantiser(host):
    assert wrong_patterns(host, None) == {}


@pytest.mark.extended
def test_other_norms_and_a_batch_dimension(host):
    cases = [("tma", "first"), ("native static, kept", "gemma"), ("native rows", "plain", 1)]
    assert wrong_patterns(host, cases) == {}


@pytest.mark.release
def test_vllms_own_kernels_quantise_where_fiar_has_none(host):
    names = "cuda token", "tma", "cuda powers", "packed", "mxfp8 swizzled", "nvfp4, kept"
    assert wrong_patterns(host, [(name, "plain") for name in names], False, True) == {}


@pytest.mark.release
def test_inductor_compiles_the_result(host):
    cases = [("tma", "first"), ("native token", "plain"), ("native columns", "plain", 1)]
    assert wrong_patterns(host, cases, True) == {}
