"""Every caller in vLLM, on each backend, at sizes that take each route."""

from typing import NamedTuple

import pytest
import torch

from tests.support import quantised
from tests.vllm import calls, future_caller
from tests.vllm.calls import EAGER_ON, ON, extended, release
from tests.vllm.device import RELEASE
from tests.vllm.device.host import JobFailed

# Every cap leaves room for 31 to 48 tokens a launch: these take one, several, and too many.
ROUTES = {5: "oneshot", 130: "chunked", 800: "collective"}


class Rig(NamedTuple):
    backend: str
    cap: str
    hidden: int = 4096
    counts: tuple = (5, 130)

    def routes(self, *patterns):
        kinds = ["collective" if self.backend == "collective" else ROUTES[n] for n in self.counts]
        return {(self.hidden, pattern, kind) for pattern in patterns for kind in kinds}

    def run(self, host, scenario):
        env = ON | EAGER_ON | {"FIAR_BACKEND": self.backend, "FIAR_MAX_WORKSPACE": self.cap}
        settings = {"hidden": self.hidden, "tp": 2}
        return host.run(calls.run_on_ranks, settings, scenario, self, env=env)[0]


HOST = Rig("host", "64KiB", 512, tuple(ROUTES))
MNNVL, TRTLLM = Rig("mnnvl", "2MiB"), Rig("trtllm", "6MiB")
RIGS = [
    HOST,
    MNNVL._replace(counts=(5,)),
    extended(MNNVL._replace(counts=(130,))),
    extended(TRTLLM),
    extended(HOST._replace(backend="collective")),
    *(release(case._replace(counts=(800,))) for case in (MNNVL, TRTLLM)),
]


def every_caller(rank, rig):
    scenarios = [both_forms_of_the_op, eager_callers, sums_of_a_batch, quantising_op]
    if RELEASE >= (0, 35):
        scenarios += [helper_with_shared_zeros, qwen3_5_helper, inkling_drafter]
    seen = {}
    for scenario in scenarios:
        before = calls.counts()
        calls.device().formats.clear()
        seen[scenario] = scenario(rig), set(calls.counts() - before), set(calls.device().formats)
    return seen


@pytest.fixture(scope="module", params=RIGS, ids=lambda rig: f"{rig.backend}{list(rig.counts)}")
def rig(request):
    return request.param


@pytest.fixture(scope="module")
def seen(host, rig):
    """By scenario: its result, its routes and what FlashInfer quantised. They share two ranks."""
    return rig.run(host, every_caller)


def both_forms_of_the_op(rig):
    for shape in *((tokens, rig.hidden) for tokens in rig.counts), (1, rig.counts[0], rig.hidden):
        for weight_bias in 0.0, 1.0:
            case = calls.Case(*shape, weight_bias=weight_bias)
            case.call_op()
            case.check(case.x, case.residual)

            case = calls.Case(*shape, weight_bias=weight_bias)
            residual, normed = case.residual.clone(), torch.empty_like(case.x)
            case.call_op(norm_out=normed)
            case.check(normed, case.x)
            assert torch.equal(case.residual, residual), "the residual may be shared zeros"


def test_the_fused_op(rig, seen):
    assert seen[both_forms_of_the_op][1] == rig.routes("norm")


def eager_callers(rig):
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    for tokens in rig.counts:
        calls.check_sum(tokens, rig.hidden)
        calls.check_gemma_helper(tokens, rig.hidden)
        case = calls.Case(tokens, rig.hidden)
        case.check(*fused_allreduce_rms_norm(case.x, case.residual, case.norm_layer()))


def launched(routes):
    return {route for route in routes if route[2] != "collective"}


def test_the_communicator_and_the_hand_written_helpers(rig, seen):
    assert launched(seen[eager_callers][1]) == launched(rig.routes("sum", "norm"))


def sums_of_a_batch(rig):
    for tokens in rig.counts:
        calls.check_sum(1, tokens, rig.hidden)


def test_the_three_dimensions_of_the_transformers_backend(rig, seen):
    assert seen[sums_of_a_batch][1] == launched(rig.routes("sum"))


