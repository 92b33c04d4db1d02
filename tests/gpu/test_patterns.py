"""Every pattern's kernel, with truly concurrent ranks, against its reference and its peers."""

import itertools
from dataclasses import replace

import pytest
import torch

from fiar.bench.baselines.mnnvl import FlashInferSolo
from fiar.bench.cases import PatternCase
from fiar.bench.workspaces import FiarSolo
from fiar.capacity import Launch
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import pattern_names
from fiar.quant import FP8Group
from fiar.runtime.signature import Signature
from tests.gpu.streams import is_clean, local_ranks, rank_streams
from tests.patterns.inputs import assert_right, assert_same_bits, hard_pattern, quantisers

pytestmark = pytest.mark.gpu

GPU, BUFFER_BYTES = torch.device("cuda", 0), 32 << 20
STRATEGIES = ("oneshot", "twoshot")


def run_on_streams(local, patterns, strategy, cuts=()):
    """Rank 0's outputs, with the call in chunks that start at `cuts`."""
    signature, tokens = Signature(patterns[0], GPU), patterns[0].shape.tokens
    launches = [
        Launch(slice(*bounds), strategy) for bounds in itertools.pairwise([0, *cuts, tokens])
    ]
    kernels = [
        [launcher.bind(patterns[0], launch) for launch in launches] for launcher in local.launchers
    ]
    outputs, hint = [signature.complete() for _ in patterns], torch.ones(1 << 20, device=GPU)
    assert local.launchers[0].fuses(patterns[0])
    torch.cuda.synchronize()
    for rank, pattern in enumerate(patterns):
        with torch.cuda.stream(rank_streams()[rank]):
            for kernel in kernels[rank]:
                assert kernel.launch(*signature.inputs_of(pattern), *outputs[rank], hint)
    torch.cuda.synchronize()
    local.launchers[0].check()
    for others in outputs[1:]:
        for own, theirs in zip(outputs[0], others, strict=True):
            assert_same_bits(theirs, own, "the ranks differ")
    return outputs[0]


def check(local, name, size, dtype, cuts=(), change=lambda pattern: pattern, **options):
    ranks = range(len(local.launchers))
    patterns = [change(hard_pattern(name, size, dtype, GPU, rank, **options)) for rank in ranks]
    oneshot, twoshot = (run_on_streams(local, patterns, strategy, cuts) for strategy in STRATEGIES)
    assert_right(patterns, oneshot, size)
    for own, theirs in zip(oneshot, twoshot, strict=True):
        assert_same_bits(theirs, own, f"the strategies differ at {size}")


@pytest.mark.parametrize("name", pattern_names())
def test_each_pattern_equals_its_reference(name):
    local = local_ranks(8)
    for size, cuts in ((1, 7168), ()), ((37, 2048), ()), ((3, 45, 640), (7, 130)):
        check(local, name, size, torch.bfloat16, cuts)
    assert is_clean(local, BUFFER_BYTES)


@pytest.mark.parametrize(
    ("ranks", "dtype"), [(8, torch.bfloat16), (3, torch.float16), (3, torch.float32)], ids=str
)
def test_each_format_and_layout_with_hard_values(ranks, dtype):
    local = local_ranks(ranks)
    for quantiser in quantisers(GPU):
        check(local, quantiser.name, (131, 1152), dtype, (61,), quantiser=quantiser)
        check(local, quantiser.name, (3, 7168), dtype, quantiser=quantiser, with_infinities=True)


def test_other_forms_of_moe_finalize():
    def unshared_with_narrow_weights(pattern):
        moe = pattern.prologue
        rows, weights = (
            torch.cat([tensor, tensor[:, 2:5]], 1) for tensor in (moe.rows, moe.weights)
        )
        changes = {"rows": rows, "weights": weights.bfloat16(), "shared": None}
        return pattern._replace(prologue=replace(moe, **changes))

    def with_no_experts(pattern):
        moe = pattern.prologue
        return pattern._replace(prologue=replace(moe, expert_out=moe.expert_out[:0]))

    for change in unshared_with_narrow_weights, with_no_experts:
        check(local_ranks(8), "moe+norm", (5, 1000), torch.bfloat16, change=change)


def solo_outputs(spaces, pattern):
    outputs = Signature(pattern, GPU).complete()
    spaces.refill()
    spaces.launches[0](pattern, outputs)
    return outputs


def own_outputs(name, tokens, quantiser=None):
    case = PatternCase.random(name, 8, 0, Shape((tokens, 7168), torch.bfloat16), GPU, seed=0)
    pattern = case.pattern._replace(quantiser=quantiser or case.pattern.quantiser)
    return case, solo_outputs(FiarSolo(case.sums, pattern, "twoshot", 1, False), pattern)


@pytest.mark.parametrize("name", ["fp8", "fp8-token", "mxfp8"])
def test_flashinfer_quantises_alike(name):
    case, own = own_outputs(name, 37)
    theirs = solo_outputs(
        FlashInferSolo(case.sums, case.pattern, "twoshot", 1, False), case.pattern
    )
    assert case.wrong(theirs, exact=False) == 0
    for ours, other in zip(own[1:], theirs[1:], strict=True):  # the norms may round apart
        share = 2**-7 * (ours.dtype == torch.float32)  # its scales precede the norm's rounding
        assert ours.float().isclose(other.float(), share, 0).float().mean() > 0.97


@pytest.mark.parametrize("name", ["fp8", "fp8-token", "fp8-group"])
def test_a_scaled_gemm_reads_the_outputs(name):
    case, (_, added, values, *scales) = own_outputs(
        name, 36, FP8Group(layout="column") if name == "fp8-group" else None
    )
    weight = torch.randn(256, 7168, device=GPU).to(values.dtype)
    ones = {"fp8": (1,), "fp8-token": (1, 256), "fp8-group": (2, 56)}[name]
    weight_scales = torch.ones(ones, device=GPU)
    product = torch._scaled_mm(
        values,
        weight.T,
        scales[0] if scales else case.pattern.quantiser.scale,
        weight_scales.T if name == "fp8-group" else weight_scales,
        out_dtype=torch.bfloat16,
    )
    normed, _ = replace(case.pattern.epilogue, residual=None).reference(added, False)
    expected = normed.float() @ weight.float().T
    assert (product - expected).norm() / expected.norm() < 0.04
