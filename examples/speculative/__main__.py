"""Tensor-parallel speculative decoding with fiar. launch/speculative.sh starts it on every rank."""

import argparse
import random

import torch
import torch.distributed as dist

import fiar
from examples.speculative.engine import MAX_REQUESTS, PROMPT_TOKENS, Engine, Request, demands
from examples.speculative.model import VOCABULARY


def make_requests(count: int) -> list[Request]:
    """Random prompts, the same on every rank, that finish one after another."""
    rng = random.Random(0)
    return [
        Request(index, rng.sample(range(VOCABULARY), PROMPT_TOKENS), 16 + 2 * index)
        for index in range(count)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="examples.speculative", description=__doc__)
    parser.add_argument("--requests", type=int, default=14, choices=range(1, MAX_REQUESTS + 1))
    parser.add_argument("--max-workspace", help="a cap on the all-reduce's memory, such as 2MiB")
    parser.add_argument("--save", metavar="FILE", help="keep the tokens, logits and counters")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this example needs a GPU")

    requests = make_requests(options.requests)
    with fiar.AllReduce(fiar.init(), demands(), max_workspace_bytes=options.max_workspace) as ar:
        engine = Engine(ar)
        engine.generate(requests)
        ar.check()
    counters = {
        "backend": ar.backend,
        "calls": ar.stats(),
        "requests_by_step": engine.batch_sizes,
        "drafts_accepted": engine.accepted,
        "drafts_rejected": engine.rejected,
    }
    if ar.rank == 0:
        print(*(f"{name}: {value}" for name, value in counters.items()), sep="\n")
        if options.save:
            outputs = [(request.tokens, torch.stack(request.logits)) for request in requests]
            torch.save({**counters, "outputs": outputs}, options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
