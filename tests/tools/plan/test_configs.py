"""Model configs, in the forms that publishers write and people save."""

import json
import os

import pytest

from fiar.serving.config_files import MAX_CONFIG_BYTES

VISION = {"hidden_size": 1152, "torch_dtype": "float32"}
FORMS = {
    "top": {"hidden_size": 4096, "torch_dtype": "float16"},
    "dtype": {"hidden_size": 4096, "dtype": "float16", "torch_dtype": None},
    "text": {"vision_config": VISION, "text_config": {"hidden_size": 4096, "dtype": "float16"}},
    "projector": {"hidden_size": 2048, "dtype": "float16", "text_config": {"hidden_size": 4096}},
    "top dtype wins": {"dtype": "half", "text_config": {"hidden_size": 4096, "dtype": "bfloat16"}},
    "speculators": {"transformer_layer_config": {"hidden_size": 4096}, "torch_dtype": "float16"},
    "omni": {"thinker_config": {"text_config": {"hidden_size": 4096, "dtype": "float16"}}},
    "internvl": {"llm_config": {"hidden_size": 4096}, "dtype": "torch.float16"},
    "gpt2": {"n_embd": 4096, "torch_dtype": "float16"},
    "mpt": {"d_model": 4096, "torch_dtype": "float16", "text_config": None},
    "mistral": {"dim": 4096, "hidden_dim": 14336, "vision_encoder": VISION, "dtype": "fp16"},
    "float": {"hidden_size": 4096.0, "dtype": "float16", "time_step_limit": [0, float("inf")]},
}


def callers(cli, *args):
    demands = cli.json("plan", *args, "--tp", 8)["demands"]
    return [(demand["source"], demand["hidden"], demand["dtype"]) for demand in demands]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_language_models_hidden_size_and_dtype(cli, model, form, encoding):
    text = json.dumps(FORMS[form], indent=2).replace("\n", "\r\n")
    assert callers(cli, model(text.encode(encoding))) == [("target", 4096, "float16")]


def test_a_folder_a_file_and_params_json_read_alike(cli, model):
    folder = model({"dim": 5120}, file="params.json")
    expected = [("target", 5120, "bfloat16")]
    assert callers(cli, folder) == callers(cli, f"{folder}/params.json") == expected


def test_a_latin_1_byte_in_another_value_does_no_harm(cli, model):
    assert callers(cli, model(b'{"author": "Andr\xe9", "n_embd": 768}'))[0][1] == 768


@pytest.mark.parametrize(
    ("extra", "source", "hidden"),
    [
        ({"routed_expert_hidden_size": 3584}, "target latent MoE", 3584),
        ({"moe_latent_size": 1024}, "target latent MoE", 1024),
        (
            {"hidden_size_per_layer_input": 256, "num_hidden_layers": 30},
            "target per-layer embedding",
            7680,
        ),
        ({"dspark_markov_rank": 512}, "drafter Markov head", 512),
        ({"markov_rank": 256}, "drafter Markov head", 256),
        ({"mtp": {"dspark": {"markov_rank": 128}}}, "drafter Markov head", 128),
        ({"num_nextn_predict_layers": 1, "moe_latent_size": None}, "drafter", 7168),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_further_hidden_sizes_and_drafters_in_the_targets_file(
    cli, model, extra, source, hidden, nested
):
    config = {"hidden_size": 7168, **extra}
    folder = model({"text_config": config} if nested else config)
    assert callers(cli, folder, "--num-speculative-tokens", 3)[-1] == (source, hidden, "bfloat16")


def test_a_drafter_runs_in_the_targets_dtype(cli, model):
    target = model({"hidden_size": 4096, "dtype": "bfloat16"})
    drafter = model({"hidden_size": 4096, "torch_dtype": "float16"}, "eagle3")
    assert callers(cli, target, "--draft", drafter)[1] == ("drafter", 4096, "bfloat16")
    assert "config says float16" in cli.text("plan", target, "--draft", drafter, "--tp", 8)


@pytest.mark.parametrize("stated", [{}, {"dtype": None}, {"dtype": "auto"}, {"dtype": "float32"}])
def test_an_assumed_dtype_is_named(cli, model, stated):
    folder = model({"hidden_size": 4096, **stated})
    assert "assumed bfloat16" in cli.text("plan", folder, "--tp", 8)
    assert "assumed bfloat16" in cli.json("plan", folder, "--tp", 8)["notes"][0]
    assert cli.json("plan", folder, "--tp", 8, "--dtype", "float32")["notes"] == []


BAD = {
    "no hidden size": ({"vision_config": VISION, "text_config": {}}, "gives no hidden size"),
    "zero": ({"hidden_size": 0}, "hidden_size must be a whole number"),
    "negative": ({"text_config": {"hidden_size": -1}}, "text_config.hidden_size must be"),
    "boolean": ({"hidden_size": True}, "not True"),
    "fraction": ({"hidden_size": 40.5}, "not 40.5"),
    "list": ({"hidden_size": [1, 2]}, "not [1, 2]"),
    "infinite": (b'{"hidden_size": Infinity}', "not inf"),
    "latent": ({"hidden_size": 64, "moe_latent_size": "wide"}, "moe_latent_size must be"),
    "dtype": ({"hidden_size": 64, "dtype": "int8"}, "dtype must be bfloat16"),
    "cut off": (b'{\n"hidden_size": 4096,\n"a', "not valid JSON: Unterminated string starting at"),
    "html": (b"<!DOCTYPE html>", "line 1 column 1"),
    "binary": (bytes(range(256)), "not valid JSON"),
    "empty": (b"", "line 1 column 1"),
    "array": (b"[1]", "must hold a JSON object"),
    "number": (b"4096", "must hold a JSON object"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "digits": (b'{"hidden_size": ' + b"9" * 10_000 + b"}", "digits"),
    "deep": (b'{"hidden_size": 64, "a": ' + b"[" * 100 + b"]" * 100 + b"}", "levels deep"),
    "deeper": (b'{"a":' * 1_000_000, "levels deep"),
    "large": (b'{"hidden_size": 64}' + b" " * MAX_CONFIG_BYTES, "over 16 MiB"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_config_is_refused_with_its_file_and_the_cause(cli, model, case):
    config, cause = BAD[case]
    good, bad = model({"hidden_size": 64}), model(config, "bad")
    for args in [bad], [good, "--draft", bad]:
        message = cli.refusal("plan", *args, "--tp", 8)
        assert os.path.join("bad", "config.json") in message
        assert cause in message


def test_paths_that_hold_no_config(cli, model):
    folder = model(b"", file="weights.bin")
    assert "has neither config.json nor" in cli.refusal("plan", folder, "--tp", 8)
    os.symlink("gone", f"{folder}/config.json")
    assert "No such file" in cli.refusal("plan", folder, "--tp", 8)
    for missing in "./nowhere", "nowhere/config.json", "a/b/c":
        assert cli.refusal("plan", missing, "--tp", 8).endswith("is no file or folder\n")
