"""vLLM's own config and dispatch classes, run on a CPU, answering in fiar's terms."""

import ast
import contextlib
import functools
import importlib.metadata
import os
import pathlib
import types
from unittest import mock

from fiar.attention import Batch

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

IS_027 = importlib.metadata.version("vllm").startswith("0.27.")
RULES = ["0.27-v1", "0.27-v2"] if IS_027 else ["0.35"]


def configure(max_num_seqs, drafted, *, rules, role="target", capability=(10, 0), **settings):
    """A VllmConfig whose capture sizes vLLM has resolved. Takes the arguments of Dispatcher.

    The model and drafter are described, not loaded, and only the sizing step of the config runs.
    """
    import vllm.config.vllm as config_module
    from vllm.config import CompilationConfig, CompilationMode, ParallelConfig, VllmConfig

    names = {
        "capture_sizes": "cudagraph_capture_sizes",
        "prefill_token_sizes": "prefill_cudagraph_capture_token_sizes",
        "decode_request_sizes": "decode_cudagraph_capture_request_sizes",
    }
    config = object.__new__(VllmConfig)
    config.compilation_config = CompilationConfig(
        mode=CompilationMode.VLLM_COMPILE,
        cudagraph_mode=settings.get("cudagraph_mode", "FULL_AND_PIECEWISE"),
        **{names[name]: list(settings[name]) for name in names if name in settings},
    )
    config.compilation_config.splitting_ops = list(CompilationConfig._attention_ops)
    config.parallel_config = ParallelConfig()
    config.model_config = types.SimpleNamespace(
        enforce_eager=False, max_model_len=settings.get("max_model_len", 1 << 20)
    )
    config.scheduler_config = types.SimpleNamespace(
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=settings.get("max_num_batched_tokens", 8192),
    )
    config.speculative_config = drafted and types.SimpleNamespace(
        num_speculative_tokens=drafted,
        enforce_eager=False,
        enable_adaptive_verification=False,
        prefill_skip_draft_verification=False,
        uses_dynamic_speculative_decoding=lambda: False,
        speculator_config=types.SimpleNamespace(
            one_token_draft_decodes=role not in ("dflash", "dspark")
        ),
    )
    config.speculative_config = config.speculative_config or None
    with contextlib.ExitStack() as patches:
        if not IS_027:
            patches.enter_context(
                mock.patch.object(config_module, "current_platform", _platform(capability))
            )
        config._set_cudagraph_sizes()
        oracle_class = V1Oracle if rules == "0.27-v1" else ManagerOracle
        return oracle_class(config, role)


@functools.cache
def _platform(capability):
    """vLLM's CUDA platform cannot be imported without a driver, so its one method is compiled."""

    import vllm.platforms.interface as interface

    source = pathlib.Path(interface.__file__).with_name("cuda.py").read_text()
    (method,) = [
        node
        for node in ast.walk(ast.parse(source))
        if getattr(node, "name", None) == "get_cudagraph_capture_defaults"
    ]
    module = ast.parse("from __future__ import annotations\nclass Cuda(Platform): pass")
    module.body[1].body = [method]
    scope = {"Platform": interface.Platform}
    exec(compile(module, "cuda.py", "exec"), scope)
    scope["Cuda"].get_device_capability = classmethod(
        lambda cls, device_id=0: interface.DeviceCapability(*capability)
    )
    return scope["Cuda"]()


def _batch(mode, tokens, padded_requests, uniform, requests):
    name = "EAGER" if mode.name == "NONE" else mode.name
    return Batch(tokens, padded_requests or requests, bool(uniform), name)


def gather(dispatch_on_rank, ranks, patch_all_reduce):
    """Runs each rank twice: to learn what it adds to the all-reduce, and then with the sum."""
    parts = []
    with patch_all_reduce(lambda tensor, **_: parts.append(tensor.clone()) or _leave()):
        for rank in range(ranks):
            with contextlib.suppress(_Contributed):
                dispatch_on_rank(rank)
    with patch_all_reduce(lambda tensor, **_: tensor.copy_(sum(parts))):
        return [dispatch_on_rank(rank) for rank in range(ranks)]


class _Contributed(Exception):
    pass


def _leave():
    raise _Contributed


def _patch_all_reduce(module):
    @contextlib.contextmanager
    def patch(all_reduce):
        group = types.SimpleNamespace(
            cpu_all_reduce_=all_reduce, cpu_group=None, device_group=None, device="cpu"
        )
        with (
            mock.patch.object(module, "get_dp_group", lambda: group),
            mock.patch("torch.distributed.all_reduce", all_reduce),
        ):
            yield

    return patch


