"""`python -m fiar.bench.attention`: the host's cost of the padding dispatcher and staging guard."""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fiar.attention import Dispatcher, guard_staging
from fiar.attention.padding import RULES
from fiar.attention.wrappers import wrapper_classes
from fiar.bench.harness import Candidate, interleave
from fiar.capacity.units import MIB
from fiar.errors import FiarError
from fiar.output import print_json, print_table

_BATCHES = (4, 32, 256, 2048, 8192)
_MAX_BATCH, _MAX_REPEATS = 16384, 100_000
IMPLEMENTATIONS = ("stock", "pageable", "events")
PLANS_AHEAD = 8
_QO_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_TOKENS = 8, 2, 64, 16
_PAGES_PER_REQUEST, _POOL_PAGES = 32, 256
_CYCLES_PER_US = 2000  # roughly
_LONG_BUSY_US = 100_000
_WARM_UP_PLANS = 30
_SCRATCH_BYTES = 1024 * MIB  # graph-mode plans reserve 32 KiB per request

Plan = Callable[[], None]


def measure_dispatch(repeats: int) -> list[dict[str, Any]]:
    """Microseconds per look-up, over decode and mixed batches of 1 to 256 requests at K = 5."""
    batches = [(n, 6 * n, 6) for n in range(1, 257)] + [(n, 6 * n + 94, 100) for n in range(1, 257)]

    def sweep_us(dispatcher: Dispatcher) -> float:
        start_ns = time.perf_counter_ns()
        for requests, tokens, query_len in batches:
            dispatcher.dispatch(requests, tokens, query_len)
        return (time.perf_counter_ns() - start_ns) / 1e3 / len(batches)

    rows = []
    for rules in RULES:
        dispatcher = Dispatcher(256, 5, rules=rules)
        first_us = sweep_us(dispatcher)
        time_us = statistics.median(sweep_us(dispatcher) for _ in range(repeats))
        rows.append({"rules": rules, "first_us": round(first_us, 3), "time_us": round(time_us, 3)})
    return rows


def measure_plan(batches: Sequence[int], repeats: int) -> dict[str, Any]:
    """The host time of the decode wrapper's `plan()`: stock, and under each mode of the guard."""
    if not torch.cuda.is_available():
        raise FiarError("the plan benchmark needs a CUDA GPU")
    wrapper_classes()  # explains a missing FlashInfer
    import flashinfer

    versions = {"flashinfer": flashinfer.__version__, "torch": torch.__version__}
    return {"gpu": torch.cuda.get_device_name(), **versions, "rows": [*plan_rows(batches, repeats)]}


def plan_rows(
    batches: Sequence[int], repeats: int, device: str = "cuda"
) -> Iterator[dict[str, Any]]:
    """A row for each way to plan, batch size and implementation."""
    scratch = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device=device)
    for entry in "plan", "fast_decode_plan":
        for batch in batches:
            made = {name: _make(name, entry, batch, scratch) for name in IMPLEMENTATIONS}
            plans = {name: plan for name, (_, plan) in made.items()}
            samples_us = _sample_us(plans, repeats)
            busy_samples_us = _sample_us(plans, repeats, 2 * statistics.median(samples_us["stock"]))
            outputs = _outputs([wrapper for wrapper, _ in made.values()], batch, device)
            for (name, (_, plan)), output in zip(made.items(), outputs, strict=True):
                longest_ms, waited = _plan_behind_busy_gpu(plan)
                yield {
                    "entry": entry,
                    "batch": batch,
                    "implementation": name,
                    "time_us": round(statistics.median(samples_us[name]), 2),
                    "ratio_to_stock": _ratio(statistics.median, samples_us, name),
                    # The means show what only some plans pay: an event.
                    "mean_ratio": _ratio(statistics.fmean, samples_us, name),
                    "busy_ratio": _ratio(statistics.median, busy_samples_us, name),
                    "busy_mean_ratio": _ratio(statistics.fmean, busy_samples_us, name),
                    "longest_ahead_ms": round(longest_ms, 3),
                    "waited": waited,
                    "wrong": int((output != outputs[0]).sum()),
                }


