"""The deployments, and the requests that each serves."""

import hashlib
import importlib.metadata
import json
import random
from collections.abc import Callable
from dataclasses import dataclass

from tests.vllm_gpu import models

DRAFT_TOKENS = 3
# Prompt and answer lengths. The first batch is larger than any graph, and the answers end one by
# one, so that graphs of several sizes are replayed, some with padding.
_LENGTHS = ((3, 8), (9, 10), (30, 12), (100, 6), (2, 8), (5, 10), (17, 12), (60, 16))
REQUESTS = [
    (random.Random(prompt).choices(range(models.VOCABULARY), k=prompt), answer)
    for prompt, answer in _LENGTHS
]


@dataclass(frozen=True)
class Case:
    name: str
    tp: int
    make_target: Callable[[int], models.Checkpoint]
    hidden: int
    drafter_hidden: int | None = None
    patterns: tuple[str, ...] = ("norm",)  # fiar must serve these at each hidden size
    weights: str = "bf16"
    fusion_limit_mib: float | None = None
    linear_backend: str = "torch"
    passes_off: tuple[str, ...] = ()
    stalls: bool = False  # a rank of fiar's engine does, once the answers are in

    @property
    def hidden_sizes(self):
        return [size for size in (self.hidden, self.drafter_hidden) if size]

    def save_models(self, folder):
        target = self.make_target(self.hidden)
        target.save(folder / "target")
        if self.drafter_hidden:
            models.widened(target, self.drafter_hidden).save(folder / "drafter")

    def arguments(self, folder, stock):
        """For `vllm.LLM`. Stock vLLM sums over NCCL, and normalises apart."""
        drafter = {
            "method": "draft_model",
            "model": f"{folder}/drafter",
            "num_speculative_tokens": DRAFT_TOKENS,
            "attention_backend": "TRITON_ATTN",
        }
        passes = dict.fromkeys(self.passes_off, False)
        if stock:
            passes["fuse_allreduce_rms"] = False
        elif self.fusion_limit_mib:
            passes["fi_allreduce_fusion_max_size_mb"] = self.fusion_limit_mib
        return {
            "model": f"{folder}/target",
            "speculative_config": drafter if self.drafter_hidden else None,
            "tensor_parallel_size": self.tp,
            "distributed_executor_backend": "mp",
            "worker_cls": "tests.vllm_gpu.worker.TracedWorker",
            "disable_custom_all_reduce": True,  # it needs a GPU per rank
            "skip_tokenizer_init": True,
            "logprobs_mode": "raw_logits",
            "max_logprobs": models.VOCABULARY,
            "disable_log_stats": False,  # they count the accepted drafts
            "enable_prefix_caching": False,
            "max_model_len": 256,
            "max_num_batched_tokens": 256,
            "max_num_seqs": 4,
            "kv_cache_memory_bytes": 64 << 20,
            "gpu_memory_utilization": 0.02,
            # Kernels that compile in seconds and need no tuning, which a shared GPU would skew.
            "attention_backend": "TRITON_ATTN",
            "kernel_config": {
                "moe_backend": "triton",
                "linear_backend": self.linear_backend,
                "enable_jit_warmup": False,
                "enable_cutedsl_warmup": False,
                "enable_flashinfer_autotune": False,
            },
            "compilation_config": {
                "prefill_cudagraph_capture_token_sizes": [16, 32],
                "decode_cudagraph_capture_request_sizes": [1, 4],
                "pass_config": passes,
                "inductor_compile_config": {
                    "combo_kernels": False,
                    "triton.autotune_pointwise": False,
                },
            },
        }

    def fingerprint(self, folder):
        """Of what stock vLLM's answers depend on, rounding aside."""
        recipe = [importlib.metadata.version("vllm"), self.arguments("", stock=True), REQUESTS]
        digest = hashlib.sha256(json.dumps(recipe).encode())
        for path in sorted(folder.glob("*/*")):
            digest.update(path.read_bytes())
        return digest.hexdigest()[:16]


CASES = {
    case.name: case
    for case in (
        # Its tensors have three dimensions. The limit leaves the large batches to the plain sum.
        Case(
            *("llama", 2, models.llama, 4096, None, ("norm", "sum")),
            fusion_limit_mib=0.25,
            stalls=True,
        ),
        Case("moe-fp8", 2, models.qwen3_moe_fp8, 2048, None, ("norm", "fp8"), "fp8"),
        Case("speculative", 8, models.qwen3, 4096, drafter_hidden=7168),
        # The quantiser is a custom op here. Stock runs it apart from the norm, whose rounding it
        # then sees, as fiar's does. torch's block GEMM cannot be compiled for every batch size.
        Case(
            *("block-fp8", 2, models.qwen3_block_fp8, 2048, None, ("fp8-group",), "fp8"),
            linear_backend="triton",
            passes_off=("fuse_norm_quant", "fuse_act_quant"),
        ),
        # On Hopper, vLLM's own choice of GEMM has the quantiser inside.
        Case(
            *("block-fp8-auto", 2, models.qwen3_block_fp8, 2048, None, ("fp8-group",), "fp8"),
            linear_backend="auto",
        ),
        # Here it is written out in torch.
        Case("token-fp8", 2, models.qwen3_token_fp8, 2048, None, ("fp8-token",), "fp8"),
    )
}
