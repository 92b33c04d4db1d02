"""Holds one worker up before it replays a decode step's graph, and records what its engine does."""

import logging
import socket
import tempfile
import time
from pathlib import Path

import torch
import wrapt

from tests.vllm_gpu.cases import REQUESTS

LATE_RANK = 1
GOOD_STEPS = 3  # the prefill and two decode steps
DEADLINE_S = 3
# The late rank wakes before fiar ends the other. So the failed step's tokens reach the host even if
# NCCL gathers its logits, and the guard must stop them there.
STALL_S = 8


def observe(llm):
    """Fails the engine. Times count from the start of the stall, or are None if never."""
    seen = {"expected": [], "tokens": [], "error": None, "host": socket.gethostname()}
    with tempfile.TemporaryDirectory() as folder:
        try:
            _stream(llm, "rehearsal", seen["expected"])
            llm.collective_rpc("plan_stall", args=(folder,))
            _stream(llm, "stalled", seen["tokens"])
        except Exception as error:
            _note(folder, "raised")
            logging.getLogger(__name__).exception("generation raised")
            seen["error"] = str(error)
        times_s = {path.name: float(path.read_text()) for path in Path(folder).glob("*.time")}
    start_s = times_s.get("stalled.time")
    for event in "stalled", "logged", "raised":
        time_s = times_s.get(f"{event}.time")
        seen[f"{event}_s"] = None if None in (start_s, time_s) else time_s - start_s
    return seen


def plan(worker, folder):
    """In each worker. The deadline is cut only once all ranks have finished the good steps."""
    from vllm.distributed import get_tp_group

    from fiar.vllm.worker import workspace

    steps, is_due = 0, False

    def execute_model(original, _, args, kwargs):
        nonlocal steps, is_due
        is_due = False
        if args[0].total_num_scheduled_tokens:
            if steps == GOOD_STEPS:
                torch.cuda.synchronize()
                get_tp_group().barrier()
                workspace().allreduce.timeout_s = DEADLINE_S  # serving never raises it again
                is_due = worker.rank == LATE_RANK
            steps += 1
        return original(*args, **kwargs)

    def replay(original, _, args, kwargs):
        nonlocal is_due
        if is_due:
            is_due = False
            _note(folder, "stalled")
            time.sleep(STALL_S)
        return original(*args, **kwargs)

    def note_the_naming(record):
        if f"tensor-parallel rank {LATE_RANK} " in record.getMessage():
            _note(folder, "logged")
        return True

    wrapt.wrap_function_wrapper(worker, "execute_model", execute_model)
    wrapt.wrap_function_wrapper(torch.cuda.CUDAGraph, "replay", replay)
    if worker.rank == 0:
        logging.getLogger("fiar").addFilter(note_the_naming)


def _stream(llm, name, tokens):
    """Step by step, since `generate` drops the tokens that came before an error."""
    from vllm import SamplingParams

    prompt, length = REQUESTS[0]
    sampling = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, detokenize=False)
    llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
    while llm.llm_engine.has_unfinished_requests():
        for output in llm.llm_engine.step():
            tokens[:] = output.outputs[0].token_ids


def _note(folder, event):
    """In a file, since a failed engine answers no call. A host's processes share this clock."""
    partial = Path(folder, event)
    partial.write_text(str(time.monotonic()))
    partial.replace(partial.with_suffix(".time"))
