"""What variables, GPUs and models change in the plan and in the verdict on stock vLLM."""

import pytest

from fiar.capacity.profile import Profile, Tuning, save_profile

LLAMA = {"hidden_size": 7168, "dtype": "bfloat16"}
NARROW = """-tp 8 -sc '{"model": "small", "num_speculative_tokens": 3}'"""


@pytest.fixture
def plan(cli, model):
    model({"hidden_size": 2048}, "small")

    def run(flags, *own, variables="", config=LLAMA, form=cli.json):
        return form("plan", *own, "--", f"{variables} vllm serve {model(config)} {flags}")

    return run


def own_stock(report):
    return next(s for s in report["stock"] if s["vllm_version"] == report["vllm_version"])


def crashes(stock):
    return [
        (h["source"], h["tokens"], h["when"]) for h in stock["hazards"] if h["effect"] == "crash"
    ]


def test_a_narrower_drafter_overruns_trtllm(plan):
    named = "VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm"
    stock = plan(NARROW, "--gpu", "b200", variables=named)["stock"][-1]
    assert (stock["verdict"], crashes(stock)) == ("crash", [("drafter", [[256, 256]], "always")])
    assert plan(NARROW, "--gpu", "b200", "--backend", "trtllm")["stock"][-1] == stock
    assert "refuses trtllm across hosts" in plan(NARROW, variables=named)["stock"][-1]["refusal"]


def test_vllm_falls_back_to_trtllm_on_one_host_only(plan):
    stock = plan(NARROW, "--gpu", "h200")["stock"][-1]
    ((_, tokens, when),) = crashes(stock)
    assert (stock["verdict"], tokens, "no multicast" in when) == ("may crash", [[127, 128]], True)
    assert plan(NARROW)["stock"][-1]["verdict"] == "no crash"


@pytest.mark.parametrize(
    ("flags", "own", "config", "reason"),
    [
        ("--enable-dbo", [], {}, "micro-batches"),
        ("--additional-config.decode_backend latency_specialized", [], {}, "specialised"),
        ("-cc.pass_config.enable_sp=true", [], {}, "sequence parallelism"),
        ("$MORE", [], {}, "$MORE is not set"),
        ("--ubatch-size 2", [], {}, "micro-batches"),
        ("--nnodes 2", ["--gpu", "h100"], {}, "no NVLink"),
        ("", ["--vllm-version", "0.31"], {}, "tested against 0.27"),
        ("", [], {"architectures": ["MuseSparkForCausalLM"]}, "code of its own"),
        ("", [], {"hidden_size": 4100}, "no multiple of 16"),
        ("", [], {"speculators_config": {}}, "is a drafter"),
    ],
)
def test_what_is_not_modelled_is_unknown(cli, plan, flags, own, config, reason):
    given = {"config": LLAMA | config}
    stock = own_stock(plan(f"-tp 8 {flags}", *own, **given))
    assert (stock["verdict"], reason in stock["unknown"][0]) == ("unknown", True)
    text = plan(f"-tp 8 {flags}", *own, **given, form=cli.text)
    assert ("is unknown" in text, "no crash" in text) == (True, False)


@pytest.mark.parametrize("name", ["GlmMoeDsaForCausalLM", "Qwen3_5MoeForConditionalGeneration"])
def test_models_that_fuse_in_their_own_code(cli, plan, name):
    config = {"architectures": [name], "text_config": {"hidden_size": 4096}}
    report = plan("-tp 8", config=config)
    assert (report["fused_by"], report["fusion_tokens"]) == ("model", 4096)  # 32 MiB
    limited = plan("-tp 8 -cc.pass_config.fi_allreduce_fusion_max_size_mb 4", config=config)
    assert limited["fusion_tokens"] == 128  # vLLM's default, which that flag does not move
    assert "pass is off" not in plan("-tp 8", config=config, form=cli.text)
    assert plan("-tp 8", "--vllm-version", "0.27", config=config)["fused_by"] == "pass"
    compiled = plan("-tp 8", config=config, variables="VLLM_USE_BREAKABLE_CUDAGRAPH=0")
    assert compiled["fused_by"] == "pass"


def test_gemma_4s_drafter_is_mtp_and_has_two_hidden_sizes(plan, model):
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": 7168}
    model(config | {"text_config": {"hidden_size": 1024}}, "small")
    report = plan(NARROW)
    assert report["method"] == "mtp"
    assert [demand["hidden"] for demand in report["demands"]] == [7168, 1024, 7168]


