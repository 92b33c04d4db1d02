"""`fiar plan` as an operator runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

MIB = 1 << 20
EAGLE = ("--tp", 8, "--num-speculative-tokens", 3, "--max-num-seqs", 256)
DSPARK = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "hidden_size": 7168,
    "dspark_markov_rank": 512,
    "dtype": "bfloat16",
}


@pytest.fixture
def wide(model):
    """A target and a wider drafter."""
    model({"hidden_size": 4096, "dtype": "bfloat16"})
    model({"hidden_size": 7168, "architectures": ["LlamaForCausalLMEagle3"]}, "drafter")
    return ("plan", "target", "--draft", "drafter", *EAGLE)


def hazards(report, version):
    (stock,) = (entry for entry in report["stock"] if entry["vllm_version"] == version)
    return {(h["effect"], h["source"], h["path"]): h for h in stock["hazards"]}


def test_a_wider_drafter(cli, wide):
    report = cli.json(*wide)
    assert [(d["source"], d["max_tokens"], d["decode_tokens"]) for d in report["demands"]] == [
        ("target", 16384, [1024]),
        ("drafter", 9362, [1024, 256]),
    ]
    assert (report["allocation_bytes"], report["fusion_tokens"]) == (514 * MIB, 2340)
    sizes = [
        (candidate["backend"], candidate["allocation_bytes"]) for candidate in report["candidates"]
    ]
    assert sizes == [("cuda", 514 * MIB), ("mnnvl", 770 * MIB)]
    crash = hazards(report, "0.27")["crash", "drafter", "fused"]
    assert (crash["tokens"], crash["when"]) == ([[97, 128]], "always")
    assert hazards(report, "0.35")["unfused", "target", "fused"]["tokens"] == [[1, 128]]


@pytest.mark.parametrize(
    ("version", "memory", "verdict", "finding"),
    [
        ("0.27", ("130", "8"), "crash", "capacity error at 97-128 tokens"),
        ("0.36", ("514", "770"), "no crash", "unfused at 1-128 tokens"),
    ],
)
def test_the_text_leads_with_memory_and_one_release(cli, wide, version, memory, verdict, finding):
    text = cli.text(*wide, "--vllm-version", version)
    lines = text.splitlines()
    assert lines[1].startswith(f"Memory per GPU: {memory[0]} MiB with fiar (at most ")
    assert lines[1].endswith(f", {memory[1]} MiB with stock.")
    assert lines[2] == f"Stock vLLM {version}: {verdict}"
    assert (finding in lines[3], text.count("Stock vLLM")) == (True, 1)


def test_the_markov_head_that_comes_first(cli, model):
    args = ("plan", model(DSPARK), "--tp", 8, "--spec-tokens", 5, "--max-num-seqs", 32)
    report = cli.json(*args)
    crash = hazards(report, "0.27")["crash", "target", "eager"]
    assert crash["tokens"] == [[7, 9], [25, 73]]
    assert (crash["created_for"], crash["buffer_bytes"]) == ([73, 512], 698368)
    assert "VLLM_ALLREDUCE_USE_FLASHINFER=1" in crash["when"]
    assert hazards(report, "0.35") == {}
    assert hazards(cli.json(*args, "--no-eager-flashinfer"), "0.27") == {}


@pytest.mark.parametrize("cap", ["2097152", "2,097,152", "2MiB", "2 mib", "2.5MiB"])
def test_a_cap_gives_holes_and_chunks(cli, model, cap):
    report = cli.json("plan", model(DSPARK), "--tp", 8, "--max-workspace", cap, "--backend=mnnvl")
    assert (report["allocation_bytes"], report["buffer_bytes"]) == (2 * MIB, 698368)
    assert report["capped"]
    assert [(span["tokens"], span["route"]) for span in report["demands"][0]["routes"]] == [
        ([1, 6], "oneshot"),
        ([7, 9], "twoshot"),
        ([10, 24], "twoshot"),
        ([25, 384], "chunked"),
        ([385, 9362], "collective"),
        ([9363, 16384], "collective"),
    ]


def test_the_plugins_variables_count(cli, wide):
    assert cli.json(*wide, env={"FIAR_MAX_WORKSPACE": "64MiB"})["allocation_bytes"] == 64 * MIB
    small = cli.json(*wide, env={"VLLM_ALLREDUCE_USE_FLASHINFER": "0"})
    assert small["allocation_bytes"] == 130 * MIB
    assert cli.json(*wide, "--vllm-version", "0.27.1")["allocation_bytes"] == 130 * MIB


@pytest.mark.parametrize(
    "flags",
    [
        ["-tp", "8", "--spec-model", "drafter", "--spec-tokens", "3", "--spec-method", "EAGLE-3"],
        ["--tensor_parallel_size=8", "-sc", '{"model": "drafter", "num_speculative_tokens": 3}'],
        ["-tp=8", "--speculative_config.model=drafter", "-sc.num-speculative-tokens", "3"],
        ["--tp", "8", "--draft", "drafter", "-sc", '{"num_speculative_tokens": 3, "x": 1}'],
    ],
)
def test_vllm_serves_spellings(cli, wide, flags):
    report = cli.json("plan", "target", *flags, "--max_num_seqs", 256, "--dtype", "auto")
    assert report | {"notes": []} == cli.json(*wide) | {"notes": []}


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        (["--max-num-batched-tokens", "8K"], "max_num_batched_tokens", 8192),
        (["--max-num-batched-tokens", "2.5k"], "max_num_batched_tokens", 2500),
        (["--max-model-len", "16"], "max_num_batched_tokens", 4096),
        (["--enforce-eager"], "fusion_tokens", None),
        (["-cc.mode=0"], "fusion_tokens", None),
        (["-cc.pass_config.fuse_allreduce_rms=False"], "fusion_tokens", None),
        (["-cc", '{"pass_config": {"fi_allreduce_fusion_max_size_mb": 0.5}}'], "fusion_tokens", 64),
        (["-cc.pass_config.fi_allreduce_fusion_max_size_mb", "2MiB"], "fusion_tokens", 256),
        (["--gpu", "H100"], "allocation_bytes", 130 * MIB),
        (["--granularity", "256MiB"], "allocation_bytes", 768 * MIB),
        (["--backend", "mnnvl"], "allocation_bytes", 770 * MIB),
        (["--backend", "trtllm", "--dtype", "fp32", "--gpu", "b200"], "backend", "trtllm"),
        (["--tp", "6"], "backend", "cuda"),
    ],
)
def test_settings_that_change_the_plan(cli, wide, flags, key, value):
    assert cli.json(*wide, *flags)[key] == value


def test_capture_sizes_may_come_before_the_model(cli, wide):
    report = cli.json("plan", "--cudagraph-capture-sizes", 1, 8, 48, "target", "--tp", 8)
    assert report["demands"][0]["graph_tokens"] == [1, 8, 48]


@pytest.mark.parametrize("dtype", ["bf16", "BF16", "bfloat16", "torch.bfloat16", "half"])
def test_dtype_spellings(cli, wide, dtype):
    expected = "float16" if dtype == "half" else "bfloat16"
    assert {demand["dtype"] for demand in cli.json(*wide, "--dtype", dtype)["demands"]} == {
        expected
    }


@pytest.mark.parametrize(
    ("name", "config", "method", "tokens"),
    [
        ("small", {}, "draft_model", 1),
        ("EAGLE3-8B", {}, "eagle3", 1),
        ("EAGLE-8B", {}, "eagle", 1),
        ("small", {"markov_rank": 256, "dspark_block_size": 7}, "dspark", 7),
        (
            "small",
            {
                "speculators_model_type": "dflash",
                "speculators_config": {"proposal_methods": [{"speculative_tokens": 8}]},
            },
            "dflash",
            8,
        ),
    ],
)
def test_what_the_flags_leave_open_is_read_and_said(cli, model, name, config, method, tokens):
    drafter = model({"hidden_size": 1024, **config}, name)
    report = cli.json("plan", model(DSPARK), "--draft", drafter, "--tp", 8)
    assert (report["method"], report["num_speculative_tokens"]) == (method, tokens)
    assert f"Assumed --num-speculative-tokens {tokens}." in report["notes"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tp", "0"], "--tp"),
        (["--tp", "-8"], "--tp"),
        (["--tp", "1"], "no all-reduce"),
        (["--tp", "100"], "2 to 72 ranks"),
        (["--tp", "6", "--backend", "mnnvl"], "not 6"),
        (["--max-num-seqs", "0"], "--max-num-seqs"),
        (["--max-num-batched-tokens", "999999999"], "--max-num-batched-tokens"),
        (["--spec-tokens", "0"], "--spec-tokens"),
        (["--spec-tokens", "100000"], "from 1 to 1024"),
        (["--spec-method", "eagle3"], "needs a drafter"),
        (["--max-workspace", "-2MiB"], "--max-workspace"),
        (["--max-workspace", "0.5MiB"], "smallest mnnvl workspace takes 2097152 bytes"),
        (["--dtype", "int8"], "dtype must be"),
        (["--vllm-version", "0.26"], "expected 0.27 to"),
        (["-sc", "{method: mtp}"], "not valid JSON"),
        (["-sc", '{"method": "guess"}'], "must be one of"),
        (["-sc", '{"model": 3}'], "must be strings"),
        (["-sc", '{"tokens": 3}'], "has none of"),
        (["-sc", '{"num_speculative_tokens": -1}'], "not -1"),
        (["--", "vllm serve m -sc.num_speculative_tokens=2 --spec-tokens 3"], "disagree"),
        (["-cc.mode=fast"], "mode must be"),
        (["-cc.cudagraph_mode=some"], "cudagraph_mode must be"),
        (["-cc.pass_config=3"], "must be a JSON object"),
        (["-cc.pass_config.fi_allreduce_fusion_max_size_mb=0"], "must be from 1 byte"),
        (["-cc.pass_config.fi_allreduce_fusion_max_size_mb=NaN"], "must look like"),
        (["-cc.cudagraph_capture_sizes=[0]"], "not 0"),
        (["--plot", "target/config.json"], "must end in .png"),
        (["--plot", "nowhere/plan.png"], "cannot write"),
    ],
)
def test_nonsense_is_refused(cli, wide, flags, cause):
    assert cause in cli.refusal("plan", "target", "--tp", 8, *flags)


def test_a_path_stays_text(cli, model):
    name = model(DSPARK, "[bold]$\\x_$\x1b[31m")
    text = cli.text("plan", name, "--tp", 8, "--plot", "plan.png", color=True)
    assert text.startswith("[bold]$\\x_$\\x1b[31m on vLLM")
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")


def test_the_plot_shows_the_buffer_and_the_hole(cli, model):
    from fiar.capacity import Capacity, MnnvlLayout
    from fiar.tools.plots import draw_plan

    report = cli.json("plan", model(DSPARK), "--tp", 8, "--max-workspace=2MiB", "--backend=mnnvl")
    (axes,) = draw_plan(report, Capacity(MnnvlLayout(8), report["buffer_bytes"]), None).axes
    needed, buffer = axes.lines[:2]
    assert buffer.get_ydata()[0] == 698368
    assert [n for n, size in needed.get_xydata() if n < 27 and size > 698368] == [7, 8, 9, 25, 26]
    hole = axes.patches[0]
    assert (hole.get_x(), hole.get_width(), "hole" in hole.get_label()) == (6.5, 3, True)


def test_neither_command_imports_torch(wide):
    Path("server.log").write_text("Buffer: 698368 bytes, Required: 802816 bytes")
    for args in [*map(str, wide), "--plot", "plan.svg"], ["explain", "server.log"]:
        code = (
            f"import sys; from fiar.tools.main import main; main({json.dumps(args)}, "
            "standalone_mode=False); assert not {'torch', 'vllm', 'flashinfer'} & set(sys.modules)"
        )
        subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert "<svg" in Path("plan.svg").read_text()
