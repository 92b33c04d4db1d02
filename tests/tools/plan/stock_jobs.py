"""Jobs that run real, unpatched vLLM on the GPU stand-in, and report what it does.

They play rank 0 alone, over torch's fake process group, and stop each call at the kernel launch:
everything that decides about capacity lies before that.
"""

import gc
import logging
import traceback
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from tests.support.flashinfer_on_cpu import mnnvl_on_cpu, trtllm_on_cpu

OUTCOMES = {"is insufficient": "crash", "exceeds workspace": "crash", "misaligned": "fault"}


class Launched(Exception):
    pass


def stop_at_launch(*_):
    raise Launched


@contextmanager
def rank_zero(config):
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    tp, new_group = config.parallel_config.tensor_parallel_size, dist.new_group
    dist.init_process_group("fake", rank=0, world_size=tp, store=FakeStore())
    distributed.set_custom_all_reduce(False)
    with (
        mock.patch.object(dist, "new_group", lambda ranks, **_: new_group(ranks, backend="fake")),
        mock.patch(
            "vllm.distributed.parallel_state.in_the_same_node_as", lambda *_, **__: [True] * tp
        ),
        mock.patch(f"{distributed.__name__}.device_communicators.shm_broadcast.MessageQueue"),
        set_current_vllm_config(config),
        mnnvl_on_cpu(stop_at_launch) as device,
        trtllm_on_cpu(stop_at_launch, device),
    ):
        distributed.init_distributed_environment(tp, 0, "", 0, "fake")
        distributed.initialize_model_parallel(tp)
        yield


def engine_config(arguments):
    from vllm import EngineArgs, ModelRegistry

    if (arguments["speculative_config"] or {}).get("method") == "eagle3":
        name = "Eagle3Qwen3ForCausalLM"  # as a class, it is not inspected in a new interpreter
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    return EngineArgs(**arguments).create_engine_config()


class Process:
    """vLLM's passes and eager communicator, called as its compiled models would call them."""

    def __init__(self, config):
        from vllm.config.utils import replace

        self.config, self.passes, self.kept = config, {}, []
        self.configs = {"target": config, "drafter": config}
        speculation = config.speculative_config
        if speculation and speculation.method == "draft_model":  # as its loader does
            self.configs["drafter"] = replace(config, model_config=speculation.draft_model_config)

    def build_passes(self):
        from vllm.compilation.passes.fusion.allreduce_rms_fusion import AllReduceFusionPass

        compilation, built = self.config.compilation_config, {}
        if compilation.mode == 3 and compilation.pass_config.fuse_allreduce_rms:
            for source, config in self.configs.items():
                if id(config) not in built:
                    built[id(config)] = AllReduceFusionPass(config)
                self.passes[source] = built[id(config)]
        self.kept += built.values()  # a pass that is collected takes the workspace with it

    def restart(self):
        """No workspace and a new communicator. Compiled graphs keep their bounds."""
        from vllm import envs
        from vllm.distributed import get_tp_group
        from vllm.distributed.device_communicators import flashinfer_all_reduce as far

        far.destroy_fi_ar_workspace()
        group, is_on = get_tp_group().cpu_group, envs.VLLM_ALLREDUCE_USE_FLASHINFER
        self.eager = far.FlashInferAllReduce(group, "cpu") if is_on else None

    @property
    def buffer_bytes(self):
        from vllm.distributed.device_communicators import flashinfer_all_reduce as far

        workspace = far._fi_ar_workspace
        if workspace.backend == "trtllm":
            return workspace.metadata["lamport_comm_size"]
        return workspace.buffer_size_bytes

    def send(self, source, x, hand_written=False):
        """The path that takes `x` and a function that sends it, or (None, None)."""
        from vllm.model_executor.layers.fused_allreduce_gemma_rms_norm import _can_use_flashinfer

        if hand_written:
            ok, bound = _can_use_flashinfer(x, self.config.parallel_config.tensor_parallel_size)
            return ("hand-written", lambda: self.fused_op(x, bound)) if ok else (None, None)
        if fusion := self.passes.get(source):
            ranges = self.configs[source].compilation_config.get_compile_ranges()
            if fusion.is_applicable_for_range(next(span for span in ranges if len(x) in span)):
                return "fused", lambda: self.fused_op(x, fusion.max_token_num)
        if self.eager and self.eager.should_use_fi_ar(x):
            return "eager", lambda: self.eager.all_reduce(x)
        return None, None

    def fused_op(self, x, bound):
        from flashinfer.comm import AllReduceFusionPattern

        tp = self.config.parallel_config.tensor_parallel_size
        pattern = AllReduceFusionPattern.kARResidualRMSNorm
        torch.ops.vllm.flashinfer_trtllm_fused_allreduce_norm(
            x, torch.empty_like(x), x.new_empty(x.shape[1]), 1e-6, tp, True, True, bound, pattern
        )

    def call(self, source, tokens, hidden, hand_written=False):
        """(path, "ok" | "crash" | "fault"), or (None, "other") off FlashInfer."""
        path, send = self.send(source, rows(tokens, hidden), hand_written)
        try:
            if send:
                send()
        except Launched:
            return path, "ok"
        except (ValueError, AssertionError) as error:
            for words, outcome in OUTCOMES.items():
                if words in str(error):
                    return path, outcome
            raise
        return path, "other"


