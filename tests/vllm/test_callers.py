"""Every caller in vLLM, on each backend, at sizes that take each route."""

import pytest
import torch

from tests.support import quantised
from tests.vllm import calls, future_caller
from tests.vllm.calls import EAGER_ON, ON
from tests.vllm.device.host import JobFailed

HIDDEN = 4096
SETTINGS = {"hidden": HIDDEN, "tp": 2}
# Each cap leaves room for 32 to 48 tokens a launch, so these take one, several, and too many.
CAPS = {"mnnvl": "2MiB", "trtllm": "6MiB", "host": "600KiB", "collective": "1MiB"}
COUNTS = (5, 130, 800)


def capped(backend):
    return ON | EAGER_ON | {"FIAR_BACKEND": backend, "FIAR_MAX_WORKSPACE": CAPS[backend]}


def run(host, scenario, env, *args):
    return host.run(calls.run_on_ranks, SETTINGS, scenario, *args, env=env)[0]


def all_routes(backend, *patterns):
    kinds = ["collective"] + ["oneshot", "chunked"] * (backend != "collective")
    return {(HIDDEN, pattern, kind) for pattern in patterns for kind in kinds}


def both_forms_of_the_op(rank):
    for shape in *((tokens, HIDDEN) for tokens in COUNTS), (1, 5, HIDDEN):
        for weight_bias in 0.0, 1.0:
            case = calls.Case(*shape, weight_bias=weight_bias)
            case.call_op()
            case.check(case.x, case.residual)

            case = calls.Case(*shape, weight_bias=weight_bias)
            residual, normed = case.residual.clone(), torch.empty_like(case.x)
            case.call_op(norm_out=normed)
            case.check(normed, case.x)
            assert torch.equal(case.residual, residual), "the residual may be shared zeros"
    return calls.routes()


@pytest.mark.parametrize("backend", CAPS)
def test_the_fused_op(host, backend):
    assert run(host, both_forms_of_the_op, capped(backend)) == all_routes(backend, "norm")


def eager_callers(rank):
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    for tokens in COUNTS:
        calls.check_sum(tokens, HIDDEN)
        calls.check_gemma_helper(tokens, HIDDEN)
        case = calls.Case(tokens, HIDDEN)
        case.check(*fused_allreduce_rms_norm(case.x, case.residual, case.norm_layer()))
    return calls.routes()


@pytest.mark.parametrize("backend", ["mnnvl", "trtllm", "host"])
def test_the_communicator_and_the_hand_written_helpers(host, backend):
    launched = {
        each for each in run(host, eager_callers, capped(backend)) if each[2] != "collective"
    }
    assert launched == all_routes(backend, "sum", "norm") - all_routes("collective", "sum", "norm")


def helper_with_shared_zeros(rank):
    from vllm.models.common.ops import fused_allreduce_rms_norm as helper

    torch.cuda.is_current_stream_capturing = lambda: False
    for tokens in 130, 5:
        case = calls.Case(tokens, HIDDEN, has_residual=False)
        case.check(*helper.fused_allreduce_rms_norm(case.x, None, case.norm_layer()))
    return calls.routes()


@pytest.mark.since((0, 35))
def test_a_helper_with_no_residual(host):
    routes = run(host, helper_with_shared_zeros, capped("host"))
    assert routes == {(HIDDEN, "norm", "oneshot"), (HIDDEN, "norm", "chunked")}


def inputs_that_flashinfer_cannot_take(rank):
    eager = calls.tp_group().device_communicator.fi_ar_comm
    x = torch.ones(4, HIDDEN, dtype=torch.bfloat16)
    odd = [x[:, ::2], x[None], x[:0], x[:, :0], x[:, :4].contiguous(), x.long(), x.to("meta")]
    return eager.should_use_fi_ar(x), [eager.should_use_fi_ar(each) for each in odd]


