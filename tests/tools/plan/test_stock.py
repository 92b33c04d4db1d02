"""What `fiar plan` and `fiar explain` say of stock vLLM, against the installed release."""

import json
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from fiar.serving import vllm_releases as releases
from fiar.serving.gpus import GPUS
from fiar.tools.plan.stock import StockVllm
from tests.tools.plan import stock_jobs
from tests.tools.plan.servers import mnnvl_router, read_server
from tests.vllm.device import RELEASE, models

pytestmark = pytest.mark.extended

INSTALLED = releases.RELEASES["{}.{}".format(*RELEASE)]


@dataclass
class Case:
    """`effects` are those expected on 0.27 and later, so that no case passes by being empty."""

    target: int
    drafter: int | None
    method: str | None
    effects: tuple[str, str]
    tp: int = 8
    eager: bool = True
    compiled: bool = True
    limit_mib: float | None = None
    max_tokens: int = 2048
    gpu: str = "gb200"
    backend: str = "mnnvl"


CASES = {  # CI runs the first four
    "wider EAGLE-3": Case(4096, 7168, "eagle3", ("crash", "unfused"), eager=False),
    "Markov head first": Case(7168, 7168, "dspark", ("crash", ""), compiled=False),
    "restart": Case(256, 4096, "draft_model", ("crash", "crash"), tp=2),
    "raised limit": Case(7168, None, None, ("crash", "crash"), eager=False, limit_mib=16),
    "raised limit, eager on": Case(7168, None, None, ("crash", ""), limit_mib=16),
    "no drafter": Case(7168, None, None, ("", "")),
    "wider EAGLE-3, eager on": Case(4096, 7168, "eagle3", ("crash", "unfused")),
    "wider standalone": Case(4096, 7168, "draft_model", ("crash", "unfused")),
    "narrower standalone": Case(7168, 1024, "draft_model", ("", "")),
    "Markov head, compiled": Case(7168, 7168, "dspark", ("crash", "")),
    "first width caps": Case(
        7168,
        4096,
        "dflash",
        ("bypass crash fault", "bypass unfused"),
        tp=4,
        compiled=False,
        max_tokens=8192,
    ),
    "trtllm, narrower standalone": Case(
        7168, 2048, "draft_model", ("crash", "crash"), gpu="b200", backend="trtllm"
    ),
    "trtllm, wider EAGLE-3": Case(
        4096, 7168, "eagle3", ("crash", "bypass unfused"), gpu="h200", backend="trtllm"
    ),
    "GB300": Case(4096, 7168, "eagle3", ("crash", "unfused"), gpu="gb300"),
    "H100": Case(4096, 7168, "eagle3", ("crash", "unfused"), gpu="h100", eager=False),
}


def describe(case, folder):
    """The same server, for fiar and as vLLM's engine arguments."""
    target = models.qwen3(folder, case.target)
    extra = {"markov_rank": 512} if case.method == "dspark" else {}
    drafter = case.drafter and models.qwen3(folder, case.drafter, **extra)
    passes = {"fi_allreduce_fusion_max_size_mb": case.limit_mib}
    arguments = models.engine_arguments(
        target, case.tp, max_tokens=case.max_tokens, passes=passes, max_num_seqs=32
    )
    arguments["compilation_config"]["mode"] = 3 if case.compiled else 0
    if case.method in (
        "eagle3",
        "draft_model",
    ):  # the other cases' drafters leave the pass as it is
        arguments["speculative_config"] = {
            "method": case.method,
            "model": drafter,
            "num_speculative_tokens": 3,
        }
    flags = [
        target,
        "-tp",
        case.tp,
        "--max-num-seqs",
        32,
        "--max-num-batched-tokens",
        case.max_tokens,
    ]
    flags += ["-cc", json.dumps(arguments["compilation_config"])]
    if drafter:
        flags += ["--spec-model", drafter, "--spec-method", case.method, "--spec-tokens", 3]
    variables = {
        "VLLM_ALLREDUCE_USE_FLASHINFER": str(int(case.eager)),
        "VLLM_FLASHINFER_ALLREDUCE_BACKEND": case.backend,
    }
    return read_server(flags, variables, GPUS[case.gpu], INSTALLED), arguments, variables


def probes(stock, start, hazards):
    """Every small count, a spread of large ones, and both sides of every edge that is claimed."""
    edges = {
        edge for hazard in hazards for span in hazard.tokens for edge in (span.start, span.stop)
    }
    by_hand = start.order == "hand-written" and stock.deployment.limits.fusion_bytes is None
    return [
        (caller.source, tokens, caller.hidden, hand_written)
        for caller in stock.callers(start.order)
        for tokens in sorted(
            {*range(1, 140), *range(140, 9000, 101), *edges, *(n - 1 for n in edges)}
        )
        for hand_written in {False, by_hand}
        if 1 <= tokens <= caller.max_tokens
    ]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=pytest.mark.release if index >= 4 else ())
        for index, (name, case) in enumerate(CASES.items())
    ],
)
def test_vllm_fails_exactly_where_the_plan_says_and_fiar_is_nowhere_slower(host, case):
    server, arguments, variables = describe(case, host.folder)
    stock = StockVllm(server, case.backend, 2 << 20)
    hazards, starts, deployment = list(stock.hazards()), stock.starts(), stock.deployment
    plays = [
        (
            start.order,
            [(caller.source, n, caller.hidden) for caller, n in stock.warm_up_calls(start.order)],
            probes(stock, start, hazards),
        )
        for start in starts
    ]
    env = variables | {"STAND_IN_CAPABILITY": server.gpu.capability}
    results = host.run(stock_jobs.play, arguments, plays, env=env)

    router = mnnvl_router(deployment)
    for start, (buffer_bytes, outcomes) in zip(starts, results, strict=True):
        assert buffer_bytes == stock.buffer_bytes(start), start
        for (source, tokens, hidden, by_hand), (path, outcome) in outcomes.items():
            claimed = {
                hazard.effect
                for hazard in hazards
                if (hazard.start, hazard.caller.source) == (start, source)
                and (hazard.path == "hand-written") == by_hand
                and any(tokens in span for span in hazard.tokens)
            }
            seen = {outcome} & {"crash", "fault"}
            if path != ("hand-written" if by_hand else "fused"):
                seen |= lost_routes(case, deployment, source, tokens, hidden, by_hand, path)
            assert claimed == seen, (start, source, tokens, path, outcome)
            if outcome == "ok" and tokens * hidden * 2 <= deployment.cutoff_bytes():
                assert router.route(tokens, hidden, "bfloat16").reason == "fits"
            if path == "fused":
                assert tokens <= deployment.fusion_token_bound()
                assert tokens * hidden * 2 <= deployment.cutoff_bytes()
    effects = sorted({hazard.effect for hazard in hazards})
    assert effects == case.effects[INSTALLED.name != "0.27"].split()