class ManagerOracle:
    """The V2 runner's CudaGraphManager, made with the arguments that each speculator gives it."""

    def __init__(self, config, role):
        from vllm.config import CUDAGraphMode
        from vllm.v1.worker.gpu import cudagraph_utils

        drafted, mode = config.num_speculative_tokens, config.compilation_config.cudagraph_mode
        lengths = {"standalone": drafted + 2, "dspark": drafted, "draft_step": 1}
        query_len, extra = lengths.get(role, drafted + 1), {}
        if role in ("draft_step", "dflash", "dspark"):
            has_full = mode.decode_mode() == CUDAGraphMode.FULL
            mode = CUDAGraphMode.FULL_DECODE_ONLY if has_full else CUDAGraphMode.NONE
        if not IS_027:
            query_len = {query_len: config.scheduler_config.max_num_seqs}
            if role == "draft_step":
                extra["decode_request_sizes"] = config.get_draft_decode_cudagraph_request_sizes()
        with (
            mock.patch.object(cudagraph_utils, "get_pp_group"),
            mock.patch.object(cudagraph_utils, "current_platform"),
        ):
            self.manager = cudagraph_utils.CudaGraphManager(config, "cpu", mode, query_len, **extra)
        self.manager._graphs_captured = True
        captured = self.manager._capture_descs.values()
        self.graph_tokens = tuple(sorted({d.num_tokens for descs in captured for d in descs}))

    def dispatch(self, requests, tokens, query_len, prefill=False, ranks=1, rank=0):
        from vllm.v1.worker import utils
        from vllm.v1.worker.gpu import cudagraph_utils, dp_utils

        if not requests:
            uniform = None
        elif IS_027:
            uniform = cudagraph_utils.get_uniform_token_count(requests, tokens, query_len)
        else:
            uniform = utils.get_uniform_decode_token_count(requests, tokens, query_len, not prefill)
        found, _ = dp_utils.dispatch_cg_and_sync_dp(
            self.manager, requests, tokens, uniform, ranks, rank
        )
        return _batch(
            found.cg_mode, found.num_tokens, found.num_reqs, found.uniform_token_count, requests
        )

    def agree(self, batches):
        from vllm.v1.worker.gpu import dp_utils

        return gather(
            lambda rank: self.dispatch(*batches[rank], ranks=len(batches), rank=rank),
            len(batches),
            _patch_all_reduce(dp_utils),
        )


class V1Oracle:
    """The V1 runner's own padding method, on a runner that holds only what the method reads."""

    def __init__(self, config, role):
        from vllm.v1.attention.backend import AttentionCGSupport
        from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher
        from vllm.v1.spec_decode.llm_base_proposer import SpecDecodeBaseProposer
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        query_len = 1 + config.num_speculative_tokens
        mode = config.compilation_config.resolve_cudagraph_mode_and_sizes(
            AttentionCGSupport.ALWAYS, "any", query_len
        )
        runner = self.runner = object.__new__(GPUModelRunner)
        runner.vllm_config, runner.uniform_decode_query_len = config, query_len
        runner.compilation_config = config.compilation_config
        runner.speculative_config = config.speculative_config
        runner.model_config = types.SimpleNamespace(is_encoder_decoder=False)
        runner.input_batch = types.SimpleNamespace(lora_id_to_lora_request={})
        config.observability_config = types.SimpleNamespace(cudagraph_metrics=False)
        runner.cudagraph_dispatcher = CudagraphDispatcher(config)
        if role == "target":
            runner.cudagraph_dispatcher.initialize_cudagraph_keys(mode, query_len)
        else:
            SpecDecodeBaseProposer.initialize_cudagraph_keys(runner, mode)
        captured = runner.cudagraph_dispatcher.cudagraph_keys.values()
        self.graph_tokens = tuple(sorted({d.num_tokens for descs in captured for d in descs}))

    def dispatch(self, requests, tokens, query_len, prefill=False, ranks=1, rank=0):
        parallel = self.runner.parallel_config = self.runner.vllm_config.parallel_config
        parallel.data_parallel_size, parallel.data_parallel_rank = ranks, rank
        mode, found, *_ = self.runner._determine_batch_execution_and_padding(
            tokens, requests, None, query_len, use_cascade_attn=False, allow_microbatching=False
        )
        return _batch(mode, found.num_tokens, found.num_reqs, found.uniform, requests)

    def agree(self, batches):
        from vllm.v1.worker import dp_utils

        return gather(
            lambda rank: self.dispatch(*batches[rank], ranks=len(batches), rank=rank),
            len(batches),
            _patch_all_reduce(dp_utils),
        )
