"""A `vllm serve` command with its model configs, and what one release makes of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from fiar.attention.padding_graphs import capped_sizes, prefill_grid, request_grid
from fiar.capacity import parse_bytes
from fiar.errors import UsageError
from fiar.serving import vllm_releases as releases
from fiar.serving.config_files import ModelConfig, merged
from fiar.serving.demands import STANDALONE, Deployment, GraphSettings, SizeLimits
from fiar.serving.gpus import GpuModel
from fiar.serving.hidden_sizes import (
    MAX_COUNT,
    HiddenSizes,
    architectures,
    read_count,
    read_dtype,
    read_hidden_sizes,
    settings,
)
from fiar.tools.plan.flags import (
    Arguments,
    Flags,
    one_of,
    read_counts,
    read_dtype_flag,
    read_limit,
    read_object,
    read_text,
    read_truth,
)
from fiar.tools.plan.server_command import ServerCommand
from fiar.tools.plan.speculation import Speculation, load_speculation, speculative_config

EAGER_SWITCH, BACKEND = "VLLM_ALLREDUCE_USE_FLASHINFER", "VLLM_FLASHINFER_ALLREDUCE_BACKEND"
_EXPERT_KEYS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
_BATCHED_ALL2ALL = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")
_BATCHED_ALL2ALL_TOKENS = 256
_COMPILE_MODES = ("none", "stock_torch_compile", "dynamo_trace_once", "vllm_compile", *"0123")
_GRAPH_MODES = {"0": "NONE", "1": "PIECEWISE", "2": "FULL"}
_MAX_CAPTURE_SIZES = 4096
# These take each rank's share of the tokens, so a model that uses them keeps its tokens sharded.
_SHARDING_MOE_BACKENDS = ("deep_gemm_mega_moe", "flashinfer_moe_ep")

FLAGS: Flags = {
    "--model": read_text,
    "--config": read_text,
    "--revision": read_text,
    "--hf-config-path": read_text,
    "--hf-overrides": read_object,
    "--language-model-only": read_truth,
    "--dtype": read_dtype_flag,
    "--tensor-parallel-size -tp --tp": read_count,
    "--pipeline-parallel-size -pp": read_count,
    "--prefill-context-parallel-size -pcp": read_count,
    "--decode-context-parallel-size -dcp": read_count,
    "--data-parallel-size -dp": read_count,
    "--enable-expert-parallel -ep": read_truth,
    "--moe-backend": read_text,
    "--kernel-config": read_object,
    "--all2all-backend": read_text,
    "--nnodes -n": read_count,
    "--spec-model --draft --speculative-model": read_text,
    "--spec-method": read_text,
    "--spec-tokens --num-speculative-tokens": read_count,
    "--speculative-config -sc": read_object,
    "--max-num-seqs": read_limit,
    "--max-num-batched-tokens": read_limit,
    "--max-model-len": read_limit,
    "--enable-chunked-prefill": read_truth,
    "--performance-mode": one_of("balanced", "interactivity", "throughput"),
    "--enforce-eager": read_truth,
    "--optimization-level -O": one_of("0", "1", "2", "3"),
    "--compilation-config -cc": read_object,
    "--cudagraph-capture-sizes": read_counts,
    "--max-cudagraph-capture-size": read_limit,
    "--disable-custom-all-reduce": read_truth,
    "--enable-sleep-mode": read_truth,
    "--enable-dbo": read_truth,
    "--ubatch-size": read_text,
    "--additional-config": read_object,
    "--monokernel": read_truth,
}


def shards_tokens(given: SimpleNamespace) -> bool:
    """Whether experts take sharded tokens, with a reduce-scatter in the all-reduce's place."""
    backend = str(given.moe_backend or (given.kernel_config or {}).get("moe_backend"))
    is_sharding = backend.lower().replace("-", "_").startswith(_SHARDING_MOE_BACKENDS)
    return bool(given.enable_expert_parallel) and (
        is_sharding or (given.data_parallel_size or 1) > 1
    )


