import pytest
import torch
import torch.distributed as dist

import fiar


@pytest.fixture(scope="module")
def ar():
    """One rank, which is enough to see what a graph becomes."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    demands = [fiar.Demand(64, 8, dtype) for dtype in ("bfloat16", "float32")]
    with fiar.AllReduce(dist.group.WORLD, demands, device="cpu", backend="host") as opened:
        yield opened
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):  # a hit would skip the pass
        yield
