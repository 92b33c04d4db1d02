"""Which launcher started this process, and as which rank."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fiar.capacity.units import parse_count
from fiar.errors import UsageError

LOOPBACK = "127.0.0.1"
# Below Linux's ephemeral ports, and below torchrun's 29400 and 29500.
_SLURM_PORTS = range(20000, 29000)


class _Variables(NamedTuple):
    launcher: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    also_set: str | None = None


# Launchers nest, and the inner one inherits the outer one's variables: innermost first.
_LAUNCHERS = (
    _Variables("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    _Variables(
        "openmpi",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    # srun --mpi=pmi2 sets PMI_RANK too, but only Hydra sets MPI_LOCALRANKID.
    _Variables(
        "mpich", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"
    ),
    # A batch script has SLURM_PROCID too, but no step.
    _Variables("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
)


@dataclass(frozen=True)
class LaunchedRank:
    launcher: str  # "torchrun" stands for anything that sets RANK and WORLD_SIZE
    rank: int
    size: int
    local_rank: int
    on_one_host: bool  # False where the launcher does not say


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def detect(environment: Mapping[str, str] = os.environ) -> LaunchedRank | None:
    for names in _LAUNCHERS:
        if not all(environment.get(n) for n in (names.rank, names.size, names.also_set) if n):
            continue
        rank, size = _number(environment, names.rank), _number(environment, names.size)
        if rank >= size:
            raise UsageError(f"{names.rank} is {rank}, and must be below {names.size} ({size})")
        if names.launcher == "srun":
            if _is_typed_at_sruns_shell(environment):
                return None
            on_one_host = environment.get("SLURM_STEP_NUM_NODES") == "1"
        else:
            on_one_host = _number(environment, names.local_size, 0) == size
        local_rank = _number(environment, names.local_rank, rank)
        return LaunchedRank(names.launcher, rank, size, local_rank, on_one_host)
    return None


def store_address(
    launch: LaunchedRank, environment: Mapping[str, str] = os.environ
) -> Address | None:
    """Where the ranks meet. None if they must ask MPI."""
    host, port = environment.get("MASTER_ADDR", "").strip(), _number(environment, "MASTER_PORT", 0)
    if port > 65535:
        raise UsageError(f"MASTER_PORT must be from 1 to 65535, not {port}")
    if launch.launcher == "srun":
        if not host:
            nodes = environment.get("SLURM_STEP_NODELIST", "")
            host = LOOPBACK if launch.on_one_host else first_slurm_host(nodes)
        return Address(host, port or _slurm_port(environment))
    if host and port:
        return Address(host, port)
    if launch.launcher == "torchrun":
        raise UsageError("RANK and WORLD_SIZE are set, so set MASTER_ADDR and MASTER_PORT as well")
    return None


def attempt_name(launch: LaunchedRank, environment: Mapping[str, str] = os.environ) -> str:
    """Keeps this job's keys apart from those of others that use the same store."""
    if launch.launcher == "srun":
        return f"{environment.get('SLURM_JOB_ID')}.{environment.get('SLURM_STEP_ID')}"
    # Each host's torchrun counts restarts by itself, so several hosts may not agree on the count.
    return environment.get("TORCHELASTIC_RESTART_COUNT", "") if launch.on_one_host else ""


def first_slurm_host(nodes: str) -> str:
    """'gb[07-08],gb11' -> 'gb07'. Containers often have no scontrol to ask."""
    first = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", nodes.strip()).partition(",")[0]
    if not re.fullmatch(r"[\w.-]+", first):
        raise UsageError(
            f"cannot read a host from SLURM_STEP_NODELIST={nodes!r}", remedy="Set MASTER_ADDR"
        )
    return first


def _is_typed_at_sruns_shell(environment: Mapping[str, str]) -> bool:
    """`srun -n 4 --pty bash` still counts 4 tasks, though all shells but the first end at once.

    An interactive shell gives each command a process group of its own. The tasks of a further srun
    have one too, and inherit the variable, but have no terminal.
    """
    if "SLURM_PTY_PORT" not in environment or os.getpgrp() == os.getsid(0):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _slurm_port(environment: Mapping[str, str]) -> int:
    """Differs between the steps of a job, and between the first steps of neighbouring jobs."""
    job, step = (_number(environment, name, 0) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return _SLURM_PORTS[(job * 61 + step) % len(_SLURM_PORTS)]


def _number(environment: Mapping[str, str], name: str, default: int = 0) -> int:
    text = environment.get(name, "").strip()
    return parse_count(text, name, minimum=0, maximum=10**12) if text else default
