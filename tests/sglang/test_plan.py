"""`fiar plan` on SGLang's launch command."""

import json
from pathlib import Path

import pytest

DRAFT = "--speculative-algorithm EAGLE3 --speculative-draft-model-path ./d"


@pytest.fixture(autouse=True)
def configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in {
        "m": {"hidden_size": 4096, "dtype": "bfloat16", "moe_latent_size": 1024},
        "d": {"hidden_size": 7168, "dtype": "float32"},
    }.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(config))
    Path("s.yaml").write_text("model-path: ./m\ntp_size: 2\nspeculative-algorithm: EAGLE3\n")


def plan(cli, flags, variables=""):
    return cli.json("plan", "--", f"{variables} sglang serve ./m {flags}")


@pytest.mark.parametrize(
    "words",
    [
        ["--", f"python3 -m sglang.launch_server --model ./m --tp 8 --port 1 {DRAFT}"],
        ["--", f"docker run --gpus all image sglang serve ./m --tensor-parallel-size=8 {DRAFT}"],
        ["--", "sglang serve --config s.yaml --tp-size 8 --speculative-draft-model ./d"],
        ["./m", "--tp", "8", "--draft", "./d", "--", "sglang serve $MODEL --tp $TP"],
    ],
)
def test_every_hidden_size_is_planned_in_its_own_dtype(cli, words):
    report = cli.json("plan", *words)
    assert (report["engine"], report["tp"], report["backend"]) == ("SGLang", 8, "cuda")
    assert [
        (demand["source"], demand["hidden"], demand["dtype"]) for demand in report["demands"]
    ] == [
        ("target", 4096, "bfloat16"),
        ("target latent MoE", 1024, "bfloat16"),
        ("drafter", 7168, "float16"),
    ]
    assert min(demand["usable_tokens"] for demand in report["demands"]) >= 2048


def test_it_has_the_keys_of_a_plan_for_vllm(cli):
    assert plan(cli, "--tp 2").keys() == cli.json("plan", "./m", "--tp", 2).keys()


@pytest.mark.parametrize(("method", "draft"), [("NEXTN", "./m"), ("ngram", None)])
def test_a_method_with_no_model_of_its_own(cli, method, draft):
    assert plan(cli, f"--tp 2 --speculative-algorithm {method}")["draft"] == draft


@pytest.mark.parametrize(
    ("variables", "flag", "backends"),
    [
        ("", "auto", ["cuda", "mnnvl", "trtllm"]),
        ("", "trtllm", ["trtllm"]),
        ("", "cutedsl", ["cuda"]),
        ("FIAR_BACKEND=mnnvl", "trtllm", ["mnnvl"]),
        ("FIAR_BACKEND=mnnvl", "cutedsl", []),
    ],
)
def test_the_backends(cli, variables, flag, backends):
    report = plan(cli, f"--tp 4 --flashinfer-allreduce-fusion-backend {flag}", variables)
    assert [candidate["backend"] for candidate in report["candidates"]] == backends


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("", "size is 1"),
        ("--tp 8 --attn-dp-size 2", "a part of the tensor-parallel group"),
        ("--tp 8 --enable-deterministic-inference", "deterministic"),
        ("--tp 8 --moe-a2a-backend deepep", "--moe-a2a-backend"),
        ("--tp 8 --cuda-graph-persistence save", "cannot save"),
    ],
)
def test_where_the_plugin_is_disabled(cli, flags, reason):
    report = plan(cli, flags)
    assert (report["backend"], report["demands"]) == (None, [])
    assert reason in report["notes"][-1]


def test_the_text_and_the_plot_under_a_cap(cli):
    command = f"FIAR_MAX_WORKSPACE=2MiB sglang serve ./m --tp 8 {DRAFT}"
    text = cli.text("plan", "--plot", "plan.svg", "--", command)
    assert "held down by the cap" in " ".join(text.split())
    assert "SGLang's own" in text and "vLLM" not in text
    assert Path("plan.svg").stat().st_size


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--", "sglang serve --tp 8"], "no model is named"),
        (["--", "sglang serve ./m --tp $N"], "$N, which is not set"),
        (["--", "sglang serve ./m $MORE"], "$MORE, which is not set"),
        (["--", "sglang serve /far/m --tp 2"], "give a copy of its config"),
        (["--max-num-seqs", "4", "--", "sglang serve ./m"], "no option of fiar plan for SGLang"),
    ],
)
def test_refusals(cli, words, cause):
    assert cause in cli.refusal("plan", *words)


def test_a_removed_flag_is_pointed_out(cli):
    assert "refuses" in plan(cli, "--tp 4 --enable-flashinfer-allreduce-fusion")["notes"][0]


def test_gpt_oss_in_mxfp4_runs_in_bfloat16(cli):
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    Path("m/config.json").write_text(json.dumps(config | {"hidden_size": 2880}))
    assert plan(cli, "--tp 4")["demands"][0]["dtype"] == "bfloat16"


@pytest.mark.parametrize("flag", ["--ep 8", "--dcp-size 2", "--enable-layernorm-sp"])
def test_other_parallelism_leaves_fiars_share_unknown(cli, flag):
    assert plan(cli, f"--tp 8 {flag}")["share"] == "unknown"
