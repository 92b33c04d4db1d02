"""FlashInfer's patterns that vLLM does not call, with the buffers that FlashInfer documents."""

import pytest
import torch

from fiar import quant
from tests.support.quantised import FP8
from tests.vllm import calls
from tests.vllm.calls import extended
from tests.vllm.test_callers import HOST, MNNVL

pytestmark = pytest.mark.since((0, 35))


def fuse(case, pattern, x=None, **arguments):
    from flashinfer import comm

    added = torch.empty_like(case.x)
    result = comm.allreduce_fusion(
        case.x if x is None else x,
        calls.get_workspace(*case.x.shape),
        getattr(comm.AllReduceFusionPattern, pattern),
        residual_in=case.residual,
        residual_out=added,
        rms_gamma=case.weight,
        **arguments,
    )
    assert torch.equal(added, case.added)
    return result


def formats(tokens, hidden):
    """FlashInfer's name, its options, the scales' buffer, and how to read that."""
    height, blocks = -(-tokens // 128) * 128, hidden // 32
    packed = torch.empty_strided(
        (tokens, hidden // 256), (1, -(-tokens // 4) * 4), dtype=torch.int32
    )
    swizzled, linear = (torch.empty(rows * blocks, dtype=torch.uint8) for rows in (height, tokens))
    group = quant.FP8Group(64, power_of_two=True, layout="packed")
    return (
        ("PerTokenGroupFP8Packed", {"block_quant_group_size": 64}, packed, group),
        ("DynamicFP8", {}, torch.empty(tokens, 1), quant.FP8PerToken()),
        ("MXFP8", {}, swizzled, quant.MXFP8("swizzled")),
        ("MXFP8", {"layout_code": 2}, linear, quant.MXFP8()),
    )


def quantisers(case):
    for name, options, scales, quantiser in formats(*case.x.shape):
        for form in "", "Out":
            values, normed = torch.zeros_like(case.x, dtype=FP8), torch.zeros_like(case.x)
            outputs = {"quant_out": values, "scale_out": scales.zero_(), "norm_out": normed}
            assert (
                fuse(case, f"kARResidualRMSNorm{form}{name}Quant", **outputs, **options) is values
            )
            rows = scales.view(-1, values.shape[1] // 32) if name == "MXFP8" else scales
            restored = quantiser.dequantise(values, rows).double()
            torch.testing.assert_close(restored, case.normed, rtol=0.08, atol=0)
            if form:
                case.check(normed, case.added)


def experts(case):
    """x is half of one row, plus a quarter of another, an absent one, and the shared expert."""
    tokens, shared = len(case.x), case.residual.roll(1, 0)
    rows = torch.cat([4 * case.residual, 2 * (case.x - case.residual - shared)])
    own = torch.arange(tokens, dtype=torch.int32)
    moe = {
        "expanded_idx_to_permuted_idx": torch.stack([own + tokens, own * 0 - 1, own], 1),
        "expert_scale_factor": torch.tensor([0.5, 9, 0.25]).repeat(tokens, 1),
        "shared_expert_output": shared,
    }
    case.check(fuse(case, "kMoEFinalizeARResidualRMSNorm", rows, **moe), case.added)
    values = torch.empty_like(case.x, dtype=FP8)
    fuse(
        case,
        "kMoEFinalizeARResidualRMSNormFP8Quant",
        rows,
        quant_out=values,
        scale_factor=0.25,
        **moe,
    )
    torch.testing.assert_close(values.double() / 4, case.normed, rtol=0.08, atol=0)


def every_pattern(rank, rig):
    for tokens in rig.counts:
        case = calls.Case(tokens, rig.hidden)
        quantisers(case)
        experts(case)
    return calls.routes()


@pytest.mark.parametrize(
    "rig",
    [HOST._replace(counts=(5,)), extended(HOST), extended(MNNVL._replace(counts=(130,)))],
    ids=str,
)
def test_each_is_a_call_of_fiars(host, rig):
    names = [form + name for form in ("", "norm+") for name in ("fp8-group", "fp8-token", "mxfp8")]
    assert rig.run(host, every_pattern) == rig.routes(*names, "moe+norm", "moe+fp8")
