"""The planner that `fiar plan` and the vLLM plugin share."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from fiar.serving.demands import Deployment, GraphSettings, SizeLimits
from fiar.serving.hidden_sizes import HiddenSizes
from tests.tools.plan.servers import mnnvl_router

MIB = 1 << 20
BASE = Deployment(8, "bfloat16", HiddenSizes(4096), SizeLimits(MIB, MIB), 256, 8192)


def drafted(hidden, method, **changes):
    return replace(
        BASE, drafter=HiddenSizes(hidden), method=method, num_speculative_tokens=3, **changes
    )


def shapes(deployment):
    return [(demand.max_tokens, demand.hidden) for demand in deployment.demands()]


def test_a_wider_drafter_keeps_the_targets_bound_and_widens_the_plan():
    deployment = drafted(7168, "eagle3")
    assert deployment.fusion_token_bound() == 128
    assert shapes(deployment) == [(128, 4096), (128, 7168)]
    assert deployment.cutoff_bytes() == 128 * 7168 * 2


def test_only_a_standalone_narrower_drafter_raises_the_bound():
    assert drafted(1024, "eagle3").fusion_token_bound() == 128
    standalone = drafted(1024, "draft_model")
    assert standalone.fusion_token_bound() == 512
    assert shapes(standalone) == [(128, 4096), (512, 1024)]


def test_a_proposer_with_no_layers_asks_for_nothing():
    assert shapes(drafted(7168, "ngram")) == [(128, 4096)]


def test_the_bound_is_none_when_no_token_fuses():
    assert replace(BASE, limits=SizeLimits(None, MIB)).fusion_token_bound() is None
    assert replace(BASE, limits=SizeLimits(4096, MIB)).fusion_token_bound() is None


def test_the_batch_bounds_the_plan_unless_the_model_has_an_encoder():
    deployment = replace(BASE, limits=SizeLimits(MIB, MIB, 128 * MIB))
    assert shapes(deployment) == [(8192, 4096)]
    assert shapes(replace(deployment, target=HiddenSizes(4096, has_encoder=True))) == [
        (16384, 4096)
    ]


def test_decode_steps_are_padded_by_the_releases_rules():
    def padded(rules):
        graphs = GraphSettings(rules)
        deployment = replace(BASE, max_num_seqs=5, num_speculative_tokens=5, graphs=graphs)
        return deployment.callers()[0].decode_tokens

    assert [padded(rules) for rules in ("0.27-v1", "0.27-v2", "0.35")] == [(36,), (32,), (30,)]


HIDDEN_SIZES = st.integers(8, 256).map(lambda n: 64 * n)
LIMIT = st.none() | st.integers(MIB // 2, 256 * MIB)


@settings(deadline=None, max_examples=150)
@given(
    tp=st.sampled_from([2, 4, 8, 16]),
    target=HIDDEN_SIZES,
    drafter=HIDDEN_SIZES,
    latent=HIDDEN_SIZES,
    method=st.sampled_from(["eagle3", "draft_model", "dspark", "dflash", "mtp"]),
    limits=st.builds(SizeLimits, LIMIT, LIMIT, LIMIT),
    batch=st.integers(64, 20000),
    data=st.data(),
)
def test_whatever_a_path_admits_takes_one_launch_with_its_preferred_strategy(
    tp, target, drafter, latent, method, limits, batch, data
):
    sizes = HiddenSizes(target, (("latent MoE", latent),))
    deployment = Deployment(tp, "bf16", sizes, limits, 16, batch, HiddenSizes(drafter), method, 3)
    router = mnnvl_router(deployment)
    admitted = [
        (h, (size or 0) // (2 * h))
        for h in (target, drafter, latent)
        for size in vars(limits).values()
    ]
    fused = (limits.fusion_bytes or 0) // (2 * target)
    admitted.append((drafter, fused))
    assert (deployment.fusion_token_bound() or 0) >= min(fused, batch)
    for hidden, most in admitted:
        if last := min(most, batch):
            for tokens in last, data.draw(st.integers(1, last)):
                assert router.route(tokens, hidden, "bf16").reason == "fits"


def test_vllms_default_limit_is_widened_for_the_widest_model():
    wide = replace(drafted(7168, "eagle3"), widens_fusion=True)
    assert (wide.fusion_token_bound(), wide.cutoff_bytes()) == (2340, 32 * MIB)
    assert [demand.max_tokens for demand in wide.demands()] == [4096, 2340]
    assert replace(wide, limits=SizeLimits(64 * MIB)).fusion_token_bound() == 8192
    assert replace(wide, limits=SizeLimits(None, MIB)).fusion_token_bound() is None


def test_batch_invariance_fuses_every_batch_or_none():
    invariant = replace(BASE, batch_invariant=True)
    assert invariant.fusion_token_bound() is None
    assert replace(invariant, limits=SizeLimits(64 * MIB)).fusion_token_bound() == 8192
    assert replace(invariant, widens_fusion=True).fusion_token_bound() == 8192
