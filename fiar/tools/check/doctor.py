"""The job behind `fiar doctor`: what each rank has, and which backends really set up."""

import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fiar.allreduce import AllReduce
from fiar.bench.versions import installed_versions
from fiar.capacity import Demand, auto_order
from fiar.capacity.backend_order import why_p2p_is_off
from fiar.distributed import launchers
from fiar.distributed.store import StepFailed, StoreGroup, describe_by_rank
from fiar.distributed.topology import RankTopology, read_topology
from fiar.errors import SetupError
from fiar.runtime.selector import why_not_after
from fiar.serving.engine import check_engines

_TRIAL = Demand(hidden=4096, max_tokens=32, dtype="bfloat16")
_GPU_KEYS = ("name", "uuid", "multicast", "nvlink_domain", "fabric_fault", "imex_channel")
# fiar's messages end in a sentence of advice, where they have any.
_ADVICE = re.compile(r"\. ((?:Check|Create|Install|Place|Run|Set|Start) [^\n]*)$")
_USUAL_ADVICE = (
    (r"needs a GPU", "Run on GPUs that torch can use: compare `nvidia-smi` with torch's CUDA"),
    (r"device is a GPU", "Give --device cpu to try it. GPU tensors do not need it"),
    (r"several hosts", "Place all ranks on one host, or use another backend"),
    (r"ranks share", "Give each rank a GPU of its own"),
    (r"needs NVLink multicast", "Use the cuda backend, which needs no multicast"),
    (r"no peer access", "Pick GPUs that `nvidia-smi topo -p2p w` shows as OK"),
    (r"(?i)out of memory|MemoryError", "Free memory on that rank, or set max_workspace_bytes"),
    (r"world size|takes .* ranks", "Run with a number of ranks that it takes: see --nproc"),
    (r"(?i)compil|ninja", "Check that the compilers in the table exist and suit torch's CUDA"),
    (
        r"did not join|still waiting|no deadline",
        "Check that the IOMMU is off or in passthrough mode, that PCIe ACS is off, and that "
        "`nvidia-smi nvlink -e` shows no errors",
    ),
    (r"self-test", "Use another backend, and report this with the output of `fiar doctor --json`"),
    (r"", "Use another backend until the error is fixed"),
)


def diagnose(
    group: dist.ProcessGroup, device: torch.device, *, backends: Sequence[str], timeout_s: float
) -> dict[str, Any]:
    """The same report on every rank."""
    store_group = StoreGroup.of(group, timeout_s)
    everyone = store_group.all_gather(
        (read_topology(device, timeout_s), installed_versions()), "fiar doctor"
    )
    verdicts: dict[str, dict[str, Any]] = {}
    failed = None
    # The kernel with a deadline goes first, so that a broken link does not wedge the GPU.
    for name in sorted(backends, key=lambda name: name != "cuda"):
        if store_group.rank == 0 and sys.stderr.isatty():
            print(f"Trying {name}, which may have to compile first", file=sys.stderr)
        if reason := why_not_after(failed, name):
            failure = store_group.failure_on_all_ranks(reason)
            verdicts[name] = _unusable(name, failure, store_group.size)
        else:
            verdicts[name] = _try_backend(name, group, device, store_group)
        failed = failed or (name if verdicts[name]["failed_self_test"] else None)
    usable = {name for name in verdicts if verdicts[name]["usable"]}
    has_gpus = everyone[0][0].gpu is not None
    p2p_off = next(
        filter(None, store_group.all_gather(has_gpus and why_p2p_is_off(os.environ))), None
    )
    order = [*(() if p2p_off else auto_order(has_gpus)), "collective"]
    auto = next((name for name in order if name in usable or name not in backends), None)
    launch = launchers.detect()
    # Rank 0's stand for all, since versions that differ are marked anyway.
    fits = check_engines() if store_group.rank == 0 else []
    engines = [{**fit._asdict(), "summary": str(fit)} for fit in fits]
    return {
        "launcher": launch.launcher if launch else None,
        "ranks": [_describe_rank(rank, *facts) for rank, facts in enumerate(everyone)],
        "disagreements": find_disagreements([versions for _, versions in everyone]),
        "engines": store_group.all_gather(engines)[0],
        "backends": [verdicts[name] for name in backends],
        "p2p_off": p2p_off,
        "auto": auto if auto in usable else None,
    }


def _try_backend(
    name: str, group: dist.ProcessGroup, device: torch.device, store_group: StoreGroup
) -> dict[str, Any]:
    try:
        with (
            AllReduce(
                group, [_TRIAL], device=device, backend=name, timeout_s=store_group.timeout_s
            ) as ar,
            store_group.propagating_errors(f"the self-test of {name}"),
        ):
            total = ar.all_reduce(torch.ones(1, _TRIAL.hidden, device=device).bfloat16())
            ar.check()
            multicast = ar.multicast
            if not bool((total == store_group.size).all()):
                raise SetupError("its self-test gave a wrong result")
    except SetupError as error:
        failure = error if isinstance(error, StepFailed) else error.__cause__
        if not isinstance(failure, StepFailed):
            raise
        return _unusable(name, failure, store_group.size)
    reason = "it was set up, and summed correctly"
    passed = {"usable": True, "failed_self_test": False, "multicast": multicast}
    return {"name": name, **passed, "reason": reason, "remedy": None}


def _unusable(name: str, failure: StepFailed, world_size: int) -> dict[str, Any]:
    failed = {"usable": False, "failed_self_test": "self-test" in failure.purpose}
    return {"name": name, **failed, "multicast": False, **explain(failure, world_size)}


def explain(failure: StepFailed, world_size: int) -> dict[str, str]:
    """Separates the reasons for a failure from their remedies."""
    reasons, remedies = {}, []
    for rank, text in failure.reasons.items():
        own = _ADVICE.search(text)
        usual = next(advice for pattern, advice in _USUAL_ADVICE if re.search(pattern, text))
        reasons[rank] = text[: own.start()] if own else text
        remedies.append(own[1] if own else usual)
    unanimous = len(reasons) == world_size and len(set(reasons.values())) == 1
    return {
        "reason": reasons[0] if unanimous else describe_by_rank(reasons),
        "remedy": ". ".join(dict.fromkeys(remedies)),
    }


def find_disagreements(versions: Sequence[dict[str, str | None]]) -> dict[str, list[int]]:
    """For each component, the ranks that lack its commonest version. Lower ranks win a tie."""
    odd_ranks = {}
    for name in versions[0]:
        [(usual, _)] = Counter(own.get(name) for own in versions).most_common(1)
        if odd := [rank for rank, own in enumerate(versions) if own.get(name) != usual]:
            odd_ranks[name] = odd
    return odd_ranks


def _describe_rank(rank: int, topology: RankTopology, versions: dict[str, Any]) -> dict[str, Any]:
    gpu = topology.gpu and {key: getattr(topology.gpu, key) for key in _GPU_KEYS}
    return {"rank": rank, "host": topology.host, "gpu": gpu, "versions": versions}
