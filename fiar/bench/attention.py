"""`python -m fiar.bench.attention`: the host's cost of the padding dispatcher and staging guard."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

from fiar.attention import Dispatcher
from fiar.attention.padding import RULES
from fiar.errors import FiarError

_BATCHES = (4, 32, 256, 2048, 8192)
_MAX_BATCH, _MAX_REPEATS = 16384, 100_000


def measure_dispatch(repeats: int) -> list[dict[str, Any]]:
    """Microseconds a look-up, over decode and mixed batches of 1 to 256 requests at K = 5."""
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
    import torch

    from fiar.attention.wrappers import wrapper_classes
    from fiar.bench import attention_plan

    if not torch.cuda.is_available():
        raise FiarError("the plan benchmark needs a CUDA GPU")
    wrapper_classes()  # explains a missing FlashInfer
    return {**attention_plan.describe(), "rows": list(attention_plan.measure(batches, repeats))}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m fiar.bench.attention", description=__doc__)
    parser.add_argument("what", choices=["dispatch", "plan"], help="plan needs a GPU")
    parser.add_argument("--batch", type=int, nargs="+", default=_BATCHES, help="requests a plan")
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
    print(json.dumps(report, indent=2) if options.json else _as_table(report))
    return int(any(row.get("wrong") for row in report["rows"]))


def _as_table(report: dict[str, Any]) -> str:
    """Only data lines lack a leading '#'."""
    columns = list(report["rows"][0])
    cells = [columns, *([str(row[column]) for column in columns] for row in report["rows"])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    header, *data = ("  ".join(map(str.rjust, line, widths)) for line in cells)
    notes = [f"# {name}: {value}" for name, value in report.items() if name != "rows"]
    return "\n".join([*notes, f"# {header}", *(f"  {line}" for line in data)])


if __name__ == "__main__":
    sys.exit(main())
