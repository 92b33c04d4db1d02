"""Measures the two servers in turn, and judges the difference."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fiar.errors import UsageError
from fiar.files import write_json
from fiar.tools.compare.load import Load, Sample, run_client
from fiar.tools.compare.server import Server, serving

# Two starts of one server differ by some amount that repeats within a start do not show.
MIN_NOISE = 0.01
# A bfloat16 logit from 32 to 64 is rounded to steps of this size.
TIE_LOGPROB = 0.25
_GREEDY_TOKENS = 64
_PROMPTS = (
    "The three largest cities of Japan are",
    "def binary_search(items, target):\n",
    "Question: What is 17 times 23? Work it out step by step.\nAnswer:",
    "Once upon a time, in a village by the sea,",
    "Translate into French: The train leaves at seven.\n",
    "A hash table differs from a balanced tree in that",
    "SELECT name, COUNT(*) FROM",
    "To bake bread, first",
)

Output = list[tuple[str, dict[str, float]]]  # each token, and the likeliest at its place


@dataclass(frozen=True)
class Row:
    """Medians over the repeats. `spread` is the range of their tokens/s, over its median."""

    concurrency: int
    tokens_per_s: float
    tpot_ms: float
    spread: float
    acceptance_length: float | None
    repeats: int

    @classmethod
    def of(cls, concurrency: int, samples: Sequence[Sample]) -> "Row":
        rates, tpots_ms, lengths = zip(*samples, strict=True)
        rate = statistics.median(rates)
        length = statistics.median(lengths) if all(lengths) else None
        spread = (max(rates) - min(rates)) / rate
        return cls(concurrency, rate, statistics.median(tpots_ms), spread, length, len(samples))


@dataclass
class Run:
    """One server's figures, as far as they have been measured."""

    startup_s: float
    kv_cache_tokens: int | None
    rows: list[Row] = field(default_factory=list)
    fiar_share: float | None = None


class Comparison:
    """Keeps its logs in `folder`, and there too its `report()` after each measurement."""

    def __init__(self, folder: Path, progress: Callable[[str], None]) -> None:
        self.folder, self._progress = folder, progress
        self.runs: dict[str, Run] = {}
        self._outputs: dict[str, list[Output | None]] = {}
        self._is_finished = False

    def measure(
        self, command: Sequence[str], load: Load, url: str | None, timeout_s: float
    ) -> None:
        """`timeout_s` holds for a server's start, and for each run of the client."""
        for side, with_fiar in ("stock", False), ("fiar", True):
            name, log = f"the server {'with' if with_fiar else 'without'} fiar", f"{side}.log"
            self._progress(f"Starting {name}; its log is {self.folder / log}")
            start_s = time.monotonic()
            with serving(name, command, with_fiar, url, timeout_s, self.folder / log) as server:
                run = Run(time.monotonic() - start_s, server.kv_cache_tokens())
                self._progress(f"{side}: ready after {run.startup_s:.0f} s; reading greedy outputs")
                if server.runs_fiar() and not with_fiar:
                    raise UsageError(
                        "the command switches fiar on by itself, so there is no stock server",
                        remedy="Leave FIAR_VLLM and FIAR_SGLANG to fiar compare",
                    )
                self.runs[side] = run
                tokens = min(_GREEDY_TOKENS, load.output_tokens)
                self._outputs[side] = [server.greedy_output(text, tokens) for text in _PROMPTS]
                self._load(side, server, load, timeout_s)
                run.fiar_share = server.fiar_share()
                if with_fiar and not server.runs_fiar():
                    raise server.processes.failure(
                        "shows no sign of fiar. It needs fiar installed, tensor parallelism, and "
                        "a launcher that passes FIAR_VLLM or FIAR_SGLANG on"
                    )
                self._is_finished = with_fiar
                self._save()

    def _load(self, side: str, server: Server, load: Load, timeout_s: float) -> None:
        rows = self.runs[side].rows
        for index, concurrency in enumerate(load.concurrencies):
            samples = []
            for repeat in range(load.repeats):
                # New prompts for each run, or the prefix cache would serve them. Both get the same.
                seed = index * load.repeats + repeat
                log = self.folder / f"{side}-client-{concurrency}-{repeat}.log"
                samples.append(run_client(server, load, concurrency, seed, timeout_s, log))
                rows[index:] = [Row.of(concurrency, samples)]
                self._save()
                self._progress(
                    f"{side}: concurrency {concurrency}, run {repeat + 1} of {load.repeats}: "
                    f"{samples[-1].tokens_per_s:.1f} tokens/s"
                )

    def report(self) -> dict[str, Any]:
        runs = {side: asdict(run) for side, run in self.runs.items()}
        pairs = zip(*(run.rows for run in self.runs.values()), strict=False)
        gains = [gain(*pair) for pair in pairs] if len(runs) == 2 else []
        outputs = self._outputs
        agree = outputs_agree(outputs["stock"], outputs["fiar"]) if "fiar" in outputs else None
        return {
            "stock": runs.get("stock"),
            "fiar": runs.get("fiar"),
            "outputs_agree": agree,
            "gains": gains,
            "verdict": verdict([row["verdict"] for row in gains]) if self._is_finished else None,
            "folder": str(self.folder),
        }

    def _save(self) -> None:
        write_json(self.report(), self.folder / "compare.json", "the result")


def gain(stock: Row, fiar: Row) -> dict[str, Any]:
    """A difference counts if it is larger than both spreads together. One repeat has no spread."""
    speedup = fiar.tokens_per_s / stock.tokens_per_s
    noise = max(stock.spread + fiar.spread, MIN_NOISE) if fiar.repeats > 1 else math.inf
    word = "within noise" if abs(speedup - 1) <= noise else "faster" if speedup > 1 else "slower"
    return {"concurrency": stock.concurrency, "speedup": speedup, "verdict": word}


def verdict(words: Sequence[str]) -> str:
    """Of all concurrencies together: 'faster', 'slower', 'mixed' or 'within noise'."""
    clear = set(words) - {"within noise"}
    if len(clear) > 1:
        return "mixed"
    return clear.pop() if clear else "within noise"


def outputs_agree(stock: Sequence[Output | None], fiar: Sequence[Output | None]) -> bool | None:
    """None if the stock server gave no output to compare with."""
    pairs = [(one, other) for one, other in zip(stock, fiar, strict=True) if one]
    return all(_agree(one, other or []) for one, other in pairs) if pairs else None


def _agree(stock: Output, fiar: Output) -> bool:
    """Only up to the first token that differs, which must be a tie to both servers."""
    for (one, ones_logprobs), (other, others_logprobs) in zip(stock, fiar, strict=False):
        if one != other:
            return all(
                abs(logprobs.get(one, math.nan) - logprobs.get(other, math.nan)) <= TIE_LOGPROB
                for logprobs in (ones_logprobs, others_logprobs)
            )
    return len(stock) == len(fiar)
