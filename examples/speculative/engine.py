"""Greedy speculative decoding: draft K tokens, verify them in one pass, keep those that agree."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

import fiar
from examples.speculative.model import DTYPE, Config, Model
from examples.speculative.runner import PAGES_PER_REQUEST, Runner
from fiar.attention import Dispatcher, guard_staging

TARGET = Config(hidden=7168, layers=2)
DRAFTER = Config(hidden=512, layers=1)
K = 3
MAX_REQUESTS = 16
PROMPT_TOKENS = 8


@dataclass
class Request:
    index: int
    tokens: list[int]  # the prompt, then what is generated
    length: int  # at which it is finished
    logits: list[Tensor] = field(default_factory=list)  # the target's, for each generated token


def make_dispatcher(role: str) -> Dispatcher:
    return Dispatcher(MAX_REQUESTS, K, role=role, cudagraph_mode="FULL_DECODE_ONLY")


def demands() -> list[fiar.Demand]:
    """Both hidden sizes, at the largest padded batch or the prompts, whichever is more."""
    tokens = max(*make_dispatcher("target").graph_tokens, MAX_REQUESTS * PROMPT_TOKENS)
    return [fiar.Demand(config.hidden, tokens, DTYPE) for config in (TARGET, DRAFTER)]


class Engine:
    def __init__(self, ar: fiar.AllReduce) -> None:
        guard_staging()  # else a draft step's plan could overwrite the one before, still in flight
        pages = MAX_REQUESTS * PAGES_PER_REQUEST
        target, drafter = Model(TARGET, ar, pages), Model(DRAFTER, ar, pages)
        self._verify = Runner(target, make_dispatcher("target"))
        self._first_draft = Runner(drafter, make_dispatcher("eagle"))
        self._next_draft = Runner(drafter, make_dispatcher("draft_step"))
        self._device = ar.device
        self.batch_sizes: list[int] = []
        self.accepted = self.rejected = 0

    def generate(self, requests: list[Request]) -> None:
        prompts = torch.tensor([request.tokens for request in requests])
        for runner in self._verify, self._first_draft:
            runner(prompts, [(request.index, 0) for request in requests], prefill=True)
        while running := [request for request in requests if len(request.tokens) < request.length]:
            self._step(running)

    def _step(self, requests: list[Request]) -> None:
        def starts(offset: int) -> list[tuple[int, int]]:
            return [(request.index, len(request.tokens) + offset) for request in requests]

        # The drafter reads the last K + 1 tokens, which covers all that the last step added.
        recent = torch.tensor([request.tokens[-K - 1 :] for request in requests]).to(self._device)
        drafts = [self._first_draft(recent, starts(-K - 1))[:, -1:].argmax(-1)]
        for step in range(K - 1):
            drafts.append(self._next_draft(drafts[-1], starts(step)).argmax(-1))
        proposed = torch.cat([recent[:, -1:], *drafts], dim=1)
        logits = self._verify(proposed, starts(-1)).cpu()

        self.batch_sizes.append(len(requests))
        for request, drafted, rows in zip(requests, proposed[:, 1:].tolist(), logits, strict=True):
            chosen = rows.argmax(-1).tolist()
            agreed = next((i for i in range(K) if drafted[i] != chosen[i]), K)
            self.accepted += agreed
            self.rejected += K - agreed
            kept = min(agreed + 1, request.length - len(request.tokens))
            request.tokens += chosen[:kept]
            request.logits += rows[:kept]
