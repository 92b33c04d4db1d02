"""Eager mode on the `cuda` backend, with two processes that may share one GPU."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives

import fiar
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu

SHAPE = 4, 512
DELAY_CYCLES = 200_000_000  # about 0.1 s, for a stream that did not wait to read too early


def waited_on_another_stream(start, wait):
    x = torch.zeros(SHAPE, device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(DELAY_CYCLES)
    pending = start(x.fill_(dist.get_rank() + 1))
    with torch.cuda.stream(torch.cuda.Stream()):
        return wait(x, pending).cpu()


def sums(group):
    def part():
        return torch.full(SHAPE, group.rank() + 1.0, device="cuda")

    demands = [fiar.Demand(SHAPE[1], 8, "float32")]
    with (
        fiar.AllReduce(group, demands, backend="cuda", timeout_s=120) as ar,
        fiar.eager.enable(ar) as redirection,
    ):
        dist.all_reduce(x := part())
        results = {"plain": x.cpu()}

        results["async_op"] = waited_on_another_stream(
            lambda x: dist.all_reduce(x, async_op=True), lambda x, work: work.wait() and x
        )
        results["functional"] = waited_on_another_stream(
            lambda x: collectives.all_reduce(x, "sum", group), lambda x, total: total.wait()
        )

        x = part()
        if ar.rank == 0:  # its stream goes on while the peer has not yet begun
            work = dist.all_reduce(x, async_op=True)
            torch.cuda.current_stream().synchronize()
        group.allreduce([torch.ones(1)]).wait()  # on the CPU, so torch's
        if ar.rank == 0:
            work.wait()
        else:
            dist.all_reduce(x)
        results["async_op on one rank"] = x.cpu()

        x, ones = part(), torch.ones(SHAPE[1], device="cuda")
        if ar.rank == 0:  # as a compiled rank does
            x = ar.all_reduce_rmsnorm(x, ones)[1]
        else:
            dist.all_reduce(x)
        results["fused on one rank"] = x.cpu()

        x = part()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            total = collectives.all_reduce(x, "sum", group).wait()
        graph.replay()
        results["captured"] = total.cpu()

        ar.check()
        values = {name: result.unique().tolist() for name, result in results.items()}
        return values, sum(ar.stats().values()), dict(redirection.left)


def test_eager_mode_on_a_gpu():
    for values, calls, left in run_ranks(2, sums, device="cuda"):
        assert values == {name: [3.0] for name in values}
        assert (calls, left) == (6, {"on cpu": 1})
