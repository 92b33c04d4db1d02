"""Uncompiled models on two ranks. All cases share one pair of processes, which is slow to start."""

import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed import all_reduce as imported_early
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fiar
from fiar import UsageError
from tests.support.ranks import run_ranks

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def part(rank, *shape):
    return torch.randn(shape or (4, 64), generator=torch.Generator().manual_seed(rank))


def total(*shape):
    return part(0, *shape) + part(1, *shape)


def mesh_of(group):
    return dist.DeviceMesh.from_group(group, "cpu")


def sharded_mlp(group):
    from torch.distributed.tensor import parallel

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 64))
    x = part(7, 2, 3, 64).requires_grad_()
    expected = model(x)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh_of(group), plan), x, expected


def calls(ar):
    return sum(ar.stats().values())


@case
def parallelize_module(ar):
    model, x, expected = sharded_mlp(ar.group)
    with fiar.eager.enable(ar) as redirection, torch.no_grad():
        assert_close(model(x) + 0, expected)
    assert (calls(ar), redirection.left) == (1, {})


@case
def gradients_through_dtensor(ar):
    model, x, expected = sharded_mlp(ar.group)
    with fiar.eager.enable(ar):
        gradients = torch.autograd.grad(model(x).square().sum(), x)
    assert_close(gradients, torch.autograd.grad(expected.square().sum(), x))
    assert calls(ar) == 2


@case
def dist_all_reduce(ar):
    with fiar.eager.enable(ar) as redirection, torch.inference_mode():
        own, strided = part(ar.rank), part(ar.rank).t()
        assert imported_early(own) is None
        dist.all_reduce(strided, group=ar.group)
        functional = collectives.all_reduce(part(ar.rank), "sum", ar.group) + 0
    assert_close([own, strided.t(), functional], [total()] * 3, rtol=0, atol=0)
    assert (calls(ar), redirection.left) == (3, {})


@case
def the_rest_stays_with_torch(ar):
    other = dist.new_group([0, 1])
    with fiar.eager.enable(ar) as redirection:
        dist.all_reduce(largest := part(ar.rank), dist.ReduceOp.MAX)
        dist.all_reduce(counts := torch.ones(3, dtype=torch.int64))
        dist.all_reduce(elsewhere := part(ar.rank), group=other)
        dist.all_reduce(large := part(ar.rank, 2048, 64))
        functional = collectives.all_reduce(part(ar.rank), "max", ar.group) + 0
    assert_close([largest, functional], [torch.maximum(part(0), part(1))] * 2)
    assert_close([elsewhere, large], [total(), total(2048, 64)])
    assert counts.tolist() == [2, 2, 2]
    assert calls(ar) == 0
    assert redirection.left == {
        "not a sum": 2,
        "dtype torch.int64": 1,
        "another group": 1,
        ar.route(2048, 64, torch.float32).reason: 1,
    }


class Subclass(torch.Tensor):
    pass


def under_func_grad(x):
    def loss(x):
        dist.all_reduce(summed := x.detach().clone())
        return (x * summed).sum()

    return torch.func.grad(loss)(x)


def with_options(x):
    options = dist.AllreduceOptions()
    options.asyncOp = False
    dist.group.WORLD.allreduce([x], options).wait()
    return x


def polled(x):
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    return x


def in_place(x):
    dist.all_reduce(x)
    return x.detach()


SPELLINGS = [
    lambda x: dist.all_reduce(x, async_op=True).wait(timedelta(seconds=60)) and x,
    lambda x: dist.all_reduce(x, async_op=True).get_future().then(lambda f: f.value()[0]).wait(),
    lambda x: dist.group.WORLD.allreduce(x).wait() and x,
    lambda x: dist.group.WORLD.allreduce([x], dist.ReduceOp.SUM).wait() and x,
    lambda x: collectives.all_reduce(x, "sum", dist.group.WORLD) + 0,
    lambda x: collectives.wait_tensor(torch.ops._c10d_functional.all_reduce_(x, "sum", "0")),
    lambda x: in_place(x.requires_grad_() * 1),
    lambda x: in_place(x.as_subclass(Subclass)),
    *(under_func_grad, with_options, polled),
]


