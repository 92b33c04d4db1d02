"""The platform: CPU tensors and gloo, with a GB200's compute capability."""

import ctypes
import importlib
import os
import sys

import torch
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

# torch must learn that there is no driver before the empty one is loaded. vLLM's extension then
# brings the schemas of the ops that its fusion patterns name.
torch.cuda.is_available()
ctypes.CDLL(os.environ["STAND_IN_DRIVER"], ctypes.RTLD_GLOBAL)
importlib.import_module("vllm._C_stable_libtorch")

# These decide about the all-reduce, and are told of a GPU. All others would try to use it.
SEES_A_GPU = frozenset(
    (
        "vllm.compilation.passes.pass_manager",
        "vllm.config.compilation",
        "vllm.distributed.device_communicators.flashinfer_all_reduce",
        "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm",
        "vllm.model_executor.layers.quantization.input_quant_fp8",
        "vllm.models.qwen3_5.nvidia.ops.fused_allreduce_norm_quant",
    )
)


def asker_sees_a_gpu():
    return sys._getframe(2).f_globals.get("__name__") in SEES_A_GPU


def answer(value):
    return classmethod(lambda *args, **kwargs: value)


class StandInPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    get_attn_backend_cls = answer(f"{__package__}.attention.TorchAttention")
    get_device_communicator_cls = answer(
        "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"
    )
    get_punica_wrapper = answer("vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU")
    get_device_name = answer("GB200 stand-in")
    get_device_total_memory = answer(8 << 30)
    get_current_memory_usage = answer(0)
    num_compute_units = answer(1)
    is_pin_memory_available = answer(False)
    opaque_attention_op = use_custom_op_collectives = use_custom_allreduce = answer(True)
    import_kernels = manual_seed_all = set_device = answer(None)

    def is_cuda(self):
        return torch.compiler.is_compiling() or asker_sees_a_gpu()  # a quantiser asks there

    def is_cpu(self):
        """vLLM 0.27 binds a drafter's KV cache only on platforms that it knows."""
        if torch.compiler.is_compiling():  # which cannot look at frames
            return False
        return sys._getframe(1).f_code.co_name == "bind_kv_cache"

    @classmethod
    def get_device_capability(cls, device_id=0):
        major, minor = os.environ.get("STAND_IN_CAPABILITY", "10.0").split(".")
        return DeviceCapability(int(major), int(minor))

    @classmethod
    def inference_mode(cls):
        return torch.no_grad()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.StandInWorker"
        compilation.compile_sizes = compilation.compile_sizes or []