def lost_routes(case, deployment, source, tokens, hidden, by_hand, path):
    """What a call that was not fused has missed, although the size limits allow it."""
    limits, size_bytes = deployment.limits, tokens * hidden * 2
    if by_hand:
        return {"unfused"} if size_bytes <= limits.helper_bytes else set()
    lost = {"bypass"} if path is None and size_bytes <= (limits.eager_bytes or 0) else set()
    counted_at = hidden if case.method == "draft_model" else case.target
    if source in ("target", "drafter") and tokens * counted_at * 2 <= (limits.fusion_bytes or 0):
        lost.add("unfused")
    return lost


def test_the_defaults_are_the_installed_releases(host):
    gpus, world_sizes = GPUS.values(), (2, 4, 6, 8, 16, 32)
    asked = [(gpu.capability, gpu.memory_gib, gpu.per_node) for gpu in gpus]
    eager_by_default, results = host.run(stock_jobs.defaults, asked, world_sizes)
    assert eager_by_default == INSTALLED.eager_by_default
    model, eager = models.qwen3(host.folder, 4096), {"VLLM_ALLREDUCE_USE_FLASHINFER": "1"}
    for gpu, (batch, limits) in zip(gpus, results, strict=True):
        for tp in world_sizes:
            ours = read_server([model, "-tp", tp], eager, gpu, INSTALLED).deployment()
            assert [ours.max_num_batched_tokens, ours.max_num_seqs] == batch
            assert (ours.limits.fusion_bytes, ours.limits.eager_bytes) == limits[tp]
    uncompiled, on_v2 = host.run(stock_jobs.architecture_lists)
    assert uncompiled == INSTALLED.uncompiled_architectures
    assert on_v2 == (releases.V2_ARCHITECTURES_027 if INSTALLED.name == "0.27" else None)


def test_a_collected_pass_takes_the_workspace_with_it(host):
    arguments = models.engine_arguments(models.qwen3(host.folder, 4096), 8)
    assert not host.run(stock_jobs.workspace_survives_a_pass, arguments)


def test_explain_reads_the_installed_packages_own_errors(cli, host):
    arguments = models.engine_arguments(models.qwen3(host.folder, 7168), 8)
    env = {"VLLM_ALLREDUCE_USE_FLASHINFER": "0", "VLLM_LOGGING_COLOR": "1"}
    host.run(stock_jobs.log_errors, arguments, env=env)
    findings = cli.json("explain", "-", "--hidden", 7168, input=host.log)["findings"]
    assert [
        (
            finding["kind"],
            finding["count"],
            [(c["tp"], c["hidden"], c["tokens"]) for c in finding["candidates"]],
        )
        for finding in findings
    ] == [
        ("mnnvl", 1, [(8, 7168, [7, 7])]),
        ("vllm_assertion", 1, [(8, 7168, [128, 128])]),
        ("trtllm", 1, [(8, 2560, [6554, 6554])]),
        ("trtllm_dtype", 1, []),
        ("trtllm", 1, [(8, 2048, [9000, 9000])]),
    ]
    assert (findings[0]["buffer_bytes"], findings[0]["required_bytes"]) == (698368, 802816)
    assert "the traceback shows vLLM's fused op" in findings[0]["remedy"]
    assert "The log says bfloat16." in findings[0]["notes"]
    assert "takes 6553 tokens" in findings[2]["cause"]
    assert ["only warned" in finding["cause"] for finding in findings] == [False] * 4 + [True]


def test_explain_reads_attentions_error_as_flashinfers_header_words_it(cli):
    header = Path(find_spec("flashinfer").origin).parent / "data/include/flashinfer/allocator.h"
    statement = re.search(r'oss << ("Buffer overflow.*?");', header.read_text(), re.DOTALL)[1]
    values = {
        "name": "batch_decode_tmp_v",
        "size": "900",
        "alignment": "16",
        "remaining_space": "7",
    }
    parts = (part.strip() for part in statement.split("<<"))
    message = "".join(values.get(part, part.strip('"')) for part in parts)
    (finding,) = cli.json("explain", "-", input=message)["findings"]
    assert [finding[key] for key in ("kind", "required_bytes", "buffer_bytes")] == [
        "attention",
        900,
        7,
    ]
