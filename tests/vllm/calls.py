"""For jobs on the stand-in: real configs, and calls into vLLM that check their own results."""

from collections import Counter

import pytest
import torch

from tests.vllm.device import host, models

ON = {"FIAR_VLLM": "1"}
EAGER_ON = {"VLLM_ALLREDUCE_USE_FLASHINFER": "1"}
EAGER_OFF = {"VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
INVARIANT = {"VLLM_BATCH_INVARIANT": "1"}
EPS = 1e-6


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def release(*values):
    return pytest.param(*values, marks=pytest.mark.release)


def make_config(hidden, tp, drafter=None, *, limit_mib=None, heads=8, layers=1, **more):
    from vllm.engine.arg_utils import EngineArgs

    if limit_mib is not None:
        more["passes"] = {"fi_allreduce_fusion_max_size_mb": limit_mib}
    target, drafter = (
        size and models.qwen3(host.folder(), size, heads=heads, layers=layers)
        for size in (hidden, drafter)
    )
    arguments = models.engine_arguments(target, tp, drafter=drafter, **more)
    return EngineArgs(**arguments).create_engine_config()


def run_on_ranks(settings, function, *args):
    """A job: each rank's `function(rank, *args)` under `make_config(**settings)`."""
    return host.on_ranks(make_config(**settings), function, *args)


def drafter_config(config):
    """As vLLM's loader of a standalone drafter derives it."""
    from vllm.config.utils import replace

    speculation = config.speculative_config
    return replace(
        config,
        model_config=speculation.draft_model_config,
        parallel_config=speculation.draft_parallel_config,
    )


def config_key(config):
    if hasattr(config, "compute_hash"):
        return config.compute_hash()
    from vllm.config.utils import hash_factors

    return hash_factors(config.compile_factors())


def make_pass(config=None):
    from vllm.compilation.passes.fusion.allreduce_rms_fusion import AllReduceFusionPass
    from vllm.config import get_current_vllm_config

    return AllReduceFusionPass(config or get_current_vllm_config())


def fused_ranges(fusion, config=None):
    from vllm.config import get_current_vllm_config

    ranges = (config or get_current_vllm_config()).compilation_config.get_compile_ranges()
    return [(span.start, span.end) for span in ranges if fusion.is_applicable_for_range(span)]


def tp_group():
    from vllm.distributed import get_tp_group

    return get_tp_group()


def eager_module():
    from vllm.distributed.device_communicators import flashinfer_all_reduce

    return flashinfer_all_reduce


def get_workspace(tokens, hidden):
    group = tp_group()
    arguments = group.world_size, group.rank_in_group, tokens, hidden, torch.bfloat16
    return eager_module().get_fi_ar_workspace(*arguments, group.cpu_group)


def eager_takes(tokens, hidden, dtype=torch.bfloat16):
    eager = tp_group().device_communicator.fi_ar_comm
    return eager.should_use_fi_ar(torch.empty(tokens, hidden, dtype=dtype))


def device():
    from tests.vllm.device import kernels

    return kernels.install()


def stats():
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    return WorkerWrapperBase.fiar_stats(None)


def counts():
    counted = Counter()
    for call in stats()["calls"]:
        counted[call["hidden"], call["pattern"], call["route"]] += call["count"]
    return counted


def routes():
    return set(counts())


class Case:
    """This rank's operands and the right answers. Sums of these eighths are exact in any order."""

    def __init__(self, *shape, weight_bias=0.0, has_residual=True):
        group, generator = tp_group(), torch.Generator().manual_seed(sum(shape))

        def eighths(*size):
            return torch.randint(-8, 9, size, generator=generator).bfloat16() / 8

        base, self.residual, self.weight = eighths(*shape), eighths(*shape), eighths(shape[-1])
        parts = {rank: base.roll(rank, -1) for rank in group.ranks}
        self.x, self.total = parts[group.rank], sum(parts.values())
        self.residual *= has_residual
        self.weight_bias, self.added = weight_bias, self.total + self.residual
        gain = self.weight.double() + weight_bias
        self.normed = torch.nn.functional.rms_norm(self.added.double(), gain.shape, gain, EPS)

    def call_op(self, max_token_num=1 << 20, pattern="kARResidualRMSNorm", **outputs):
        from flashinfer.comm import AllReduceFusionPattern

        torch.ops.vllm.flashinfer_trtllm_fused_allreduce_norm(
            *(self.x, self.residual, self.weight, EPS, tp_group().world_size, True, True),
            *(max_token_num, getattr(AllReduceFusionPattern, pattern)),
            weight_bias=self.weight_bias,
            **outputs,
        )

    def check(self, normed, added):
        torch.testing.assert_close(added, self.added, rtol=0, atol=0)
        torch.testing.assert_close(normed.double(), self.normed, rtol=2**-6, atol=0)

    def norm_layer(self):
        from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

        layer = (GemmaRMSNorm if self.weight_bias else RMSNorm)(len(self.weight), EPS)
        layer.weight.data = self.weight
        return layer.requires_grad_(False)


def check_sum(*shape):
    case = Case(*shape)
    torch.testing.assert_close(tp_group().all_reduce(case.x), case.total, rtol=0, atol=0)


def check_op(tokens, hidden, max_token_num=1 << 20):
    case = Case(tokens, hidden)
    case.call_op(max_token_num)
    case.check(case.x, case.residual)


def check_gemma_helper(tokens, hidden):
    from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as helper

    case = Case(tokens, hidden, weight_bias=1.0)
    case.check(*helper.fused_allreduce_gemma_rms_norm(case.x, case.residual, case.norm_layer()))


def overflows(check, counts, *args):
    """The token counts at which FlashInfer refuses the call for want of room."""
    refused = []
    for tokens in counts:
        try:
            check(tokens, *args)
        except ValueError as error:
            if "buffer size in the given workspace is insufficient" not in str(error):
                raise
            refused.append(tokens)
    return refused