@case
def each_rank_may_spell_a_sum_in_its_own_way(ar):
    with fiar.eager.enable(ar) as redirection:
        for spelling in SPELLINGS:
            assert_close((in_place if ar.rank else spelling)(part(ar.rank)), total())
    assert (calls(ar), redirection.left) == (len(SPELLINGS), {})


@case
def a_sum_that_is_waited_for_later_holds_nothing_up_and_keeps_its_place(ar):
    first, second, other = part(ar.rank), part(ar.rank, 2, 64), dist.new_group([0, 1])
    with fiar.eager.enable(ar):
        if ar.rank == 0:
            work = dist.all_reduce(first, async_op=True)
            second = collectives.all_reduce(second, "sum", ar.group)
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(timedelta(milliseconds=10))
        dist.barrier(other)
        if ar.rank == 1:
            dist.all_reduce(first)
            dist.all_reduce(second)
        third = ar.all_reduce(part(ar.rank, 3, 64))
        assert_close([first, second + 0, third], [total(), total(2, 64), total(3, 64)])


@case
def a_failure_reaches_whoever_waits(ar):
    with fiar.eager.enable(ar):
        if ar.rank == 0:
            ar.timeout_s = 0.2
            work = dist.all_reduce(part(0), async_op=True)
            pending = collectives.all_reduce(part(0), "sum", ar.group)
            for wait in work.wait, pending.wait:
                with pytest.raises(fiar.PeerError):
                    wait()
    dist.barrier()


@case
def other_threads_do_not_wait_for_a_call(ar):
    def others():
        time.sleep(0.2)  # until rank 0's main thread is in its call
        dist.all_reduce(torch.ones(1), group=other)
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX)
        dist.all_reduce(torch.ones(2048, 64))

    other = dist.new_group([0, 1])
    with fiar.eager.enable(ar), ThreadPoolExecutor() as pool:
        side = pool.submit(others)
        if ar.rank == 1:
            side.result()
        assert_close(in_place(part(ar.rank)), total())
        side.result()


def nameless_group(store, rank, size):
    """As vLLM's stateless groups are made."""
    group = dist.ProcessGroup(store, rank, size)
    gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=60))
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return group


@case
def groups_without_names_are_told_apart(ar):
    both = nameless_group(dist.PrefixStore("both", ar.group.get_group_store()), ar.rank, 2)
    alone = nameless_group(dist.HashStore(), 0, 1)
    with fiar.AllReduce(both, [fiar.Demand(64, 8)], device="cpu") as own, fiar.eager.enable(own):
        dist.all_reduce(unchanged := part(ar.rank), group=alone)
        dist.all_reduce(summed := part(ar.rank), group=both)
    assert_close([unchanged, summed], [part(ar.rank), total()])
    assert calls(own) == 1


@case
def a_trace_records_the_sum(ar):
    with fiar.eager.enable(ar):
        traced = make_fx(in_place)(part(ar.rank))
        assert_close(traced(part(ar.rank)), total())


@case
def the_fallback_route_does_not_come_back(ar):
    options = {"device": "cpu", "backend": "collective"}
    for more in {}, {"fallback": dist.all_reduce}, {"batch_invariant": True}:
        with fiar.AllReduce(ar.group, [fiar.Demand(64, 8)], **options, **more) as plain:
            with fiar.eager.enable(plain):
                dist.all_reduce(own := part(ar.rank), async_op=True).wait()
                assert_close([own, plain.all_reduce(part(ar.rank))], [total()] * 2)
            assert calls(plain) == 1 + ("batch_invariant" in more)


@case
def a_fallback_may_sum_pieces_that_a_kernel_could_take(ar):
    def in_pieces(x):
        for piece in x.split(8):
            dist.all_reduce(piece)

    options = {"device": "cpu", "cutoff_bytes": "4KiB", "fallback": in_pieces}
    with (
        fiar.AllReduce(ar.group, [fiar.Demand(64, 8, "float32")], **options) as own,
        fiar.eager.enable(own) as redirection,
    ):
        assert_close(own.all_reduce(part(ar.rank, 32, 64)), total(32, 64))
    assert redirection.left == {"the AllReduce's own fallback": 4}


