"""One forward pass: pad the batch, plan attention, replay a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from flashinfer import BatchDecodeWithPagedKVCacheWrapper
from torch import Tensor

from examples.speculative.model import DTYPE, HEAD_DIM, PAGE_TOKENS, Model
from fiar.attention import Batch, Dispatcher, fill_padded_rows, get_workspaces

PAGES_PER_REQUEST = 8  # request n owns the pages from n * PAGES_PER_REQUEST on

Position = tuple[int, int]  # (request, index of the token in it)


def capture(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    forward()  # the warm-up: nothing may be compiled or loaded during the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = forward()

    def replay() -> Tensor:
        graph.replay()
        return logits.clone()

    return replay


class Pass:
    """The model at a fixed number of rows.

    Each token is a row of FlashInfer's decode wrapper, over its request's pages up to itself. So
    one kernel serves prompts, draft steps and verification.
    """

    def __init__(self, model: Model, rows: int) -> None:
        self._heads, self._device = model.heads, model.ar.device
        self._batch = Batch(rows, rows, uniform=True, mode="FULL")
        zeros = partial(torch.zeros, dtype=torch.int32, device=self._device)
        self._tokens, self._slots = zeros(rows), zeros(rows)
        self._wrapper = BatchDecodeWithPagedKVCacheWrapper(
            get_workspaces(self._device).scratch,
            use_cuda_graph=True,
            paged_kv_indptr_buffer=zeros(rows + 1),
            paged_kv_indices_buffer=zeros(rows * PAGES_PER_REQUEST),
            paged_kv_last_page_len_buffer=zeros(rows),
        )
        self._forward: Callable[[], Tensor] = partial(
            model, self._tokens, self._slots, self._wrapper.run
        )

    def captured(self) -> "Pass":
        self._plan([(0, 0)] * self._batch.tokens)
        self._forward = capture(self._forward)
        return self

    def __call__(self, tokens: Tensor, positions: Sequence[Position]) -> Tensor:
        self._plan(positions)
        self._tokens[: len(positions)].copy_(tokens, non_blocking=True)
        return self._forward()[: len(positions)]

    def _plan(self, positions: Sequence[Position]) -> None:
        """Nothing here waits for the GPU, so the host runs ahead through the draft steps."""
        pages, last_lens, slots = [], [], []
        for request, position in positions:
            page, offset = divmod(position, PAGE_TOKENS)
            first = request * PAGES_PER_REQUEST
            pages.append(range(first, first + page + 1))
            last_lens.append(offset + 1)
            slots.append((first + page) * PAGE_TOKENS + offset)

        ints = partial(torch.tensor, dtype=torch.int32)
        padding = [0] * (self._batch.tokens - len(positions))
        indptr = ints([0, *accumulate(map(len, pages)), *padding])
        last_page_len, slot_mapping = ints(last_lens + padding), ints(slots + padding)
        fill_padded_rows(
            *(self._batch, len(positions), len(positions)),
            kv_indptr=indptr,
            kv_last_page_len=last_page_len,
            slot_mapping=slot_mapping,
        )
        self._slots.copy_(slot_mapping, non_blocking=True)
        indices = ints([page for row in pages for page in row]).to(self._device, non_blocking=True)
        shape = self._heads, self._heads, HEAD_DIM, PAGE_TOKENS
        self._wrapper.plan(indptr, indices, last_page_len, *shape, q_data_type=DTYPE)


class Runner:
    """Sends a batch to the graph that the dispatcher picks, or runs it eagerly."""

    def __init__(self, model: Model, dispatcher: Dispatcher) -> None:
        self._model, self._dispatcher = model, dispatcher
        self._graphs = {rows: Pass(model, rows).captured() for rows in dispatcher.graph_tokens}

    def __call__(self, tokens: Tensor, starts: Sequence[Position], prefill: bool = False) -> Tensor:
        """Logits for `tokens`, [requests, query length], each request's from its start on."""
        requests, query_len = tokens.shape
        batch = self._dispatcher.dispatch(requests, tokens.numel(), query_len, prefill)
        is_graph = batch.mode == "FULL"
        run = self._graphs[batch.tokens] if is_graph else Pass(self._model, batch.tokens)
        positions = [(request, start + i) for request, start in starts for i in range(query_len)]
        return run(tokens.flatten(), positions).unflatten(0, tokens.shape)