@pytest.mark.parametrize(
    ("method", "config", "tokens"),
    [
        ("dspark", {"block_size": 7, "dspark_block_size": 5, "n_predict": 1}, 7),
        ("dspark", {"dspark_block_size": 5, "n_predict": 1}, 5),
        ("mtp", {"dspark_block_size": 5, "num_nextn_predict_layers": 2}, 2),
        ("dfly", {"dfly_block_size": 8}, 7),
    ],
)
def test_the_drafted_tokens_come_from_the_methods_own_key(plan, method, config, tokens):
    report = plan(f"-tp 8 -sc.method {method}", config=LLAMA | config)
    assert report["num_speculative_tokens"] == tokens


@pytest.mark.parametrize("flag", ["-sc.method eagle3", "-sc.subfolder eagle3"])
def test_a_drafter_in_a_subfolder(plan, model, flag):
    model({"hidden_size": 512}, f"{model(LLAMA)}/eagle3")
    assert plan(f"-tp 8 {flag}")["demands"][1]["hidden"] == 512


def test_a_drafter_as_the_model_brings_its_target(plan):
    stated = {
        "verifier": {"name_or_path": "small"},
        "proposal_methods": [{"speculative_tokens": 4}],
    }
    report = plan(
        "-tp 8", config=LLAMA | {"speculators_model_type": "eagle3", "speculators_config": stated}
    )
    keys = "model", "draft", "method", "num_speculative_tokens"
    assert [report[key] for key in keys] == ["small", "target", "eagle3", 4]


def test_overrides_are_laid_over_the_config(plan):
    assert plan("-tp 8 --hf-overrides.hidden_size 1K")["demands"][0]["hidden"] == 1024
    assert plan("-tp 8 --hf-config-path small")["demands"][0]["hidden"] == 2048


@pytest.mark.parametrize(
    ("gpu", "flags", "nodes"),
    [("gb300", "", 2), ("b300", "", 1), ("b200", "-n 2", 2), ("gb200", "-n 4 -dp 2 -pp 2", 1)],
)
def test_the_hosts_of_a_group(plan, gpu, flags, nodes):
    assert plan(f"-tp 8 {flags}", "--gpu", gpu)["nodes"] == nodes


def test_with_no_compile_cache_there_is_no_restart_from_it(plan):
    config, flags = {"hidden_size": 256}, "-tp 2 --draft small --max-num-batched-tokens 128"
    assert "restart" in crashes(plan(flags, config=config)["stock"][-1])[0][2]
    stock = plan(flags, config=config, variables="VLLM_DISABLE_COMPILE_CACHE=1")["stock"][-1]
    assert not any("restart" in when for *_, when in crashes(stock))


@pytest.mark.parametrize(
    ("variables", "flags", "backends"),
    [
        ("", "-tp 4", "cuda mnnvl trtllm"),
        ("", "-tp 6", "cuda"),
        ("", "-tp 4 --enable-sleep-mode", "mnnvl trtllm"),
        ("VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm", "-tp 4", "trtllm"),
        ("VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm FIAR_BACKEND=mnnvl", "-tp 4", "mnnvl"),
        ("VLLM_BATCH_INVARIANT=1", "-tp 4", "cuda"),
        ("VLLM_BATCH_INVARIANT=1 FIAR_BACKEND=mnnvl", "-tp 4", ""),
        ("FIAR_BACKEND=collective", "-tp 4", ""),
    ],
)
def test_the_candidates(cli, plan, variables, flags, backends):
    report = plan(flags, variables=variables)
    assert [candidate["backend"] for candidate in report["candidates"]] == backends.split()
    assert ("keeps its own" in plan(flags, variables=variables, form=cli.text)) == (not backends)


def test_batch_invariance_fuses_every_batch_and_leaves_stock_idle(plan):
    report = plan("-tp 8", variables="VLLM_BATCH_INVARIANT=1")
    assert (report["fusion_tokens"], report["stock"][-1]["buffer_bytes"]) == (16384, None)


