"""Attention outputs on a real GPU: wrong with the stock set-up, right with fiar's."""

import re

import flashinfer
import pytest
import torch

import fiar.attention
from fiar import FiarError, UsageError
from fiar.attention import Workspaces, get_workspaces, guard_staging
from tests.attention import plans
from tests.attention.plans import HEAD_DIM, KV_HEADS, PAGE, QO_HEADS, SHAPE
from tests.attention.test_docs import MANUAL

pytestmark = pytest.mark.gpu
POOL_PAGES = 256


def make_batch(requests, pages):
    """Queries, an NHD cache and a block table. Values rise in the second half of each request."""
    torch.manual_seed(0)
    half = {"dtype": torch.float16, "device": "cuda"}
    cache = torch.randn(POOL_PAGES, 2, PAGE, KV_HEADS, HEAD_DIM, **half)
    cache[POOL_PAGES // 2 :, 1] += 2
    table = torch.randint(POOL_PAGES // 2, (requests, pages), dtype=torch.int32, device="cuda")
    table[:, pages // 2 :] += POOL_PAGES // 2
    return torch.randn(requests, QO_HEADS, HEAD_DIM, **half), cache, table


def attention_in_torch(query, cache, table):
    rows = []
    for request, pages in zip(query.float(), table.long(), strict=True):
        keys, values = (cache[pages, side].flatten(0, 1).transpose(0, 1).float() for side in (0, 1))
        scores = request.view(KV_HEADS, -1, HEAD_DIM) @ keys.mT / HEAD_DIM**0.5
        rows.append((scores.softmax(-1) @ values).flatten(0, 1))
    return torch.stack(rows)


def wrong_share(output, right):
    return 1 - torch.isclose(output.float(), right, atol=0.02, rtol=0).float().mean().item()


def page_tables(table, pages):
    indptr = plans.indptr_of([pages] * len(table))
    return indptr, table[:, :pages].flatten(), plans.ints([PAGE] * len(table))


@pytest.mark.parametrize("mode", ["stock", "events", "pageable"])
@pytest.mark.parametrize("path", ["eager", "graph", "graph with fast_decode_plan"])
def test_decode_output_when_the_next_plan_overtakes_the_copy(real_gpu, path, mode):
    # Halving every request halves the chunk size and changes nothing else in the plan, so the
    # corrupted kernel reads half of the keys and stays in bounds.
    query, cache, table = make_batch(requests=64, pages=2048)
    first, second = page_tables(table, 2048), page_tables(table, 1024)
    if path == "eager":
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(plans.scratch("cuda"))
    else:
        wrapper = plans.graph_wrapper("cuda", len(table), table.numel())
    if mode != "stock":
        guard_staging(wrapper, mode=mode)
    layouts, output = [], torch.empty_like(query)
    for batch in second, first:
        wrapper.plan(*batch, *SHAPE)
        wrapper.run(query, cache, out=output)
        layouts.append(list(wrapper._plan_info))
        real_gpu.finish()
    assert layouts[0] == layouts[1]
    right = attention_in_torch(query, cache, table)
    assert wrong_share(output, right) == 0

    graph = torch.cuda.CUDAGraph()
    if path != "eager":
        with torch.cuda.graph(graph):
            wrapper.run(query, cache, out=output)
        graph.replay()
    plan = flashinfer.decode.fast_decode_plan if "fast" in path else type(wrapper).plan
    output.zero_()
    first_copy_is_queued = real_gpu.hold()
    plan(wrapper, *first, *SHAPE)
    if path == "eager":
        wrapper.run(query, cache, out=output)
    else:
        graph.replay()
    plan(wrapper, *second, *SHAPE)
    assert first_copy_is_queued()
    wrong = wrong_share(output, right)
    print(f"{path}, {mode}: {wrong:.0%} of {output.numel()} outputs wrong")
    assert wrong > 0.99 if mode == "stock" else wrong == 0


@pytest.mark.parametrize("shared", [True, False])
def test_xqa_after_a_wrapper_kernel(real_gpu, shared):
    query, cache, table = make_batch(requests=4, pages=512)
    spaces = Workspaces(query.device, torch.cuda.current_stream())
    right = attention_in_torch(query, cache, table)

    def xqa():
        return flashinfer.decode.trtllm_batch_decode_with_kv_cache(
            query,
            cache,
            spaces.zeroed,
            table,
            plans.ints([512 * PAGE] * len(table), "cuda"),
            512 * PAGE,
            bmm1_scale=HEAD_DIM**-0.5,
            out=torch.zeros_like(query),
            kv_layout="NHD",
            backend="xqa",
        )

    assert wrong_share(xqa(), right) == 0
    spaces.check(xqa=True)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        spaces.zeroed if shared else spaces.scratch
    )
    wrapper.plan(*page_tables(table, 512), *SHAPE)
    assert wrong_share(wrapper.run(query, cache), right) == 0
    if shared:
        with pytest.raises(FiarError, match="zeroed on cuda:0 must hold zeros"):
            spaces.check(xqa=True)
    wrong = wrong_share(xqa(), right)
    print(f"XQA, shared={shared}: {wrong:.0%} of {query.numel()} outputs wrong")
    assert wrong > 0.5 if shared else wrong == 0
    if not shared:
        spaces.check(xqa=True)


def test_the_manuals_fragments(real_gpu):
    fenced, workspaces = re.findall(r"```py\n(.*?)```", MANUAL, re.DOTALL)
    query, cache, table = make_batch(requests=4, pages=512)
    names = {"fiar": fiar, "flashinfer": flashinfer, "query": query, "kv_cache": cache}
    names |= zip(["qo_heads", "kv_heads", "head_dim", "page_size"], SHAPE, strict=True)
    names |= zip(["indptr", "indices", "last_page_len"], page_tables(table, 512), strict=True)
    names |= {
        "block_table": table,
        "seq_lens": plans.ints([512 * PAGE] * len(table), "cuda"),
        "max_seq_len": 512 * PAGE,
        "pinned_indptr": torch.zeros_like(names["indptr"]).pin_memory(),
    }
    exec(workspaces + fenced, names)
    for output in names["output"], names["wrapper"].run(query, cache):
        assert wrong_share(output, attention_in_torch(query, cache, table)) == 0


def test_each_stream_has_its_own_workspaces(real_gpu):
    stream = torch.cuda.Stream()
    here, there = get_workspaces(), get_workspaces(stream=stream)
    assert here is get_workspaces(0) is get_workspaces("cuda:0") is not there
    with torch.cuda.stream(stream):
        assert get_workspaces() is there
    assert here.counters.data_ptr() != there.counters.data_ptr()
    there.check()
    with pytest.raises(UsageError, match="belongs to cuda:0"):
        get_workspaces("cuda:1", stream)


def test_workspaces_are_used_but_not_made_during_capture(real_gpu):
    spaces = Workspaces(torch.device("cuda", 0), torch.cuda.current_stream())
    address = spaces.counters.data_ptr()
    with real_gpu.capture():
        assert spaces.counters.data_ptr() == address
        with pytest.raises(UsageError, match="cannot be made during CUDA graph capture"):
            assert spaces.zeroed is None
        with pytest.raises(UsageError, match="capture"):
            spaces.check()
    assert not spaces.zeroed.any()
