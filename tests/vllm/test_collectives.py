"""The tensor-parallel group's gathers and reduce-scatters, and the counts of its collectives."""

from functools import partial
from unittest import mock

import pytest
import torch

from tests.vllm import calls
from tests.vllm.calls import EAGER_OFF, INVARIANT, ON, extended
from tests.vllm.device import RELEASE

SMALL = {"hidden": 256, "tp": 2, "limit_mib": 1}
HOST = ON | EAGER_OFF | {"FIAR_BACKEND": "host", "FIAR_MAX_WORKSPACE": "64KiB"}


def check_gather(gather, *shape, dim, dtype=torch.bfloat16):
    shards = [(torch.arange(shape[-1]) % 9 - rank).expand(shape).to(dtype) for rank in range(2)]
    assert torch.equal(gather(shards[calls.tp_group().rank], dim), torch.cat(shards, dim))


def check_scatter(*shape, dim):
    case, group = calls.Case(*shape), calls.tp_group()
    # vLLM 0.27 calls NCCL even where that is disabled, as on CPUs, so gloo stands in for it.
    over_gloo = partial(torch.distributed.reduce_scatter_tensor, group=group.device_group)
    with mock.patch.object(group.device_communicator.pynccl_comm, "reduce_scatter", over_gloo):
        share = group.reduce_scatter(case.x, dim)
    assert torch.equal(share, case.total.chunk(2, dim)[group.rank])


def every_collective(rank):
    from vllm.distributed import get_world_group
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    calls.stats()  # which opens the workspace
    group, logits = calls.tp_group(), LogitsProcessor(4096)
    check_gather(lambda x, _: logits._gather_logits(x), 5, 2048, dim=-1)
    check_gather(group.all_gather, 3, 2, 8, dim=0, dtype=torch.int32)
    check_gather(torch.compile(group.all_gather, backend="eager", fullgraph=True), 4, 64, dim=1)
    check_scatter(6, 256, dim=0)

    check_gather(group.all_gather, 3, 5, dim=-1)  # a row is no multiple of 16 bytes
    check_gather(group.all_gather, 17, 1 << 15, dim=-1)  # too many chunks
    check_scatter(6, 256, dim=-1)
    calls.check_sum(2, 256)
    group.broadcast(torch.ones(4))
    get_world_group().broadcast(torch.ones(4))
    if RELEASE >= (0, 36):
        communicator = group.device_communicator
        assert communicator.custom_all_gather(torch.ones(4)) is None
        with mock.patch.object(communicator, "ca_comm"):
            communicator.custom_all_gather(torch.ones(4))
    return calls.stats()


def counts(stats):
    return {name: (sides["taken"], sides["left"]) for name, sides in stats["collectives"].items()}


def test_a_named_backend_takes_what_its_kernels_can_and_all_is_counted(host):
    first, second = host.run(calls.run_on_ranks, SMALL, every_collective, env=HOST)
    assert first == second | {"rank": 0}
    assert counts(first) == {
        "all_gather": (3, 2 + (RELEASE >= (0, 36))),
        "reduce_scatter": (1, 1),
        "all_reduce": (0, 1),
        "broadcast": (0, 1),
    }
    logits = {"hidden": 2048, "pattern": "all_gather", "backend": "host", "route": "oneshot"}
    assert logits | {"count": 1} in first["calls"]


def one_of_each(rank, config_changes):
    from vllm.config import get_current_vllm_config

    vars(get_current_vllm_config().parallel_config).update(config_changes)
    calls.stats()
    check_gather(calls.tp_group().all_gather, 5, 2048, dim=-1)
    check_scatter(6, 256, dim=0)
    return counts(calls.stats())


@pytest.mark.parametrize(
    ("env", "config_changes", "gathers"),
    [
        pytest.param(HOST, {"enable_dbo": True}, (0, 1), id="microbatching"),
        extended(HOST | INVARIANT, {}, (1, 0)),
    ],
)
def test_what_stays_with_vllm(host, env, config_changes, gathers):
    seen, _ = host.run(calls.run_on_ranks, SMALL, one_of_each, config_changes, env=env)
    assert seen == {"all_gather": gathers, "reduce_scatter": (0, 1)}
