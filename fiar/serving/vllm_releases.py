"""What released vLLM does by default on each GPU, for planning where vLLM is not installed.

The tests compare the figures of TESTED_RELEASES with vLLM's; the others are read from its source.
The plugin takes the real ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fiar.capacity.units import MIB
from fiar.serving.gpus import GpuModel

FUSION_WORLD_SIZES = (2, 4, 8, 16)


@dataclass(frozen=True)
class Release:
    """One release of vLLM, with the FlashInfer that it pins."""

    name: str
    fusion_mib: Mapping[str, Mapping[int, float]]  # by capability, then world size
    tuned_eager_mib: Mapping[tuple[str, int, int], int]  # by capability, world size and nodes
    large_gpu_batched_tokens: int
    uncompiled_architectures: frozenset[str]
    eager_by_default: bool
    checks_capacity: bool  # on the eager and hand-written paths; the fused op never does
    pass_takes_widest_model: bool
    buffer_alignment_bytes: int
    uncompiled_graph_mode: str  # what is left of FULL_AND_PIECEWISE with no compiler
    graph_rules: str | None  # of `padding.RULES`. None: by the model's runner

    def fusion_bytes(self, gpu: GpuModel, tp: int) -> int | None:
        return int(self.fusion_mib.get(gpu.capability, {}).get(tp, 0) * MIB) or None

    def default_batch(self, gpu: GpuModel) -> tuple[int, int]:
        """The most requests and tokens."""
        if gpu.memory_gib < 70 or gpu.capability == "8.0":
            return 256, 2048
        return 1024, self.large_gpu_batched_tokens if gpu.memory_gib >= 160 else 8192


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FUSION_MIB: dict[str, dict[int, float]] = {
    "9.0": {2: 64, 4: 2, 8: 0.5},
    "10.0": {2: 64, 4: 32, 8: 1, 16: 64},
    "10.3": {2: 64, 4: 64, 8: 2, 16: 64},
}
# Dense models run on 0.27's V2 runner, and of the others only these. The two runners pad apart.
V2_ARCHITECTURES_027 = _names("""
    DeepseekV2ForCausalLM GraniteMoeForCausalLM InklingForCausalLM InklingForConditionalGeneration
    KimiK3ForConditionalGeneration LongcatFlashNgramForCausalLM Qwen2MoeForCausalLM
""")
# Where these are not compiled by default, their own code calls the fused op.
FUSE_BY_HAND = _names("""
    DeepseekV32ForCausalLM Dots3NoteForCausalLM GlmMoeDsaForCausalLM HYV4FlashForCausalLM
    HYV4FlashVLForConditionalGeneration MiniMaxM3SparseForCausalLM
    MiniMaxM3SparseForConditionalGeneration MistralLarge4ForCausalLM Qwen3_5ForCausalLM
    Qwen3_5ForConditionalGeneration Qwen3_5MoeForCausalLM Qwen3_5MoeForConditionalGeneration
""")
# These bring all-reduces or workspaces of their own, which the planner has no model of.
OWN_ALL_REDUCE = _names("""
    BeamForCausalLM DeepseekV41ForCausalLM Inkling2ForConditionalGeneration
    Inkling2LoopForConditionalGeneration KimiK31ForConditionalGeneration
    KimiK3ForConditionalGeneration MuseSparkForCausalLM MuseSparkForConditionalGeneration
""")

_FIRST = Release(
    name="0.27",
    fusion_mib=_FUSION_MIB,
    tuned_eager_mib={},
    large_gpu_batched_tokens=8192,
    uncompiled_architectures=_names("""
        DeepSeekV4MTPModel DeepseekV4ForCausalLM InklingForCausalLM InklingForConditionalGeneration
        KimiK3ForConditionalGeneration KimiK3MTPModel KimiLinearForCausalLM
        MiniMaxM3SparseForCausalLM MiniMaxM3SparseForConditionalGeneration
    """),
    eager_by_default=False,
    checks_capacity=False,
    pass_takes_widest_model=False,
    buffer_alignment_bytes=16,
    uncompiled_graph_mode="NONE",
    graph_rules=None,
)
RELEASES = {_FIRST.name: _FIRST}
TESTED_RELEASES = ("0.27", "0.35", "0.36")


def _release(name: str, uncompiled: str = "", **changes: Any) -> None:
    """Adds the next release, by what it changed."""
    *_, last = RELEASES.values()
    names = last.uncompiled_architectures | _names(uncompiled)
    RELEASES[name] = replace(last, name=name, uncompiled_architectures=names, **changes)


_GB300_MIB = {("10.3", 4, 1): 80, ("10.3", 8, 1): 64, ("10.3", 8, 2): 64, ("10.3", 16, 4): 8}
_TP8_MIB = {(capability, 8, nodes): 128 for capability in ("10.0", "10.3") for nodes in (1, 2)}

_release("0.28", large_gpu_batched_tokens=16384)
_release(
    "0.29",
    """DeepseekV32ForCausalLM DeepseekV32MTPModel Dots3NoteForCausalLM Dots3NoteMTPModel
    GlmMoeDsaForCausalLM HYV4ForCausalLM HYV4MTPModel""",
    fusion_mib=_FUSION_MIB | {"10.3": _FUSION_MIB["10.3"] | {8: 4}},
    tuned_eager_mib=_GB300_MIB,
    eager_by_default=True,
    checks_capacity=True,
    pass_takes_widest_model=True,
    buffer_alignment_bytes=32,
    graph_rules="0.27-v2",
)
_release(
    "0.30",
    """DeepseekV41ForCausalLM DeepseekV4ForConditionalGeneration Glm5NextForCausalLM
    Glm5NextForConditionalGeneration Glm5NextMTPModel Qwen4ExpForCausalLM
    Qwen4ExpForConditionalGeneration Qwen4ExpMTP""",
    uncompiled_graph_mode="FULL_DECODE_ONLY",
)
_release("0.31")
_release("0.32")
_release(
    "0.33",
    """AliceAIForCausalLM BeamForCausalLM MuseSparkForConditionalGeneration Step5ForCausalLM
    Step5ForConditionalGeneration""",
    tuned_eager_mib=_GB300_MIB | _TP8_MIB,
)
_release(
    "0.34",
    """KimiK31ForConditionalGeneration MistralLarge4ForCausalLM MuseSparkForCausalLM
    Qwen3_5ForCausalLM Qwen3_5ForConditionalGeneration Qwen3_5MTP Qwen3_5MoeForCausalLM
    Qwen3_5MoeForConditionalGeneration Qwen3_5MoeMTP""",
    graph_rules="0.35",
)
_release(
    "0.35",
    """HYV4DFlyModel HYV4FlashForCausalLM HYV4FlashVLForConditionalGeneration
    Inkling2ForConditionalGeneration Inkling2LoopForConditionalGeneration MiniCPM5MoEForCausalLM""",
)
_release("0.36", "ErgoForCausalLM Qwen4MoeForConditionalGeneration")
