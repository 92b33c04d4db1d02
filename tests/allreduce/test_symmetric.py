"""What fiar does around torch's rendezvous, which needs GPUs and is stood in for."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fiar import SetupError
from fiar.backends import symmetric
from fiar.distributed.store import StoreGroup
from fiar.distributed.topology import GpuInfo, RankTopology
from tests.support.ranks import run_ranks

SWITCH = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"


def meet(group, device_index):
    """The switch's value during the rendezvous and after it."""
    gpus = [GpuInfo(f"GPU-{rank}", "GB200", (10, 0), True) for rank in range(group.size())]
    context = SimpleNamespace(
        group=group,
        store_group=StoreGroup.of(group, 120),
        device=torch.device("cuda", device_index),
        topologies=[RankTopology("host", "boot", "pids", gpu) for gpu in gpus],
    )
    with mock.patch.object(symmetric.symmetric_memory, "rendezvous", lambda *_: os.getenv(SWITCH)):
        return symmetric.rendezvous(None, context), os.getenv(SWITCH)


def both_numberings(group):
    return meet(group, group.rank()), meet(group, 0)


def test_workers_that_each_see_device_0_may_meet_and_others_keep_multicast():
    assert run_ranks(2, both_numberings) == [((None, None), ("1", None))] * 2


def a_subgroup_first(world):
    pair = torch.distributed.new_group([1, 2])
    if world.rank():
        meet(pair, world.rank())
    with (
        mock.patch.object(torch, "__version__", "2.14.0+cu130"),
        pytest.raises(SetupError, match="larger group first") as refusal,
    ):
        meet(world, world.rank())
    with mock.patch.object(torch, "__version__", "2.16.0a0+git"):
        return str(refusal.value), meet(world, world.rank())


def test_exchanges_that_are_out_of_step_are_refused_only_where_torch_would_hang():
    [(_, met)] = set(run_ranks(3, a_subgroup_first))
    assert met == (None, None)
