"""What NVML says of each rank's GPU, and which backends that rules out."""

import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
import torch

from fiar.distributed import topology
from fiar.distributed.topology import GpuInfo, RankTopology, why_no_multicast, why_no_peer_mapping
from tests.distributed.nvml import CLUSTER, Card, driver, no_driver


@pytest.fixture(autouse=True)
def imex_channel(tmp_path, monkeypatch):
    monkeypatch.setattr(topology, "IMEX_CHANNELS", tmp_path)
    (tmp_path / "channel0").touch()
    return tmp_path / "channel0"


def bare(uuid):
    return GpuInfo(uuid, "GB200", (10, 0), multicast=True)


def host(name, *cards, **options):
    """One rank on each card."""
    with driver(*cards, **options):
        return [
            RankTopology(name, name, "pid:[1]", topology.add_links(bare(c.uuid))) for c in cards
        ]


def test_two_hosts_of_one_clique_are_one_domain():
    topologies = host("a", Card("GPU-0"), Card("GPU-1")) + host("b", Card("GPU-2"), Card("GPU-3"))
    assert topologies[0].gpu.nvlink_domain == "01020304-0506-0708-090a-0b0c0d0e0f10/7"
    assert why_no_multicast(topologies) is None


@pytest.mark.parametrize("other", [{"cluster": CLUSTER[:-1] + b"\xff"}, {"clique": 8}])
def test_another_cluster_or_clique_is_another_domain(other):
    topologies = host("a", Card("GPU-0")) + host("b", Card("GPU-1", **other))
    reason = why_no_peer_mapping(topologies)
    assert "in no one NVLink domain" in reason
    assert all(
        f"rank {r}: {topology.gpu.nvlink_domain}" in reason for r, topology in enumerate(topologies)
    )


def test_a_cluster_uuid_may_start_with_a_zero_byte():
    first, second = b"\0" + CLUSTER[1:], b"\0" + CLUSTER[:-1]
    topologies = host("a", Card("GPU-0", first)) + host("b", Card("GPU-1", first))
    assert why_no_multicast(topologies) is None
    assert why_no_multicast(topologies + host("c", Card("GPU-2", second)))


@pytest.mark.parametrize(
    ("card", "words"),
    [
        ({"cluster": bytes(16)}, "no fabric"),
        ({"state": pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED}, "no fabric"),
        ({"fabric_error": pynvml.NVML_ERROR_NOT_SUPPORTED}, "no fabric"),
        ({"state": pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED}, "has not started.*fabric manager"),
        ({"state": pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS}, "in progress.*fabric manager"),
        ({"status": pynvml.NVML_ERROR_TIMEOUT}, "failed with NVML status 10.*fabric manager"),
    ],
)
def test_hosts_with_no_working_fabric_share_no_domain(card, words):
    topologies = host("a", Card("GPU-0", **card)) + host("b", Card("GPU-1", **card))
    assert topologies[0].gpu.nvlink_domain is None
    assert re.search(f"ranks 0, 1: .*{words}", why_no_peer_mapping(topologies))


def test_one_host_needs_no_fabric():
    assert why_no_multicast(host("a", Card("GPU-0", bytes(16)), Card("GPU-1", bytes(16)))) is None


def test_a_driver_with_only_the_older_fabric_query():
    [old] = host("a", Card("GPU-0"), lacks=["nvmlDeviceGetGpuFabricInfoV"])
    assert why_no_multicast([old, *host("b", Card("GPU-1"))]) is None


def test_a_missing_imex_channel_is_explained_with_its_host(imex_channel):
    topologies = host("a", Card("GPU-0"))
    imex_channel.unlink()
    reason = why_no_peer_mapping(topologies + host("b", Card("GPU-1")))
    assert "no IMEX channel" in reason
    assert "(rank 1: b). Start nvidia-imex" in reason


def test_peer_access_counts_only_among_the_groups_own_gpus():
    topologies = host("a", Card("GPU-0"), Card("GPU-1", no_access_to=("GPU-2",)), Card("GPU-2"))
    assert (
        why_no_peer_mapping(topologies) == "the GPU of rank 1 has no peer access to that of rank 2"
    )
    assert why_no_peer_mapping(topologies[:2]) is None


def test_multicast_needs_support_and_a_gpu_for_each_rank():
    first, second = host("a", Card("GPU-0"), Card("GPU-1"))
    without = replace(second, gpu=replace(second.gpu, multicast=False))
    assert "which these GPUs lack" in why_no_multicast([first, without])
    assert "some ranks share one" in why_no_multicast([first, first])
    assert why_no_peer_mapping([first, first]) is None


def test_workers_that_each_see_only_device_0_are_told_apart_by_uuid():
    def worker(uuid):
        properties = SimpleNamespace(uuid=uuid, name="GB200", major=10, minor=0)
        with (
            mock.patch("torch.cuda.get_device_properties", return_value=properties),
            mock.patch.object(topology, "_has_multicast", return_value=True),
            driver(Card("GPU-a", clique=1), Card("GPU-b", clique=2)),
        ):
            return topology.read_topology(torch.device("cuda", 0))

    topologies = [worker("b"), worker("a")]
    assert [topology.gpu.nvlink_domain[-1] for topology in topologies] == ["2", "1"]
    assert topology.most_ranks_on_a_gpu(topologies) == 1
    assert topology.most_ranks_on_a_gpu([*topologies, worker("b")]) == 2


@pytest.mark.parametrize(
    ("status", "value", "expected"), [(0, 1, True), (0, 0, False), (1, 1, False)]
)
def test_multicast_is_the_drivers_attribute(status, value, expected):
    from cuda.bindings.driver import CUdevice_attribute

    def get_attribute(attribute, device):
        assert attribute == CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED
        return status, value

    with mock.patch.object(topology.cuda, "cuDeviceGetAttribute", get_attribute):
        assert topology._has_multicast(0) is expected


def test_without_nvml_or_unknown_to_it_a_gpu_has_no_links():
    with no_driver():
        assert topology.add_links(bare("GPU-0")) == bare("GPU-0")
    with driver(Card("GPU-1")):
        assert topology.add_links(bare("GPU-0")) == bare("GPU-0")


def test_shared_memory_needs_one_machine_and_one_pid_namespace():
    here = topology.read_topology(torch.device("cpu"))
    assert topology.why_no_shared_memory([here, here]) is None
    assert "several hosts" in topology.why_no_shared_memory([here, replace(here, boot_id="other")])
    assert "containers" in topology.why_no_shared_memory([here, replace(here, pid_namespace="x")])