def rows(tokens, hidden):
    return torch.empty(tokens, hidden, dtype=torch.bfloat16)


def play(arguments, plays):
    """For each (order, warm-up calls, probes): the buffer, and what becomes of each probe."""
    config, results = engine_config(arguments), []
    with rank_zero(config):
        process = Process(config)
        for order, warm_up, probes in plays:
            process.restart()
            if order == "hand-written":
                process.call("target", 1, config.model_config.get_hidden_size(), True)
            if order in ("first", "hand-written"):
                process.build_passes()
            for call in warm_up:
                process.call(*call)
            results.append(
                (process.buffer_bytes, {probe: process.call(*probe) for probe in probes})
            )
    return results


def workspace_survives_a_pass(arguments):
    from vllm.distributed.device_communicators import flashinfer_all_reduce as far

    config = engine_config(arguments)
    with rank_zero(config):
        process = Process(config)
        process.build_passes()
        assert process.buffer_bytes
        del process
        gc.collect()
        return far._fi_ar_workspace is not None


def log_errors(arguments):
    """Provokes each message in the installed packages, and logs it through vLLM's logger."""
    from flashinfer.comm import trtllm_ar
    from flashinfer.comm.allreduce import TRTLLMAllReduceFusionWorkspace
    from vllm import __version__
    from vllm.logger import init_logger

    config, logger = engine_config(arguments), init_logger("vllm.worker")
    logger.info("Initializing a V1 LLM engine (v%s) with config: %s", __version__, config)
    made = {"tp_size": 8, "max_token_num": 8192, "hidden_dim": 2048, "use_fp32_lamport": False}
    check = trtllm_ar.check_trtllm_allreduce_fusion_workspace_metadata
    with rank_zero(config):
        process = Process(config)
        for provoke in (
            lambda: process.fused_op(rows(32, 512), 73),
            lambda: process.fused_op(rows(7, 7168), 73),
            lambda: process.fused_op(rows(128, 7168), 73),
            lambda: check(6554, 2560, 8, torch.bfloat16, made),
            lambda: check(1, 2560, 8, torch.float32, made),
        ):
            try:
                provoke()
            except Launched:
                pass
            except (ValueError, AssertionError):
                logger.error("WorkerProc hit an exception.\n%s", traceback.format_exc())
    asked = mock.Mock(metadata=made)
    TRTLLMAllReduceFusionWorkspace.is_buffer_size_sufficient(asked, 8, 9000, 2048, torch.bfloat16)
    logging.shutdown()


def defaults(gpus, world_sizes):
    """For each (capability, GiB, GPUs a node): the batch defaults, and the limits by world size."""
    from vllm import EngineArgs, envs
    from vllm.config.compilation import PassConfig
    from vllm.distributed.device_communicators import flashinfer_all_reduce as far
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    results = []
    for capability, memory_gib, per_node in gpus:
        limits = {}
        with (
            mock.patch.dict("os.environ", STAND_IN_CAPABILITY=capability),
            mock.patch.object(
                current_platform, "get_device_total_memory", return_value=memory_gib << 30
            ),
            mock.patch.object(
                current_platform, "get_device_name", return_value="A100" * (capability == "8.0")
            ),
        ):
            batch = [
                defaults[UsageContext.OPENAI_API_SERVER]
                for defaults in EngineArgs.get_batch_defaults(8)
            ]
            for tp in world_sizes:
                with (
                    mock.patch.object(far.dist, "get_world_size", return_value=tp),
                    mock.patch.object(far.dist, "get_rank", return_value=0),
                    mock.patch.object(
                        far, "_node_count", return_value=-(-tp // per_node), create=True
                    ),
                ):
                    eager = getattr(
                        far.FlashInferAllReduce(None, "cpu"), "max_workspace_size", None
                    )
                limits[tp] = PassConfig().flashinfer_max_size(tp), eager
        results.append((batch, limits))
    return envs.VLLM_ALLREDUCE_USE_FLASHINFER, results


def architecture_lists():
    """The models that are not compiled by default, and on 0.27 those that run on the V2 runner."""
    import inspect
    import re

    from vllm.config import vllm

    if hasattr(vllm, "DEFAULT_BREAKABLE_CUDAGRAPH_ARCHITECTURES"):
        return vllm.DEFAULT_BREAKABLE_CUDAGRAPH_ARCHITECTURES | vllm._QWEN3_5_ARCHITECTURES, None
    source = inspect.getsource(vllm.VllmConfig.__post_init__)
    listed = source.partition('"VLLM_USE_BREAKABLE_CUDAGRAPH" not in')[2].partition("for a in")[0]
    return set(re.findall(r'"(\w+)"', listed)), vllm.DEFAULT_V2_MODEL_RUNNER_ARCHITECTURES