def test_the_eager_path_leaves_odd_inputs_to_vllm(host):
    assert run(host, inputs_that_flashinfer_cannot_take, ON | EAGER_ON) == (True, [False] * 7)


def check_fp8(case, values, scale):
    torch.testing.assert_close(values.double() * scale, case.normed, rtol=0.07, atol=2**-9)


def check_nvfp4(case, codes, scales, global_scale):
    """Against vLLM's own reader of the format, and its reference quantiser."""
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as reference

    tokens = len(case.normed)
    scales = reference.convert_swizzled_to_linear(scales.view(quantised.FP8), tokens, HIDDEN, 16)
    values = reference.break_fp4_bytes(codes, torch.float32)
    expected, expected_scales = reference.ref_nvfp4_quant(case.normed.bfloat16(), global_scale, 16)
    # The kernel's norm can differ from the exact one in its last bit, and then so can a code.
    assert (scales.float() == expected_scales).float().mean() > 0.995
    assert (values == expected).float().mean() > 0.995


def nvfp4_outputs(tokens):
    codes = torch.empty(tokens, HIDDEN // 2, dtype=torch.uint8)
    return codes, torch.empty(-(-tokens // 128) * 128, HIDDEN // 16, dtype=quantised.FP8)


def quantising_op(rank, counts=COUNTS):
    for tokens in counts:
        for in_place in True, False:
            for pattern, scale in ("FP8", torch.tensor(0.25)), ("FP4", torch.tensor([[40.0]])):
                case = calls.Case(tokens, HIDDEN)
                residual = case.residual.clone()
                values, scales = nvfp4_outputs(tokens)
                if pattern == "FP8":
                    values, scales = torch.empty_like(case.x, dtype=quantised.FP8), None
                case.call_op(
                    pattern=f"kARResidualRMSNorm{pattern}Quant",
                    norm_out=None if in_place else torch.empty_like(case.x),
                    quant_out=values,
                    scale_out=scales,
                    scale_factor=scale,
                )
                assert torch.equal(case.residual if in_place else case.x, case.added)
                assert in_place or torch.equal(case.residual, residual)
                if pattern == "FP8":
                    check_fp8(case, values, scale)
                else:
                    check_nvfp4(case, values, scales, scale.view(1))
    return calls.routes(), calls.device().formats


@pytest.mark.parametrize("backend", ["mnnvl", "trtllm", "host"])
def test_quantising_stays_fused_where_it_fits_and_is_right_elsewhere(host, backend):
    routes, fused = run(host, quantising_op, capped(backend))
    assert routes == all_routes(backend, "fp8", "nvfp4")
    assert fused == ["fp8", "nvfp4"] * 2 * (backend != "host")


def with_vllms_nvfp4_kernel(rank):
    launches = []

    def kernel(rows, global_scale, is_swizzled, *, output, output_scale):
        launches.append((is_swizzled, output.dtype, output_scale.dtype, output_scale.shape))
        quantised.write_quantised("nvfp4", rows, output, output_scale, global_scale)

    library = torch.library.Library("_C", "IMPL")
    library.impl("scaled_fp4_quant.out", kernel, "CPU")
    quantising_op(rank, [130])
    return launches


def test_nvfp4_in_steps_uses_vllms_kernel_on_a_device_that_has_it(host):
    launches = run(host, with_vllms_nvfp4_kernel, capped("mnnvl"))
    assert launches == [(True, torch.uint8, torch.int32, (256, HIDDEN // 64))] * 2


def qwen3_5_helper(rank):
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.models.qwen3_5.nvidia.ops import fused_allreduce_norm_quant as helper

    declined = []
    for tokens in COUNTS:
        for key in quant_utils.kFp8StaticTensorSym, quant_utils.kNvfp4Dynamic:
            is_fp4 = key == quant_utils.kNvfp4Dynamic
            case = calls.Case(tokens, HIDDEN, weight_bias=1.0)
            scale = torch.tensor([40.0 if is_fp4 else 0.25])
            arguments = case.x, case.residual, case.weight, calls.EPS, scale, key
            if (result := helper.fused_allreduce_gemma_rms_norm_quant(*arguments)) is None:
                declined.append(tokens)
                continue
            activation, normed, added = result
            case.check(normed, added)
            if is_fp4:
                check_nvfp4(case, activation.data, activation.scale, scale)
            else:
                check_fp8(case, activation.data, scale)
    return declined, calls.device().formats


@pytest.mark.since((0, 35))
@pytest.mark.parametrize("backend", ["mnnvl", "host"])
def test_a_model_that_calls_flashinfer_itself(host, backend):
    declined, fused = run(host, qwen3_5_helper, capped(backend))
    assert declined == [800, 800]
    assert fused == ["fp8", "nvfp4"] * (backend == "mnnvl")


def inkling_drafter(rank):
    from vllm.models.inkling2.nvidia.dspark import all_reduce_add_rmsnorm

    calls.eager_takes(1, 1 << 20)  # a wider input first, after which stock admits 32 tokens
    for tokens in 5, 130:
        case = calls.Case(tokens, HIDDEN)
        norm = case.norm_layer()
        norm.eps = calls.EPS
        case.check(all_reduce_add_rmsnorm(case.x, case.residual, norm), case.residual)
    return calls.routes()


@pytest.mark.since((0, 35))
def test_a_model_that_insists_on_mnnvl(host):
    routes = run(host, inkling_drafter, capped("mnnvl"))
    assert routes == {(HIDDEN, "norm", "oneshot"), (HIDDEN, "norm", "chunked")}


def unknown_pattern(rank):
    answers = {tokens: future_caller.can_fuse(tokens, HIDDEN) for tokens in (5, 130)}
    if answers[5]:
        case = calls.Case(5, HIDDEN)
        check_fp8(case, *future_caller.fuse(case))
    return answers, calls.routes()


@pytest.mark.since((0, 35))
@pytest.mark.parametrize("backend", ["mnnvl", "trtllm"])
def test_an_unknown_pattern_passes_through_to_flashinfer(host, backend):
    answers, routes = run(host, unknown_pattern, capped(backend))
    assert answers == {5: True, 130: False}  # fiar cannot cut it into chunks
    assert routes == {(HIDDEN, "kARResidualRMSNormDynamicFP8Quant", "flashinfer")}


def test_elsewhere_its_caller_is_told_not_to_fuse(host):
    assert run(host, unknown_pattern, capped("host")) == ({5: False, 130: False}, set())


def unknown_pattern_unasked(rank):
    future_caller.fuse(calls.Case(5, HIDDEN))


def test_and_is_named_if_it_did_not_ask(host):
    message = r"fuse in \S+future_caller.py needs FlashInfer for kARResidualRMSNormDynamicFP8Quant"
    with pytest.raises(JobFailed, match=message):
        run(host, unknown_pattern_unasked, capped("host"))


def flashinfer_by_other_doors(rank):
    from flashinfer import comm

    group, case = calls.tp_group(), calls.Case(5, HIDDEN)
    shared = calls.get_workspace(5, HIDDEN)
    own = comm.create_allreduce_fusion_workspace(
        *("mnnvl", group.world_size, rank, 5, HIDDEN, torch.bfloat16),
        comm_backend=comm.mnnvl.TorchDistBackend(group=group.cpu_group),
    )
    plain = comm.AllReduceFusionPattern.kAllReduce
    assert torch.equal(comm.allreduce_fusion(case.x, own, plain), case.total)
    assert torch.equal(comm.allreduce.allreduce_fusion(case.x, shared, plain), case.total)
    before = calls.routes()
    assert torch.equal(comm.allreduce_fusion(case.x, shared, plain), case.total)
    return before, calls.routes()


def test_other_workspaces_and_the_unpatched_function_keep_working(host):
    assert run(host, flashinfer_by_other_doors, ON) == (set(), {(HIDDEN, "sum", "oneshot")})