def test_a_profile_gives_the_order_the_crossover_and_the_cutoff(plan, tmp_path):
    row_bytes = 2 * 7168
    tunings = Tuning("mnnvl", 8 * 3 * row_bytes, 100 * row_bytes), Tuning("collective")
    save_profile(Profile({}, tunings), tmp_path / "profile.json")
    report = plan("-tp 8", variables=f"FIAR_PROFILE={tmp_path}/profile.json")
    assert [candidate["backend"] for candidate in report["candidates"]] == ["mnnvl", "cuda"]
    routes = [(span["tokens"], span["route"]) for span in report["demands"][0]["routes"]]
    assert routes[:2] == [([1, 3], "oneshot"), ([4, 100], "twoshot")]


@pytest.mark.parametrize("variable", ["FIAR_VLLM=0", "VLLM_PLUGINS=other"])
def test_a_plugin_that_is_off_is_noted(plan, variable):
    assert "runs without" in plan("-tp 8", variables=variable)["notes"][0]


def test_a_profile_may_leave_small_calls_to_the_engine(plan, tmp_path):
    tunings = Tuning("collective", None, 4096), Tuning("mnnvl")
    save_profile(Profile({}, tunings), tmp_path / "profile.json")
    report = plan("-tp 8", variables=f"FIAR_PROFILE={tmp_path}/profile.json")
    assert report["backend"] == "mnnvl" and "up to 4 KiB" in report["notes"][-1]


def test_a_profile_sizes_each_backend_and_the_total_is_their_sum(plan, tmp_path):
    tunings = Tuning("cuda", None, 1 << 20), Tuning("mnnvl", None, 8 << 20), Tuning("collective")
    save_profile(Profile({}, tunings), tmp_path / "profile.json")
    report = plan("-tp 8", variables=f"FIAR_PROFILE={tmp_path}/profile.json")
    sizes_mib = [candidate["allocation_bytes"] >> 20 for candidate in report["candidates"]]
    assert (sizes_mib, report["total_allocation_bytes"] >> 20) == ([6, 50], 56)


@pytest.mark.parametrize(
    ("flags", "share"),
    [
        ("-dp 2", "all"),
        ("--enable-expert-parallel --moe-backend deep_gemm_mega_moe", "little"),
        ("-ep -dp 2", "little"),
        ("-ep", "unknown"),
        ("-dp 2 --hf-overrides.num_experts 8", "unknown"),
        ("-dcp 2", "unknown"),
        ("-cc.pass_config.enable_sp true", "unknown"),
    ],
)
def test_flags_that_change_the_traffic(cli, plan, flags, share):
    assert plan(f"-tp 8 {flags}")["share"] == share
    result = cli.run("plan", "--", f"vllm serve target -tp 8 {flags}")
    assert "Ignored" not in result.stderr
    assert ("fiar takes" in result.stdout, "two-shot" in result.stdout) == (
        share != "all",
        share != "little",
    )


def test_an_encoder_that_is_off_is_not_planned(plan):
    config = {"text_config": {"hidden_size": 6144}, "vision_config": {"hidden_size": 1024}}
    flags = "-tp 4 --max-num-batched-tokens 2048"
    reports = (
        plan(flags + off, "--gpu=b300", config=config) for off in ("", " --language-model-only")
    )
    assert [report["demands"][0]["max_tokens"] for report in reports] == [6826, 2048]


def test_expandable_segments_leave_the_verdict_open(plan):
    report = plan("-tp 4", variables="PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
    assert own_stock(report)["verdict"] == "unknown" and "may abort" in report["notes"][0]


@pytest.mark.parametrize(
    ("gpu", "variables", "flags", "backends"),
    [
        ("h200", "NCCL_P2P_DISABLE=1", "-tp 2", []),
        ("a100", "", "-tp 8", ["cuda"]),
        ("a100", "", "-tp 8 --disable-custom-all-reduce", []),
        ("a100", "VLLM_ALLREDUCE_USE_FLASHINFER=0", "-tp 8", []),
        ("L40S", "", "-tp 2", ["cuda"]),
        ("L40S", "", "-tp 4", []),
        ("rtx4090", "", "-tp 2", []),
    ],
)
def test_backends_need_access_to_peers(plan, gpu, variables, flags, backends):
    report = plan(flags, "--gpu", gpu, variables=variables)
    assert [candidate["backend"] for candidate in report["candidates"]] == backends


def test_hosts_with_no_nvlink_between_them_leave_fiar_nothing(cli, plan):
    assert plan("-tp 16", "--gpu", "h200")["share"] == "none"
    assert "the same with fiar" in plan("-tp 16", "--gpu", "h200", form=cli.text)
    assert plan("-tp 16", "--gpu", "gb200")["share"] == "all"