def which_helpers_fuse(rank):
    from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as helper

    def fuses(tokens, hidden):
        x = torch.empty(tokens, hidden, dtype=torch.bfloat16)
        is_fused, _ = helper._can_use_flashinfer(x, 4)
        if RELEASE >= (0, 34):
            from vllm.models.qwen3_5.nvidia.ops import fused_allreduce_norm_quant as quantising

            assert (quantising._get_workspace(x, 4) is not None) == is_fused
        return is_fused

    calls.check_gemma_helper(257, 4096)
    shapes = (256, 4096), (257, 4096), (4096, 4096), (4097, 4096), (512, 2048), (513, 2048)
    return [fuses(*shape) for shape in shapes], (4096, "norm", "twoshot") in calls.routes()


@pytest.mark.parametrize(
    ("limit_mib", "is_wide"), [extended(None, True), extended(2, False)], ids=["default", "given"]
)
def test_helpers_fuse_past_vllms_default_limit_at_the_models_width(host, limit_mib, is_wide):
    settings = {"hidden": 4096, "tp": 4, "limit_mib": limit_mib}
    env = ON | {"STAND_IN_CAPABILITY": "9.0"}  # whose limit for 4 ranks is 2 MiB
    result = host.run(calls.run_on_ranks, settings, which_helpers_fuse, env=env)[0]
    assert result == ([True, is_wide, is_wide, False, True, False], is_wide)


def helper_with_shared_zeros(rig):
    from vllm.models.common.ops import fused_allreduce_rms_norm as helper

    torch.cuda.is_current_stream_capturing = lambda: False
    for tokens in reversed(rig.counts):
        case = calls.Case(tokens, rig.hidden, has_residual=False)
        case.check(*helper.fused_allreduce_rms_norm(case.x, None, case.norm_layer()))


@pytest.mark.since((0, 35))
def test_a_helper_with_no_residual(rig, seen):
    assert seen[helper_with_shared_zeros][1] == launched(rig.routes("norm"))


def inputs_that_flashinfer_cannot_take(rank, rig):
    eager = calls.tp_group().device_communicator.fi_ar_comm
    x = torch.ones(4, rig.hidden, dtype=torch.bfloat16)
    odd = [x[:, ::2], x[0], x[:0], x[:, :0], x[:, :4].contiguous(), x.long(), x.to("meta")]
    return eager.should_use_fi_ar(x), [eager.should_use_fi_ar(tensor) for tensor in odd]


def test_the_eager_path_leaves_odd_inputs_to_vllm(host):
    assert MNNVL.run(host, inputs_that_flashinfer_cannot_take) == (True, [False] * 7)


def check_fp8(case, values, scale):
    torch.testing.assert_close(values.double() * scale, case.normed, rtol=0.07, atol=2**-9)


def check_nvfp4(case, codes, scales, global_scale):
    """Against vLLM's own reader of the format, and its reference quantiser."""
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as reference

    tokens, hidden = case.normed.shape
    scales = reference.convert_swizzled_to_linear(scales.view(quantised.FP8), tokens, hidden, 16)
    values = reference.break_fp4_bytes(codes, torch.float32)
    expected, expected_scales = reference.ref_nvfp4_quant(case.normed.bfloat16(), global_scale, 16)
    # The kernel's norm can differ from the exact one in its last bit, and then so can a code.
    assert (scales.float() == expected_scales).float().mean() > 0.995
    assert (values == expected).float().mean() > 0.995


