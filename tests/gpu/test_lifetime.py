"""Streams, graphs and close(), on real AllReduce objects of two processes."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist

import fiar
from fiar.backends.streams import capture
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu

LONG_CYCLES = 2_000_000_000


def create(group, **options):
    ar = fiar.AllReduce(group, fiar.Demand(512, 8), device="cuda", backend="cuda", **options)
    return ar, torch.ones(4, 512, dtype=torch.bfloat16, device="cuda")


def a_side_stream_waits_for_the_last_call_only(group):
    ar, x = create(group, pdl=True, release_early=True)
    main, side = torch.cuda.Stream(), torch.cuda.Stream()
    order = torch.zeros(2, device="cuda")
    totals = torch.zeros(2, *x.shape, dtype=x.dtype, device="cuda")

    def layer(cycles):
        side.wait_stream(main)
        torch.cuda._sleep(cycles // 20 * ar.rank + 1)  # so that the side call could overtake
        ar.all_reduce(x, out=totals[0])
        torch.cuda._sleep(cycles)
        order[0].fill_(1)
        with torch.cuda.stream(side):
            ar.all_reduce(totals[0], out=totals[1])
            torch.neg(order[0], out=order[1])
        main.wait_stream(side)

    with ar, torch.cuda.stream(main):
        main.wait_stream(torch.cuda.default_stream())
        layer(1)  # loading a kernel may wait for the GPU
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=main):
            layer(LONG_CYCLES)
        for run in lambda: layer(LONG_CYCLES), graph.replay:
            order.zero_(), totals.zero_()
            run()
            ar.check()
            assert order.tolist() == [1, 0] and (totals[1] == 4).all()


def a_workspace_lives_as_long_as_its_graphs(group):
    for is_closed in True, False:
        ar, x = create(group)
        memory = weakref.ref(ar.implementation._held[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total = ar.all_reduce(x)
        if is_closed:
            ar.close()
        del ar
        gc.collect()
        assert memory() is not None
        graph.replay()
        assert (total.isnan() if is_closed else total == 2).all()
        del graph
        ar, x = create(group)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):  # and this one is gone at once
            ar.all_reduce(x)
        own_memory = weakref.ref(ar.implementation._held[0])
        ar.close()
        gc.collect()
        assert memory() is own_memory() is None


def an_unseen_difference_is_raised_once(group):
    for shapes in [(4, 512), (2, 1024)], [(0, 512), (4, 512)], [(1, 100), (1, 101)]:
        ar, x = create(group)
        message = "rank 1 made a different call .rank 0: {}x{} bfloat16; rank 1: {}x{} bfloat16"
        with pytest.raises(fiar.PeerError, match=message.format(*shapes[0], *shapes[1])), ar:
            ar.all_reduce(x.new_ones(shapes[ar.rank]))
        assert ar.closed and not ar.implementation._held
        ar.close()
        dist.barrier(group)


def every_case(group):
    a_side_stream_waits_for_the_last_call_only(group)
    a_workspace_lives_as_long_as_its_graphs(group)
    an_unseen_difference_is_raised_once(group)


def test_streams_graphs_and_closing():
    run_ranks(2, every_case, device="cuda")


def test_no_graph_is_collected_during_a_capture():
    x = torch.zeros(1, device="cuda")
    held = [[capture(lambda: x.add_(1))]]
    held[0].append(held[0])

    def body():
        held.clear()  # only the collector can free that graph now
        x.add_(len([[] for _ in range(300_000)]))

    gc.collect()
    capture(body).replay()
    assert (x.item(), gc.isenabled()) == (300_000, True)
