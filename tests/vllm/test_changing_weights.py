"""Compiled engines on fiar's GEMM, while LoRA and reloads change what their layers compute."""

import json
import multiprocessing
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from fiar.gemm import kernel
from tests.vllm.calls import ON
from tests.vllm.device import models
from tests.vllm.test_linears import stand_in_for_the_kernel
from tests.vllm.test_quantised_engine import stand_in_for_fp8_layers
from tests.vllm_gpu import models as checkpoints

pytestmark = [pytest.mark.release, pytest.mark.since((0, 36)), pytest.mark.timeout(1500)]


def save_adapter(folder, checkpoint):
    generator, tensors, targets = torch.Generator().manual_seed(0), {}, ["v_proj", "down_proj"]
    for name, weight in checkpoint.tensors.items():
        if name.endswith(tuple(f"{target}.weight" for target in targets)):
            layer, (n, k) = f"base_model.model.{name.removesuffix('.weight')}", weight.shape
            tensors[f"{layer}.lora_A.weight"] = torch.randn(8, k, generator=generator) / k**0.5
            tensors[f"{layer}.lora_B.weight"] = torch.randn(n, 8, generator=generator) / 4
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def with_layers_swapped(checkpoint):
    """Only linear layers' tensors move, so a stale copy of those would undo all of the change."""
    tensors = dict(checkpoint.tensors)
    for name in checkpoint.tensors:
        if "layers.0." in name and "_proj" in name:
            other = name.replace("layers.0.", "layers.1.")
            tensors[name], tensors[other] = tensors[other], tensors[name]
    return checkpoints.Checkpoint(checkpoint.config, tensors)


def count_launches():
    """Returns a counter that the forked workers share."""
    stand_in_for_the_kernel()
    launches, launch = multiprocessing.Value("i"), kernel.launch

    def counted(*arguments):
        with launches.get_lock():
            launches.value += 1
        launch(*arguments)

    kernel.launch = counted
    return launches


def change_weights(folder, is_fp8, more):
    """The prompt's logprobs at each stage, and the launches of fiar's GEMM in each."""
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    launches, _library = count_launches(), is_fp8 and stand_in_for_fp8_layers()
    logprobs, counts, prompt = {}, {}, list(range(40, 56))
    arguments = models.engine_arguments(f"{folder}/first", 2, max_tokens=128, **more)
    llm = LLM(**arguments, enable_lora=True)

    def score(stage, adapter=None):
        launches.value = 0
        sampling = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [answer] = llm.generate({"prompt_token_ids": prompt}, sampling, lora_request=adapter)
        steps = zip(answer.prompt_logprobs[1:], prompt[1:], strict=True)
        logprobs[stage] = [step[token].logprob for step, token in steps]
        counts[stage] = launches.value

    try:
        score("first")
        score("adapter", LoRARequest("adapter", 1, f"{folder}/adapter"))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": f"{folder}/second"})
        score("second")
        llm.collective_rpc("reset_weights")  # a CPU cannot sleep, and level 2 loses the weights
        llm.collective_rpc("reload_weights", kwargs={"weights_path": f"{folder}/first"})
        score("woken")
    finally:
        llm.llm_engine.engine_core.shutdown()
    return logprobs, counts


@pytest.mark.parametrize("form", ["qwen3", "qwen3_block_fp8"])
def test_an_adapter_and_reloaded_weights_take_effect(host, form):
    folder, checkpoint = Path(host.folder, f"changing-{form}"), getattr(checkpoints, form)(256)
    checkpoint.save(folder / "first")
    with_layers_swapped(checkpoint).save(folder / "second")
    save_adapter(folder / "adapter", checkpoint)
    job, env = (change_weights, folder, "fp8" in form), ON | {"FIAR_BACKEND": "host"}
    ours, launches = host.run(*job, {}, env=env | {"FIAR_GEMM": "always"})
    assert set(launches.values()) == {16}  # two ranks, two decoder layers, four GEMMs
    assert ours["woken"] == ours["first"]
    for stage in "adapter", "second":
        assert ours[stage] != pytest.approx(ours["first"], abs=0.5), stage
    if form == "qwen3":  # the FP8 stand-ins are made for compiled engines
        eager = {"compilation_config": {"mode": 0, "custom_ops": ["none"]}, "enforce_eager": True}
        theirs, _ = host.run(*job, eager, env=env | {"FIAR_GEMM": "off"})
        for stage, logprobs in ours.items():
            assert logprobs == pytest.approx(theirs[stage], abs=0.15), stage
