"""The verdict must be able to fail. These tests need no GPU."""

import pytest

from tests.vllm_gpu import models
from tests.vllm_gpu.cases import Case
from tests.vllm_gpu.trace import ALL_REDUCES, count_kernels, count_launches
from tests.vllm_gpu.verdict import judge

CASE = Case("small", 2, models.qwen3, 32, drafter_hidden=56, stalls=True)
# As the profiler names them on an H100.
FIAR = "void fiar::all_reduce_kernel<fiar::OneShot<__nv_bfloat16>, false>(fiar::Call)"
NCCL = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
GATHER = "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
FIAR_GATHER = "void fiar::all_reduce_kernel<fiar::Gather<float>, false, fiar::Shard<float> >()"
GEMM = "void fiar::gemm_kernel<fiar::WarpTile<__nv_bfloat16, false, 1>, __nv_bfloat16>()"
CLEAR, TIE = [4.0, 1.0, -2.0], [4.0, 3.97, -2.0]
ERROR = (
    "Worker failed with error 'tensor-parallel rank 1 did not join a call within 3 s. The outputs "
    "of that call and of later ones hold NaN (hosts: rank 1: gb02). Read that worker's log, check "
    "its GPU, and restart the server', please check the stack trace above for the root cause"
)


def health(replayed):
    traffic = [{"backend": "cuda", "replayed": replayed, "calls": replayed + 7}]
    waited_s = [replayed / 10, 0.5]
    return {"traffic": traffic, "waited_s": waited_s, "timeout_s": 240.0, "missed_deadlines": 0}


def result(kernel, gather):
    layers = [{"kind": f"[{width}, 8]", "layers": 2, "fiar_tokens": [8]} for width in CASE.widths]
    call = {"backend": "cuda", "pattern": "norm", "route": "oneshot", "count": 5}
    return {
        "answers": [{"tokens": [0] * 8, "logits": [list(step) for step in [TIE, CLEAR] * 4]}],
        "health": [[health(replayed) for _ in range(2)] for replayed in (3, 13)],
        "stall": {
            **{"expected": [5, 6, 7, 8], "tokens": [5, 6, 7], "error": ERROR, "host": "gb02"},
            **{"stalled_s": 0.0, "logged_s": 4.2, "raised_s": 8.3},
        },
        "drafted": 20,
        "accepted": 19,
        "launches": {"replayed": {kernel: 8, gather: 2, GEMM: 4}, "direct": {NCCL: 5}},
        "stats": [
            {
                "backend": "cuda",
                "calls": [call | {"hidden": width} for width in CASE.widths],
                "linear_layers": layers,
            }
            for _ in range(2)
        ],
    }


def failures(changes, stock_kernel=NCCL):
    fiar = result(FIAR, FIAR_GATHER)
    for (*path, last), value in changes.items():
        parent = fiar
        for key in path:
            parent = parent[key]
        parent[last] = value
    return [text for passed, text in judge(CASE, result(stock_kernel, GATHER), fiar) if not passed]


def test_rounding_passes_and_so_does_anything_after_a_tie():
    assert not failures({("answers", 0, "logits", 1): [4.03, 0.95, -2.1]})
    assert not failures({("answers", 0, "tokens", 4): 1, ("answers", 0, "logits", 5): [0, 9, 0]})


@pytest.mark.parametrize(
    ("path", "value", "complaint"),
    [
        (("answers", 0, "logits", 7, 2), -2.2, "logits: off by 5.00%"),
        (("answers", 0, "logits", 3, 1), float("nan"), "logits: off by nan"),
        (("answers", 0, "tokens", 5), 1, "1 elsewhere"),
        (("answers", 0, "tokens", 0), 1, "steps compared: 1 of 8"),
        (("answers", 0, "tokens"), [0] * 7, "answer lengths"),
        (("stats", 1, "backend"), None, "cuda None"),
        (("stats", 0, "calls", 1, "backend"), "trtllm", "56: trtllm norm oneshot 5; no norm"),
        (("stats", 0, "calls", 0, "pattern"), "sum", "32: cuda sum oneshot 5; no norm"),
        (("launches", "replayed", NCCL), 1, "graphs: fiar 8, NCCL 1"),
        (("launches", "direct", GATHER), 1, "all-gather kernels: fiar 2, NCCL 1"),
        (("launches", "replayed", GEMM), 0, "GEMM in replayed graphs: none"),
        (("stats", 0, "linear_layers", 1, "fiar_tokens"), [], "width 56: 0 of 2"),
        (("health", 1, 1, "traffic", 0, "replayed"), 3, "[[10, 10], [0, 10]] (traced: [10, 10])"),
        (("health", 1, 0, "waited_s", 1), 1e9, "waits for each rank"),
        (("health", 1, 1, "timeout_s"), 1800, "deadline and misses"),
        (("accepted",), 3, "drafts accepted: 3 of 20"),
        (("stall", "stalled_s"), None, "no graph was replayed"),
        (("stall", "error"), None, "the error: none"),
        (("stall", "error"), "RPC call to sample_tokens timed out.", "the error: RPC"),
        (("stall", "error"), ERROR.replace("rank 1 did", "rank 0 did"), "rank 0 did not"),
        (("stall", "error"), ERROR.partition(" Read")[0], "the error: Worker"),
        (("stall", "host"), "gb03", "the error: Worker"),
        (("stall", "logged_s"), 8.1, "named the rank after 8.1 s"),
        (("stall", "logged_s"), None, "named the rank never"),
        (("stall", "raised_s"), 13.5, "raised after 13.5 s"),
        (("stall", "tokens"), [5, 6, 7, 0], "tokens that left: [5, 6, 7, 0]"),
        (("stall", "tokens"), [5, 6], "tokens that left: [5, 6]"),
    ],
)
def test_each_fault_fails_one_check(path, value, complaint):
    (text,) = failures({path: value})
    assert complaint in text


def test_graphs_without_fiars_kernel_fail():
    assert "graphs: none" in failures({("launches",): {"replayed": {}, "direct": {FIAR: 10}}})[0]


def test_a_trace_that_misses_stocks_all_reduces_proves_nothing():
    (text,) = failures({}, stock_kernel="renamed")
    assert "(stock: none)" in text


def test_a_kernel_counts_as_replayed_only_if_a_graph_of_the_model_launched_it():
    def event(category, name, number):
        return {"cat": category, "name": name, "args": {"correlation": number}}

    events = [
        {"name": "process_name"},
        *[event("kernel", FIAR, number) for number in (1, 1, 2)],
        *[event("kernel", GEMM, number) for number in (1, 3)],
        *[event("cuda_runtime", "cudaGraphLaunch", number) for number in (1, 3)],
        event("cuda_runtime", "cudaLaunchKernelExC", 2),
    ]
    assert count_launches(events) == {"replayed": {FIAR: 2, GEMM: 1}, "direct": {FIAR: 1}}


def test_kernels_are_told_apart():
    names = FIAR, NCCL, "trtllm::allreduce_fusion_kernel", GATHER, "triton_red_fused_all_reduce_0"
    counts = count_kernels(ALL_REDUCES, dict.fromkeys([*names, FIAR_GATHER, GEMM], 2))
    assert counts == {"fiar": 2, "NCCL": 2, "other": 2}
