"""Which kernels the GPU ran. `fiar_stats` cannot tell, since a graph's replay runs no Python."""

import re
from collections import Counter

FIAR, NCCL = "fiar", "NCCL"
# Whose kernel a name is, for each operation. Inductor names its own after their neighbours too.
ALL_REDUCES = {
    None: r"^triton_|\bfiar::Shard\b",
    FIAR: r"\bfiar::all_reduce_kernel\b",
    NCCL: r"^nccl.*AllReduce",
    "other": r"(?i)all_?reduce|cross_device_reduce",
}
GATHERS = {FIAR: r"\bfiar::Shard\b", NCCL: r"^nccl.*AllGather"}
GEMMS = {"fp8": r"\bfiar::gemm_kernel<.*fp8_e4m3", "bf16": r"\bfiar::gemm_kernel<"}  # fiar's


def count_launches(events):
    """Kernels by name, from a torch profiler trace. Each shares a number with its launch.

    Graphs with no all-reduce are left out, since fiar times its GEMMs in graphs of its own.
    """
    graphs = {event["args"]["correlation"]: Counter() for event in events if _launches_graph(event)}
    direct = Counter()
    for event in events:
        if event.get("cat") == "kernel":
            graphs.get(event["args"]["correlation"], direct)[event["name"]] += 1
    of_model = (kernels for kernels in graphs.values() if count_kernels(ALL_REDUCES, kernels))
    return {"replayed": dict(sum(of_model, Counter())), "direct": dict(direct)}


def _launches_graph(event):
    return event.get("cat") in ("cuda_runtime", "cuda_driver") and "GraphLaunch" in event["name"]


def count_kernels(forms, *launches):
    """Sums counts of kernels by name under the key of the first of `forms` that a name matches."""
    counts = Counter()
    for name, count in sum(map(Counter, launches), Counter()).items():
        if key := next((key for key, form in forms.items() if re.search(form, name)), None):
            counts[key] += count
    return counts