def _make(implementation: str, entry: str, batch: int, scratch: torch.Tensor) -> tuple[Any, Plan]:
    import flashinfer

    # Pinned, so that the staging buffer is the only pageable source of any size.
    indptr = torch.empty(batch + 1, dtype=torch.int32, pin_memory=True)
    torch.arange(0, (batch + 1) * _PAGES_PER_REQUEST, _PAGES_PER_REQUEST, out=indptr)
    last_page_len = torch.empty(batch, dtype=torch.int32, pin_memory=True).fill_(_PAGE_TOKENS)
    indices = torch.arange(int(indptr[-1]), dtype=torch.int32, device=scratch.device) % _POOL_PAGES
    options: dict[str, Any] = {}
    if entry == "fast_decode_plan":
        options = {
            "use_cuda_graph": True,
            "paged_kv_indptr_buffer": indptr.to(scratch.device, copy=True),
            "paged_kv_indices_buffer": indices.clone(),
            "paged_kv_last_page_len_buffer": last_page_len.to(scratch.device, copy=True),
        }
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        scratch, use_tensor_cores=True, backend="fa2", **options
    )
    if implementation != "stock":
        guard_staging(wrapper, mode=implementation)
    arguments = indptr, indices, last_page_len, _QO_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_TOKENS
    wrapper.plan(*arguments)
    if entry == "plan":
        return wrapper, functools.partial(wrapper.plan, *arguments)
    return wrapper, functools.partial(flashinfer.decode.fast_decode_plan, wrapper, *arguments)


def _time_ns(plan: Plan) -> int:
    start_ns = time.perf_counter_ns()
    plan()
    return time.perf_counter_ns() - start_ns


@dataclass
class _TimedPlan(Candidate):
    plan: Plan
    busy_us: float  # the length of a kernel that is running meanwhile

    def time_us(self) -> float:
        torch.cuda.synchronize()
        if self.busy_us:
            torch.cuda._sleep(int(self.busy_us * _CYCLES_PER_US))
        return _time_ns(self.plan) / 1e3


def _sample_us(plans: dict[str, Plan], repeats: int, busy_us: float = 0) -> dict[str, list[float]]:
    candidates = [_TimedPlan(plan, busy_us) for plan in plans.values()]
    times_us = interleave(candidates, _WARM_UP_PLANS + repeats)
    return {name: times[_WARM_UP_PLANS:] for name, times in zip(plans, times_us, strict=True)}


def _ratio(
    average: Callable[[list[float]], float], samples: dict[str, list[float]], name: str
) -> float:
    return round(average(samples[name]) / average(samples["stock"]), 3)


def _plan_behind_busy_gpu(plan: Plan) -> tuple[float, bool]:
    """The longest of a run of plans, and whether the GPU had got free before they were done."""
    torch.cuda.synchronize()
    torch.cuda._sleep(_LONG_BUSY_US * _CYCLES_PER_US)
    free = torch.cuda.Event()
    free.record()
    longest_ns = max(_time_ns(plan) for _ in range(1 + PLANS_AHEAD))
    waited = free.query()
    torch.cuda.synchronize()
    return longest_ns / 1e6, waited


def _outputs(wrappers: Sequence[Any], batch: int, device: str) -> list[torch.Tensor]:
    half: dict[str, Any] = {"dtype": torch.float16, "device": device}
    cache = torch.randn(_POOL_PAGES, 2, _PAGE_TOKENS, _KV_HEADS, _HEAD_DIM, **half)
    query = torch.randn(batch, _QO_HEADS, _HEAD_DIM, **half)
    return [wrapper.run(query, cache) for wrapper in wrappers]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m fiar.bench.attention", description=__doc__)
    parser.add_argument("what", choices=["dispatch", "plan"], help="plan needs a GPU")
    parser.add_argument("--batch", type=int, nargs="+", default=_BATCHES, help="requests per plan")
    parser.add_argument("--repeats", type=int, default=500, help="samples behind each median")
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    options = parser.parse_args(argv)
    if not all(1 <= batch <= _MAX_BATCH for batch in options.batch):
        parser.error(f"--batch must be from 1 to {_MAX_BATCH}")
    if not 1 <= options.repeats <= _MAX_REPEATS:
        parser.error(f"--repeats must be from 1 to {_MAX_REPEATS}")
    try:
        if options.what == "plan":
            report = measure_plan(options.batch, options.repeats)
        else:
            report = {"rows": measure_dispatch(options.repeats)}
    except FiarError as error:
        parser.error(str(error))
    (print_json if options.json else _print_report)(report)
    return int(any(row.get("wrong") for row in report["rows"]))


def _print_report(report: dict[str, Any]) -> None:
    for name, value in report.items():
        if name != "rows":
            print(f"# {name}: {value}")
    rows = report["rows"]
    print_table(list(rows[0]), [list(row.values()) for row in rows], commented=True)


if __name__ == "__main__":
    sys.exit(main())
