"""Tokens a second of a Transformers model, sharded on the CPU and compiled, with and without fiar.

torchrun --nproc-per-node 3 -m benchmarks.transformers_tp
"""

import argparse
import json
import statistics
import time
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import fiar
import fiar.eager
from fiar.fusion import FusionPass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."
NEW_TOKENS = 48


def generate(model: Any, tokenizer: Any) -> str:
    chat = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(
        **inputs,
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        cache_implementation="static",
    )
    return tokenizer.decode(tokens[0, -NEW_TOKENS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--repeats", type=int, default=5, help="0 runs fiar alone, untimed")
    options = parser.parse_args()

    group = fiar.init(device="cpu")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(
        options.model,
        dtype=torch.float32,
        distributed_config=DistributedConfig(tp_size=group.size()),
    )
    demands = [fiar.Demand(model.config.hidden_size, 256, torch.float32)]
    with fiar.AllReduce(group, demands, device="cpu") as ar:
        fusion = FusionPass(ar)
        with_pass: dict[str, Any] = {"post_grad_custom_post_pass": fusion}
        forwards = {"fiar": torch.compile(model.forward, fullgraph=True, options=with_pass)}
        if options.repeats:
            forwards["gloo"] = torch.compile(model.forward, fullgraph=True)
        texts, seconds = {}, {name: list[float]() for name in forwards}
        for _ in range(1 + options.repeats):  # the first turn compiles
            for name, forward in forwards.items():
                model.forward = forward
                start = time.perf_counter()
                with fiar.eager.enable(ar) if name == "fiar" else nullcontext():
                    texts[name] = generate(model, tokenizer)
                seconds[name].append(time.perf_counter() - start)
                fusion.disable()  # its graphs are made, and it would take gloo's sums too
    result = {
        "texts": texts,
        "graphs": [str(report) for report in fusion.reports],
        "calls": ar.stats(),
        "tokens_per_s": {
            name: NEW_TOKENS / statistics.median(times[1:])
            for name, times in seconds.items()
            if options.repeats
        },
    }
    if ar.rank == 0:
        print(json.dumps(result, indent=2))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