@case
def each_group_has_its_own(ar):
    group = dist.new_group([0, 1])
    second = fiar.AllReduce(group, [fiar.Demand(64, 8)], device="cpu")
    with fiar.eager.enable(ar) as first, fiar.eager.enable(second):
        for process_group in group, ar.group, group:
            dist.all_reduce(part(ar.rank), group=process_group)
        second.close()
        dist.all_reduce(own := part(ar.rank), group=group)
    assert_close(own, total())
    assert (calls(ar), calls(second), first.left) == (1, 2, {"another group": 1})


@case
def torch_is_left_as_it_was(ar):
    def state():
        names = "c10d::allreduce_", "_c10d_functional::wait_tensor"
        return vars(dist.ProcessGroup)["allreduce"], *map(torch._C._dispatch_dump, names)

    before = state()
    first, second = fiar.eager.enable(ar), fiar.eager.enable(ar)
    first.disable()
    dist.all_reduce(part(ar.rank))
    second.disable()
    dist.all_reduce(part(ar.rank))
    assert_close(collectives.all_reduce(part(ar.rank), "sum", ar.group) + 0, total())
    assert (calls(ar), state()) == (1, before)


@case
def results_of_functional_collectives_are_operands(ar):
    def pending():  # a slice, whose address is a small number and not null
        return collectives.all_reduce(part(ar.rank, 6, 64), "sum", ar.group)[2:]

    arrived, weight = total(6, 64)[2:], torch.ones(64)
    expected = ar.all_reduce_rmsnorm(arrived, weight, arrived)  # and the kernel is bound
    assert type(pending()) is collectives.AsyncCollectiveTensor
    assert_close(ar.all_reduce(pending()), 2 * arrived)
    assert_close(ar.all_reduce_rmsnorm(pending(), weight, pending()), expected)
    assert_close(ar.all_reduce_rmsnorm(arrived, weight, pending()), expected)
    assert_close(ar.all_reduce_rmsnorm(arrived, weight, arrived, prefetch=pending()), expected)
    ar.all_reduce_rmsnorm(arrived, weight, residual := pending(), residual_out=residual)
    assert_close(residual + 0, expected[1])


@case
def dtensors_are_refused_by_name(ar):
    from torch.distributed.tensor import DTensor, Partial, Shard

    x, weight = part(ar.rank), torch.ones(64)
    ar.all_reduce_rmsnorm(x, weight)
    partial = DTensor.from_local(x, mesh_of(ar.group), [Partial()])
    shard = DTensor.from_local(x, mesh_of(ar.group), [Shard(0)])
    for name, given in ("x", partial), ("residual", shard), ("out", partial), ("prefetch", shard):
        with pytest.raises(UsageError, match=f"^{name} is a DTensor.*to_local"):
            ar.all_reduce_rmsnorm(**{"x": x, "weight": weight, name: given})
    assert_close(ar.all_reduce(partial.to_local()), total())


@case
def only_an_open_allreduce_is_taken(ar):
    with pytest.raises(UsageError, match=r"ar must be a fiar\.AllReduce"):
        fiar.eager.enable(ar.group)
    ar.close()
    with pytest.raises(UsageError, match="closed"):
        fiar.eager.enable(ar)


def run_cases(group):
    failures = {}
    for name, function in CASES.items():
        demands = [fiar.Demand(64, 8, "float32")]
        with fiar.AllReduce(
            group, demands, device="cpu", cutoff_bytes="256KiB", timeout_s=60
        ) as ar:
            try:
                function(ar)
            except (Exception, pytest.fail.Exception):
                failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures():
    return run_ranks(2, run_cases)


@pytest.mark.parametrize("name", CASES)
def test_case(failures, name):
    for own in failures:
        assert name not in own, own[name]


def beside_gloos_thread(group):
    with fiar.AllReduce(group, [fiar.Demand(64, 8)], device="cpu") as ar, fiar.eager.enable(ar):
        for _ in range(300):
            for _ in range(4):  # gloo's thread frees these, for which it takes the GIL
                dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX, async_op=True)
            largest = collectives.all_reduce(torch.tensor([ar.rank]), "max", group) + 0
    return largest.item()


def test_a_call_left_to_torch_does_not_hold_the_gil_against_gloo():
    assert run_ranks(2, beside_gloos_thread, timeout_s=60) == [1, 1]
