"""Reading launchers' variables, and choosing a GPU, an address and an interface from them."""

import os
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fiar
from fiar.distributed import bootstrap, launchers, network
from fiar.distributed.launchers import Address, LaunchedRank, detect, store_address
from tests.distributed import jobs

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{k}": v for k, v in (("RANK", "3"), ("SIZE", "4"), ("LOCAL_RANK", "1"))
}
PMI = {"PMI_RANK": "2", "PMI_SIZE": "4"}
HYDRA = PMI | {"MPI_LOCALRANKID": "2", "MPI_LOCALNRANKS": "4"}
BATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "41"}
SRUN = BATCH | {
    "SLURM_PROCID": "6",
    "SLURM_LOCALID": "2",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gb[07-08]",
}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        (BATCH, None),
        ({"RANK": "", "WORLD_SIZE": ""}, None),
        (SRUN, LaunchedRank("srun", 6, 8, 2, False)),
        (SRUN | PMI, LaunchedRank("srun", 6, 8, 2, False)),
        (SRUN | HYDRA, LaunchedRank("mpich", 2, 4, 2, True)),
        (SRUN | HYDRA | OPEN_MPI, LaunchedRank("openmpi", 3, 4, 1, False)),
        (SRUN | HYDRA | OPEN_MPI | TORCHRUN, LaunchedRank("torchrun", 5, 8, 1, False)),
        ({"RANK": " 1\r", "WORLD_SIZE": "2"}, LaunchedRank("torchrun", 1, 2, 1, False)),
    ],
)
def test_the_innermost_launcher_wins(variables, expected):
    assert detect(variables) == expected


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RANK": "one"}, "RANK must be a whole number"),
        ({"RANK": "-1"}, "RANK must be a whole number"),
        ({"RANK": "8"}, "below WORLD_SIZE"),
        ({}, "set MASTER_ADDR and MASTER_PORT"),
        ({"MASTER_ADDR": "localhost", "MASTER_PORT": "70000"}, "MASTER_PORT must be from 1"),
    ],
)
def test_bad_variables_are_named(variables, words):
    with pytest.raises(fiar.UsageError, match=words):
        store_address(detect(TORCHRUN | variables), TORCHRUN | variables)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gb07", "gb07"),
        ("gb[07-08]", "gb07"),
        ("gb[009,011-012],gpu3", "gb009"),
        ("a1,b[2-3]", "a1"),
        ("rack[1-2]-tray[01-18].ib", "rack1-tray01.ib"),
    ],
)
def test_the_first_host_of_a_slurm_node_list(nodes, first):
    assert launchers.first_slurm_host(nodes) == first


def test_sruns_ranks_meet_on_the_first_node_at_a_port_of_the_steps_own():
    def address(**changes):
        return store_address(detect(SRUN | changes), SRUN | changes)

    assert address().host == "gb07"
    assert address(SLURM_PROCID="0") == address()
    assert len({address(), address(SLURM_STEP_ID="1"), address(SLURM_JOB_ID="42")}) == 3
    assert address(MASTER_ADDR="gb07-ib", MASTER_PORT="1234") == Address("gb07-ib", 1234)
    with pytest.raises(fiar.UsageError, match="Set MASTER_ADDR"):
        address(SLURM_STEP_NODELIST="gb[")


@pytest.mark.parametrize(("gpus", "local_rank", "index"), [(4, 3, 3), (1, 3, 0), (2, 3, 1)])
def test_the_local_rank_picks_the_gpu(gpus, local_rank, index):
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: gpus),
        mock.patch.object(torch.cuda, "set_device") as set_device,
    ):
        assert bootstrap.pick_device(None, local_rank) == torch.device("cuda", index)
    set_device.assert_called_once_with(torch.device("cuda", index))


@pytest.mark.parametrize(("cuda_in_use", "index"), [(False, 1), (True, 3)])
def test_with_a_group_that_exists_a_gpu_is_picked_unless_one_is_in_use(cuda_in_use, index):
    group, set_device = mock.Mock(), mock.Mock()
    with (
        mock.patch.dict(os.environ, TORCHRUN),
        mock.patch.object(dist, "group", mock.Mock(WORLD=group)),
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            is_initialized=lambda: cuda_in_use,
            device_count=lambda: 4,
            current_device=lambda: 3,
            set_device=set_device,
        ),
    ):
        assert fiar.init() is group
    set_device.assert_called_once_with(torch.device("cuda", index))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"comm": "cuda"}, "mpi4py intracommunicator"),
        ({"device": "tpu"}, "device must be"),
        ({"timeout_s": 0}, "timeout_s must be"),
        ({"timeout_s": float("nan")}, "timeout_s must be"),
        ({"timeout_s": "5"}, "timeout_s must be"),
    ],
)
def test_init_refuses_bad_arguments(arguments, words):
    with pytest.raises(fiar.UsageError, match=words):
        fiar.init(**arguments)


@pytest.fixture
def by_hand(monkeypatch):
    """The variables of a job of two ranks, of which only one starts."""
    monkeypatch.setattr(bootstrap, "_lasting_store", network.host_store)
    port = jobs.free_port()
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with mock.patch.dict(os.environ, variables):
        yield port


@pytest.mark.parametrize(
    ("rank", "words"),
    [("0", r"rank 1 did not reach fiar.init\(\) within 0.5 s"), ("1", "rank 0 did not open")],
)
def test_init_names_the_rank_that_never_starts(by_hand, rank, words):
    os.environ["RANK"] = rank
    with pytest.raises(fiar.SetupError, match=words):
        fiar.init(device="cpu", timeout_s=0.5)
    assert not dist.is_initialized()


def test_a_port_in_use_is_explained(by_hand):
    os.environ["RANK"] = "0"
    with (
        socket.create_server(("127.0.0.1", by_hand)),
        pytest.raises(fiar.SetupError, match="MASTER_PORT to a free port"),
    ):
        fiar.init(device="cpu", timeout_s=5)


@pytest.mark.parametrize(
    ("resolved", "outward", "default", "chosen"),
    [
        ("10.0.0.1", ["eth0", "ib0"], "eth0", None),
        (None, [], None, None),
        (None, ["eth0"], None, "eth0"),
        (None, ["docker0", "eth0"], "eth0", "eth0"),
        (None, ["eth0", "ib0"], None, "refused"),
    ],
)
def test_gloos_interface_is_chosen_only_if_the_hosts_name_is_no_use(
    resolved, outward, default, chosen
):
    interfaces = {"lo": "127.0.0.1"} | dict.fromkeys(outward, "10.0.0.1")
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=""),
        mock.patch.multiple(
            network,
            _address_of_host_name=lambda: resolved,
            _interfaces=lambda: interfaces,
            _default_route_interface=lambda: default,
        ),
    ):
        if chosen == "refused":
            with pytest.raises(fiar.SetupError, match="GLOO_SOCKET_IFNAME to one of eth0, ib0"):
                network.choose_gloo_interface()
        else:
            network.choose_gloo_interface()
            assert os.environ["GLOO_SOCKET_IFNAME"] == (chosen or "")
