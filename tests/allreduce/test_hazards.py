"""Calls that could give wrong numbers with no error, or never end."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import fiar
from tests.support.flashinfer_on_cpu import mnnvl_on_cpu
from tests.support.ranks import run_ranks, run_threads

DEMAND = fiar.Demand(64, 4, torch.float32)


def open_host(group, **options):
    return fiar.AllReduce(group, DEMAND, device="cpu", backend="host", **options)


@pytest.fixture(scope="module")
def ar():
    with run_threads(1, open_host)[0] as alone:
        yield alone


def shared_memory(ar):
    """Outputs over inputs and each other, and views whose memory is not their values."""
    new = lambda *size: torch.randn(size, generator=generator).to(ar.device)  # noqa: E731
    generator = torch.Generator().manual_seed(0)
    x, residual, weight = new(4, 64), new(4, 64), new(64)
    expected = ar.all_reduce_rmsnorm(x, weight, residual)
    for name in "out", "residual_out":
        target = weight.expand(4, 64).clone()
        results = ar.all_reduce_rmsnorm(x, target[0], residual, **{name: target})
        assert all(map(torch.equal, results, expected))
    negated = [torch._neg_view(-tensor) for tensor in (x, weight, residual)]
    out = torch._neg_view(torch.empty_like(x))
    assert all(map(torch.equal, ar.all_reduce_rmsnorm(*negated), expected))
    assert torch.equal(ar.all_reduce_rmsnorm(x, weight, residual, out=out)[0], expected[0])

    wide = new(4, 128)
    results = ar.all_reduce_rmsnorm(
        x, weight, residual, out=wide[:, :64], residual_out=wide[:, 64:]
    )
    assert all(map(torch.equal, results, expected))
    with pytest.raises(fiar.UsageError, match="out and residual_out overlap"):
        ar.all_reduce_rmsnorm(x, weight, out=wide[:, :64], residual_out=wide[:, 32:96])
    with pytest.raises(fiar.UsageError, match="elements share memory"):
        ar.all_reduce(x, out=wide.as_strided((4, 64), (32, 1)))

    outputs = torch.empty_like(x), torch.empty_like(x)
    for version in 1, 2:
        ar.all_reduce_rmsnorm(x, weight, out=outputs[0], residual_out=outputs[1])
        assert [output._version for output in outputs] == [version] * 2


def test_tensors_that_share_memory(ar):
    shared_memory(ar)


def test_a_fallbacks_result_is_left_alone_and_must_have_the_shape():
    def rank(group):
        kept, x = torch.ones(9, 64), torch.ones(9, 64)
        with open_host(group, fallback=lambda _: kept, cutoff_bytes=1024) as ar:
            total = ar.all_reduce(x)
            _, added = ar.all_reduce_rmsnorm(x, x[0], x)
            assert (kept == 1).all() and (total == 1).all() and (added == 2).all()
            kept = kept[:1]
            with pytest.raises(fiar.UsageError, match=r"fallback returned \[1, 64\]"):
                ar.all_reduce(x, out=total)

    run_threads(1, rank)


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, fiar.UsageError])  # as from a handler
def test_an_interrupt_between_chunks_fails_the_object(monkeypatch, interrupt):
    def rank(group):
        ar, launches = open_host(group), []
        bind = ar.implementation.bind

        def bind_interrupted(*arguments):
            def launch(*operands):
                launches.append(kernel)
                if len(launches) == 2:
                    raise interrupt
                return kernel.launch(*operands)

            kernel = bind(*arguments)
            return kernel._replace(launch=launch)

        monkeypatch.setattr(ar.implementation, "bind", bind_interrupted)
        with pytest.raises(interrupt):
            ar.all_reduce(torch.ones(3 * ar.usable_tokens(64, "float32"), 64))
        with pytest.raises(
            fiar.PeerError, match=rf"{interrupt.__name__}.* out of step.* new AllReduce"
        ):
            ar.all_reduce(torch.ones(1, 64))

    run_threads(1, rank)


def test_closing_raises_a_failure_that_nobody_has_seen():
    def open_failed(group):
        ar = fiar.AllReduce(group, DEMAND, device="cpu", backend="mnnvl")
        ar.implementation._watchdog.failure = fiar.PeerError("rank 1 is late", [1])
        return ar

    def rank(group):
        with pytest.raises(fiar.PeerError, match="rank 1 is late"), open_failed(group) as ar:
            pass
        assert ar.closed and not ar.implementation.workspaces
        ar.close()
        with pytest.raises(KeyError) as leaving, open_failed(group):
            raise KeyError
        assert "rank 1 is late" in leaving.value.__notes__[0]
        with open_failed(group) as ar, pytest.raises(fiar.PeerError):
            ar.check()

    with mnnvl_on_cpu():
        run_threads(2, rank)


def close_while_waiting(group):
    ar, x = open_host(group, timeout_s=60), torch.ones(4, 64)
    if group.rank() == 0:
        signal.signal(
            signal.SIGTERM, lambda *_: (ar.close(), group.get_group_store().set("closed", ""))
        )
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
        group.get_group_store().wait(["closed"])
    total = ar.all_reduce(x)  # on memory that must still be mapped
    dist.barrier(group)
    return total.unique().tolist(), ar.closed, ar.implementation._memory.closed


def test_close_from_a_signal_handler_frees_the_workspace_after_the_call():
    assert run_ranks(2, close_while_waiting, timeout_s=60) == [
        ([2], True, True),
        ([2], False, False),
    ]


def call_from_a_child(group):
    with open_host(group, timeout_s=60) as ar:
        x = torch.full((4, 64), 10.0 if group.rank() else 1.0)
        ar.all_reduce_rmsnorm(x, x[0])
        if group.rank() == 1 and os.fork() == 0:
            try:
                ar.all_reduce_rmsnorm(x * 10, x[0])
            except fiar.UsageError as error:
                ar.close()
                os._exit(7 * ("forked" in str(error)))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1]) if group.rank() else time.sleep(0.1)
        return status, ar.all_reduce(x).unique().tolist()


def test_a_forked_child_is_refused():
    assert run_ranks(2, call_from_a_child, timeout_s=60) == [(None, [11]), (7, [11])]