def nvfp4_outputs(tokens, hidden):
    codes = torch.empty(tokens, hidden // 2, dtype=torch.uint8)
    return codes, torch.empty(-(-tokens // 128) * 128, hidden // 16, dtype=quantised.FP8)


def quantising_op(rig):
    for tokens in rig.counts:
        for in_place in True, False:
            for pattern, scale in ("FP8", torch.tensor(0.25)), ("FP4", torch.tensor([[40.0]])):
                case = calls.Case(tokens, rig.hidden)
                residual = case.residual.clone()
                values, scales = nvfp4_outputs(tokens, rig.hidden)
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


def fused_by_flashinfer(rig):
    """It writes FP8 in chunks too."""
    formats = {5: {"fp8", "nvfp4"}, 130: {"fp8"}, 800: set()}[min(rig.counts)]
    return formats if rig.backend in ("mnnvl", "trtllm") else set()


def test_quantising_stays_fused_where_it_fits_and_is_right_elsewhere(rig, seen):
    _, routes, fused = seen[quantising_op]
    assert routes == rig.routes("fp8", "nvfp4")
    assert fused == fused_by_flashinfer(rig)


def pdl_by_release_of_flashinfer(rank, rig):
    from flashinfer import version

    pdl = {}
    for tokens, number in (5, "0.7.3"), (6, "0.7.6"):
        version.__version__ = number
        quantising_op(rig._replace(counts=[tokens]))
        pdl[number] = set(calls.device().pdl[-4:])
    return calls.device().formats, pdl


def test_quantising_on_trtllm_does_without_pdl_where_it_loads_the_residual_too_early(host):
    seen = TRTLLM.run(host, pdl_by_release_of_flashinfer)
    assert seen == (["fp8", "nvfp4"] * 4, {"0.7.3": {False}, "0.7.6": {True}})


def with_vllms_own_kernels(rank, rig):
    launches, library = [], torch.library.Library("_C", "IMPL")

    def rms_norm(out, x, weight, eps):
        launches.append("norm")
        out.copy_(torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps))

    def fp8(out, x, scale, group_shape=None):
        launches.append("fp8")
        quantised.write_quantised("fp8", x, out, None, scale)

    def nvfp4(x, scale, is_swizzled, *, output, output_scale):
        launches.append("nvfp4")
        assert (is_swizzled, output.dtype, output_scale.dtype) == (True, torch.uint8, torch.int32)
        assert output_scale.shape == (-(-len(x) // 128) * 128, rig.hidden // 64)
        quantised.write_quantised("nvfp4", x, output, output_scale, scale)

    library.impl("rms_norm", rms_norm, "CPU")
    library.impl("static_scaled_fp8_quant", fp8, "CPU")
    library.impl("scaled_fp4_quant.out", nvfp4, "CPU")
    both_forms_of_the_op(rig)
    quantising_op(rig)
    return launches


@pytest.mark.parametrize(
    ("capped", "launches"),
    [
        # Four of the op's eight norms are Gemma's, whose gain vLLM's kernel would round.
        (HOST._replace(counts=(800,)), ["norm"] * 4 + ["norm", "fp8", "norm", "nvfp4"] * 2),
        extended(MNNVL._replace(counts=(50,)), ["nvfp4"] * 2),
        extended(MNNVL._replace(counts=(5,)), []),
    ],
    ids=["collective", "chunks on FlashInfer", "one launch"],
)
def test_what_fiar_cannot_fuse_runs_on_vllms_kernels_where_the_device_has_them(
    host, capped, launches
):
    assert capped.run(host, with_vllms_own_kernels) == launches


def qwen3_5_helper(rig):
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.models.qwen3_5.nvidia.ops import fused_allreduce_norm_quant as helper

    for tokens in rig.counts:
        for key in quant_utils.kFp8StaticTensorSym, quant_utils.kNvfp4Dynamic:
            is_fp4 = key == quant_utils.kNvfp4Dynamic
            case = calls.Case(tokens, rig.hidden, weight_bias=1.0)
            scale = torch.tensor([40.0 if is_fp4 else 0.25])
            arguments = case.x, case.residual, case.weight, calls.EPS, scale, key
            if (result := helper.fused_allreduce_gemma_rms_norm_quant(*arguments)) is None:
                continue
            activation, normed, added = result
            case.check(normed, added)
            if is_fp4:
                check_nvfp4(case, activation.data, activation.scale, scale)
            else:
                check_fp8(case, activation.data, scale)


@pytest.mark.since((0, 35))
def test_a_model_that_calls_flashinfer_itself(rig, seen):
    _, routes, fused = seen[qwen3_5_helper]
    assert routes == launched(rig.routes("norm+fp8", "norm+nvfp4"))
    assert fused == fused_by_flashinfer(rig)


def inkling_drafter(rig):
    from vllm.models.inkling2.nvidia.dspark import all_reduce_add_rmsnorm

    calls.eager_takes(1, 1 << 20)  # a wider input first, after which stock admits 32 tokens
    for tokens in rig.counts:
        if calls.eager_takes(tokens, rig.hidden):  # otherwise it runs a Triton kernel of its own
            case = calls.Case(tokens, rig.hidden)
            norm = case.norm_layer()
            norm.eps = calls.EPS
            case.check(all_reduce_add_rmsnorm(case.x, case.residual, norm), case.residual)


@pytest.mark.since((0, 35))
def test_a_model_that_insists_on_mnnvl_runs_on_any_backend(rig, seen):
    assert seen[inkling_drafter][1] == launched(rig.routes("norm"))


def muse_sparks_decode(rank):
    from vllm.models.muse_spark.nvidia.specialized_decode.runtime import flashinfer_ops as ops

    communicator, case = calls.tp_group().device_communicator, calls.Case(16, ops.HIDDEN)
    assert ops.stock_sum_order(communicator) == ops.policy.FP32_ADDS
    assert torch.equal(ops.bind_all_reduce(communicator).all_reduce(case.x), case.total)
    return calls.stats()["backend"]


@pytest.mark.since((0, 34))
@pytest.mark.parametrize(
    ("env", "backend"),
    [
        extended({"FIAR_BACKEND": "host"}, "host"),
        extended({"FIAR_MAX_WORKSPACE": "1KiB"}, None),
        release({"FIAR_BACKEND": "trtllm"}, "trtllm"),
        release({"FIAR_BACKEND": "collective"}, "collective"),
    ],
    ids=str,
)
def test_a_decode_that_inspects_the_workspace_starts_on_any_backend(host, env, backend):
    specialised = {"decode_backend": "latency_specialized"}
    settings = {"hidden": 8192, "tp": 2, "max_tokens": 16, "additional_config": specialised}
    assert host.run(calls.run_on_ranks, settings, muse_sparks_decode, env=ON | env)[0] == backend


def unknown_pattern(rank, rig):
    answers = {tokens: future_caller.can_fuse(tokens, rig.hidden) for tokens in (5, 130)}
    if answers[5]:
        case = calls.Case(5, rig.hidden)
        check_fp8(case, *future_caller.fuse(case))
    return answers, calls.routes()


@pytest.mark.since((0, 35))
@pytest.mark.parametrize("capped", [MNNVL, TRTLLM], ids=["mnnvl", "trtllm"])
def test_a_pattern_that_only_flashinfer_fuses_passes_through(host, capped):
    answers, routes = capped.run(host, unknown_pattern)
    assert answers == {5: True, 130: False}  # fiar cannot cut it into chunks
    assert routes == {(capped.hidden, "kARResidualRMSNormDynamicFP8Quant", "flashinfer")}


def test_elsewhere_its_caller_is_told_not_to_fuse(host):
    assert HOST.run(host, unknown_pattern) == ({5: False, 130: False}, set())


def unknown_pattern_unasked(rank, rig):
    future_caller.fuse(calls.Case(5, rig.hidden), "kMoEReductionARResidualRMSNorm")


def test_and_is_named_if_it_did_not_ask(host):
    message = r"(?s)future_caller.py.*needs FlashInfer for kMoEReductionARResidualRMSNorm"
    with pytest.raises(JobFailed, match=message):
        HOST.run(host, unknown_pattern_unasked)


def flashinfer_by_other_doors(rank, rig):
    from flashinfer import comm

    group, case = calls.tp_group(), calls.Case(5, rig.hidden)
    shared = calls.get_workspace(5, rig.hidden)
    own = comm.create_allreduce_fusion_workspace(
        *("mnnvl", group.world_size, rank, 5, rig.hidden, torch.bfloat16),
        comm_backend=comm.mnnvl.TorchDistBackend(group=group.cpu_group),
    )
    plain = comm.AllReduceFusionPattern.kAllReduce
    assert torch.equal(comm.allreduce_fusion(case.x, own, plain), case.total)
    assert torch.equal(comm.allreduce.allreduce_fusion(case.x, shared, plain), case.total)
    before = calls.routes()
    assert torch.equal(comm.allreduce_fusion(case.x, shared, plain), case.total)
    return before, calls.routes()


def test_other_workspaces_and_the_unpatched_function_keep_working(host):
    assert MNNVL.run(host, flashinfer_by_other_doors) == (set(), {(4096, "sum", "oneshot")})
