"""vLLM's GPU worker, able to share a GPU with other ranks, to trace its kernels, and to stall."""

import json
import os
import tempfile
from pathlib import Path

import torch
from vllm.v1.worker.gpu_worker import Worker

from tests.vllm_gpu import stall
from tests.vllm_gpu.trace import count_launches


class TracedWorker(Worker):
    def init_device(self):
        gpus = torch.cuda.device_count()
        if gpus < self.parallel_config.world_size:
            # NCCL lets two ranks use one GPU only if it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"rank{self.rank}"
            self.local_rank %= gpus
            self.parallel_config.assigned_physical_gpu_ids = None
        super().init_device()

    def plan_stall(self, folder):
        stall.plan(self, folder)

    def start_trace(self):
        """On the first rank alone: an all-reduce runs the same kernel on all."""
        if self.rank == 0:
            self.trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self.trace.start()

    def finish_trace(self):
        if self.rank != 0:
            return None
        torch.cuda.synchronize()
        self.trace.stop()
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "trace.json")
            self.trace.export_chrome_trace(str(path))
            return count_launches(json.loads(path.read_text())["traceEvents"])