@dataclass(frozen=True)
class VllmServer:
    command: ServerCommand
    flags: SimpleNamespace
    gpu: GpuModel
    release: releases.Release
    target: ModelConfig
    speculation: Speculation
    compilation: dict[str, Any]  # --compilation-config and its pass_config, in one
    gaps: list[str]  # what could not be read, and may change any verdict

    def switch(self, name: str, default: bool = False) -> bool:
        value = self.command.variable(name)
        return read_truth(value, name) if value else default

    def has_pass(self, key: str) -> bool | None:
        """None leaves it to vLLM's default."""
        value = self.compilation.get(key)
        return None if value is None else read_truth(str(value), key)

    def sizes(self, key: str) -> tuple[int, ...] | None:
        if (sizes := self.compilation.get(key)) is None:
            return None
        if not isinstance(sizes, list) or len(sizes) > _MAX_CAPTURE_SIZES:
            raise UsageError(f"{key} must be a list of at most {_MAX_CAPTURE_SIZES} numbers")
        return tuple(read_count(size, f"each of {key}") for size in sizes)

    def with_variables(self, variables: dict[str, str]) -> "VllmServer":
        return replace(self, command=self.command.with_variables(variables))

    @property
    def backend(self) -> str:
        return one_of("auto", "mnnvl", "trtllm")(self.command.variable(BACKEND) or "auto", BACKEND)

    @property
    def tp(self) -> int:
        return self.flags.tensor_parallel_size

    @property
    def nodes(self) -> int:
        """The hosts that one tensor-parallel group spans."""
        flags = self.flags
        ranks = self.tp * (flags.pipeline_parallel_size or 1) * (flags.data_parallel_size or 1)
        ranks *= flags.prefill_context_parallel_size or 1
        per_node = max(ranks // flags.nnodes, 1) if flags.nnodes else self.gpu.per_node
        return -(-self.tp // per_node)

    @property
    def is_compiled(self) -> bool:
        is_off = self.flags.enforce_eager or self.switch("TORCH_COMPILE_DISABLE")
        mode = one_of(*_COMPILE_MODES)(str(self.compilation["mode"]), "mode")
        return mode in ("3", "vllm_compile") and not (is_off or self._has_breakable_graphs)

    @property
    def is_specialised(self) -> bool:
        backend = (self.flags.additional_config or {}).get("decode_backend")
        return self.flags.monokernel or backend == "latency_specialized"

    @property
    def has_microbatches(self) -> bool:
        return self.flags.enable_dbo or self.flags.ubatch_size not in (None, "0", "1")

    @property
    def tuned_eager_bytes(self) -> int | None:
        size_mib = self.release.tuned_eager_mib.get((self.gpu.capability, self.tp, self.nodes))
        return size_mib << 20 if size_mib and self.backend != "trtllm" else None

    def is_one_of(self, names: frozenset[str]) -> bool:
        return bool(architectures(self.target.values) & names)

    def deployment(self) -> Deployment:
        requests, tokens = batch_limits(self.flags, self.release, self.gpu, self.target)
        drafter = self.speculation.drafter
        stated = read_dtype(self.target.values, self.target.file)
        return Deployment(
            tp=self.tp,
            dtype=self.flags.dtype or ("float16" if stated == "float16" else "bfloat16"),
            target=self._hidden_sizes(self.target),
            limits=self._limits(),
            max_num_seqs=requests,
            max_num_batched_tokens=tokens,
            drafter=self._hidden_sizes(drafter) if drafter else None,
            method=self.speculation.method,
            num_speculative_tokens=self.speculation.tokens,
            graphs=self._graphs(requests, tokens),
            widens_fusion=self._fusion_bytes is None and not self.has_microbatches,
            batch_invariant=self.switch("VLLM_BATCH_INVARIANT"),
        )

    def other_traffic(self) -> list[str]:
        """The kinds of parallelism that may put other collectives in the all-reduce's place."""
        flags = self.flags
        kinds = {
            "expert parallelism": flags.enable_expert_parallel,
            "data-parallel attention": (flags.data_parallel_size or 1) > 1 and self._has_experts,
            "sequence parallelism": self.has_pass("enable_sp") or self.has_pass("fuse_gemm_comms"),
            "decode context parallelism": (flags.decode_context_parallel_size or 1) > 1,
            "prefill context parallelism": (flags.prefill_context_parallel_size or 1) > 1,
        }
        return [kind for kind, is_on in kinds.items() if is_on]

    def notes(self) -> Iterator[str]:
        """What was assumed, and what a reader might not expect."""
        dtype, drafter = self.deployment().dtype, self.speculation.drafter
        stated = read_dtype(self.target.values, self.target.file)
        if not self.flags.dtype and stated != dtype:
            yield f"The config gives {stated or 'no dtype'}: assumed {dtype}, as vLLM does."
        yield from self.speculation.notes
        own = drafter and read_dtype(drafter.values, drafter.file)
        if own not in (None, stated, dtype):
            yield f"The drafter's config says {own}; it runs in the target's {dtype}."
        if self.flags.performance_mode == "interactivity":
            yield "The graph sizes leave out that interactivity captures every count to 32."

    @property
    def _has_experts(self) -> bool:
        return any(value for _, value in settings(self.target.values, *_EXPERT_KEYS))

    @property
    def _has_breakable_graphs(self) -> bool:
        """Piecewise graphs that need no compiler, and so switch it off."""
        default = self.is_one_of(self.release.uncompiled_architectures)
        return self.switch("VLLM_USE_BREAKABLE_CUDAGRAPH", default)

    @property
    def _fusion_bytes(self) -> int | None:
        size = self.compilation.get(key := "fi_allreduce_fusion_max_size_mb")
        if size is None:
            return None
        return parse_bytes(size if str(size)[-1:].isalpha() else f"{size}MiB", key)

    def _count(self, key: str) -> int:
        return read_count(self.compilation[key], key) if self.compilation.get(key) else 0

    def _hidden_sizes(self, config: ModelConfig) -> HiddenSizes:
        sizes = read_hidden_sizes(config.values, config.file)
        return replace(sizes, has_encoder=False) if self.flags.language_model_only else sizes

    def _limits(self) -> SizeLimits:
        default = self.release.fusion_bytes(self.gpu, self.tp)
        fuses = self.is_compiled and self.has_pass("fuse_allreduce_rms") is not False
        fuses &= self.gpu.has_multicast and self.tp in releases.FUSION_WORLD_SIZES
        is_eager = default and self.switch(EAGER_SWITCH, self.release.eager_by_default)
        is_eager = is_eager and not self.switch("VLLM_BATCH_INVARIANT")
        return SizeLimits(
            fusion_bytes=(self._fusion_bytes or default) if fuses else None,
            helper_bytes=default,
            eager_bytes=(self.tuned_eager_bytes or default) if is_eager else None,
        )

    def _graphs(self, requests: int, tokens: int) -> GraphSettings:
        mode, capability = str(self.compilation["cudagraph_mode"]).upper(), self.gpu.capability
        mode = "NONE" if self.flags.enforce_eager else _GRAPH_MODES.get(mode, mode)
        if "PIECEWISE" in mode and not (self.is_compiled or self._has_breakable_graphs):
            mode = self.release.uncompiled_graph_mode if "FULL" in mode else "NONE"
        shared = self.sizes("cudagraph_capture_sizes")
        if shared is None and (most := self._count("max_cudagraph_capture_size")):
            shared = capped_sizes(most, tokens)
        rules = self.release.graph_rules or ("0.27-v2" if self._runs_on_v2() else "0.27-v1")
        if rules != "0.35":  # there is only the one list of sizes
            return GraphSettings(rules, capability, mode, shared)
        prefill = self.sizes("prefill_cudagraph_capture_token_sizes")
        if prefill is None and (most := self._count("max_prefill_cudagraph_capture_tokens")):
            prefill = prefill_grid(min(most, tokens))
        decode = self.sizes("decode_cudagraph_capture_request_sizes")
        if decode is None and (most := self._count("max_decode_cudagraph_capture_requests")):
            decode = request_grid(min(most, requests))
        return GraphSettings(rules, capability, mode, shared, prefill, decode)

    def _runs_on_v2(self) -> bool:
        method = self.speculation.method
        needs_v1 = method == STANDALONE or (method and not self.speculation.drafter)
        prefers_v2 = not self._has_experts or self.is_one_of(releases.V2_ARCHITECTURES_027)
        default = method == "dspark" or (prefers_v2 and not needs_v1)
        return self.switch("VLLM_USE_V2_MODEL_RUNNER", default)


def load_server(
    command: ServerCommand, arguments: Arguments, gpu: GpuModel, release: releases.Release
) -> VllmServer:
    flags, gaps, speculative = arguments.flags, [*arguments.gaps], speculative_config(arguments)
    target = command.load_config(flags.hf_config_path or flags.model, flags.revision)
    match target.values:  # given a drafter, vLLM serves the model that it was trained for
        case {"speculators_config": {"verifier": {"name_or_path": str(verifier)}}}:
            try:
                speculative["model"], target = target.model, command.load_config(verifier)
            except UsageError as error:
                gaps.append(f"the model is a drafter, and {error.args[0]}")
        case {"speculators_config": _}:
            gaps.append("the model is a drafter: give its target as MODEL, and it as --draft")
    allocator = command.variable("PYTORCH_CUDA_ALLOC_CONF") + command.variable("PYTORCH_ALLOC_CONF")
    if "expandable_segments:True" in allocator and not flags.disable_custom_all_reduce:
        gaps.append("with expandable_segments:True, vLLM's own all-reduce may abort after capture")
    target = replace(target, values=merged(target.values, flags.hf_overrides or {}))
    speculation = load_speculation(command, target, flags.revision, speculative)
    return VllmServer(command, flags, gpu, release, target, speculation, _compilation(flags), gaps)


def _compilation(flags: SimpleNamespace) -> dict[str, Any]:
    """The optimization level fills in what the config and its own flags leave open."""
    level, config = int(flags.optimization_level or 2), flags.compilation_config or {}
    passes = config.get("pass_config") or {}
    if not isinstance(passes, dict):
        raise UsageError(f"pass_config must be a JSON object, not {passes!r:.60}")
    given = [*config.items(), *passes.items()]
    given += [item for item in vars(flags).items() if "cudagraph_capture" in item[0]]
    defaults = {
        "mode": 3 if level else 0,
        "cudagraph_mode": level if level < 2 else "FULL_AND_PIECEWISE",
        "fuse_allreduce_rms": False if level < 2 else None,
    }
    return defaults | {key: value for key, value in given if value is not None}


def batch_limits(
    flags: SimpleNamespace,
    release: releases.Release,
    gpu: GpuModel,
    target: ModelConfig | None = None,
) -> tuple[int, int]:
    """The most requests and tokens in a batch."""
    factor = 2 if flags.performance_mode == "throughput" else 1
    requests, tokens = release.default_batch(gpu)
    requests = flags.max_num_seqs or factor * requests
    if flags.all2all_backend in _BATCHED_ALL2ALL and (flags.data_parallel_size or 1) > 1:
        tokens = _BATCHED_ALL2ALL_TOKENS
    tokens *= factor
    stated = settings(target.values if target else {}, "max_position_embeddings")
    lengths = (min(length, MAX_COUNT) for _, length in stated if type(length) is int and length > 0)
    if longest := flags.max_model_len or next(lengths, None):
        if flags.enable_chunked_prefill is False:
            tokens = max(tokens, longest)
        tokens = min(tokens, requests * longest)
    tokens = flags.max_num_batched_tokens or tokens
    return min(requests, tokens), tokens
