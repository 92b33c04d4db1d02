"""`--model`: one rank's GEMMs, from a config.json."""

import json

import pytest
import torch
from click.testing import CliRunner

from fiar import UsageError
from fiar.bench.layers import Layers
from fiar.bench.sweep import layer_shapes
from fiar.tools.main import main

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
MLA = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "v_head_dim": 256}


def save(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "config.json")


@pytest.mark.parametrize(
    ("config", "sublayers"),
    [
        (LLAMA, ((512, 3584), (1792, 1536))),
        ({"text_config": LLAMA | {"num_key_value_heads": 4}}, ((512, 3584), (1792, 768))),
        (LLAMA | {"head_dim": 64, "moe_intermediate_size": 768}, ((256, 192), (96, 768))),
        (LLAMA | MLA, ((1024, 3584), (1792, 2112))),
    ],
)
def test_the_shapes_at_8_ranks(config, sublayers, tmp_path):
    assert layer_shapes(save(tmp_path, config), 8)[1:] == (4096, sublayers)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_attention_heads": 32}, "has no hidden_size"),
        (LLAMA | {"intermediate_size": None}, "has no intermediate_size"),
        (LLAMA | {"num_attention_heads": "many"}, "num_attention_heads must be"),
        (LLAMA | {"hidden_size": 100}, "a multiple of 128 bytes"),
    ],
)
def test_a_config_that_gives_no_shapes_is_refused(config, cause, tmp_path):
    result = CliRunner().invoke(
        main, ["bench", "--method=layer", "--model", save(tmp_path, config)]
    )
    assert result.exit_code == 2 and cause in result.stderr


def test_block_scales_need_whole_blocks(tmp_path):
    shapes = layer_shapes(save(tmp_path, LLAMA | {"hidden_size": 256}), 8)
    with pytest.raises(UsageError, match="multiple of 128 for k, not 32"):
        Layers(shapes, "fp8-block", 1, 0, 8, torch.empty(0, dtype=torch.bfloat16), {})
