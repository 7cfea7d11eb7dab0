"""Configs, and the command that the wheel installs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from reference import FIXTURES

import latentkv

V3 = FIXTURES / "configs" / "deepseek_v3.json"


@pytest.mark.parametrize("source", [V3, str(V3), json.loads(V3.read_text())])
def test_deepseek_v3(source):
    config = latentkv.load_config(source, {"rope_scaling": None, "num_hidden_layers": 2})
    assert (config.is_mla, config.head_size, config.hidden_size) == (True, 576, 96)
    assert len(config.attentions) == config.num_layers == 2
    shape, expanded = config.attentions[0].shape, config.attentions[0].expanded_shape
    assert shape.softmax_scale == pytest.approx(192**-0.5)
    assert shape == latentkv.AttentionShape.absorbed(6, 512, 64, shape.softmax_scale)
    assert expanded == latentkv.AttentionShape.expanded(6, 128, 64, 128, shape.softmax_scale)
    assert config.shard(3).attentions[0].shape.num_heads == 2


def test_inspect():
    overrides = {"num_hidden_layers": 61}
    report = latentkv.inspect(V3, cache="fp8_block", context=10, tp=3, overrides=overrides)
    assert report["cache_bytes"] == 10 * 61 * 656
    assert report["tensor_parallel"]["heads_per_rank"] == 2
    with pytest.raises(latentkv.InvalidArgumentError, match="--cache"):
        latentkv.inspect(V3, cache="int4")


def test_inspect_lists_tensors_that_do_not_fit():
    folder = FIXTURES / "checkpoints" / "axk1_normed_experts"
    assert not latentkv.inspect(folder)["checkpoint"]["problems"]
    assert latentkv.inspect(folder, overrides={"v_head_dim": 2})["checkpoint"]["problems"]


@pytest.mark.parametrize("read", [latentkv.load_config, latentkv.inspect, latentkv.Checkpoint])
def test_bad_paths(read, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing") as raised:
        read(tmp_path / "missing\udcff.json")
    assert isinstance(raised.value, latentkv.Error)
    with pytest.raises(ValueError, match="null character"):
        read(f"{V3}\0")


def test_a_bad_config_names_its_key():
    with pytest.raises(latentkv.InvalidArgumentError, match="kv_lora_rank"):
        latentkv.load_config(V3, {"kv_lora_rank": -1})


def test_the_command():
    command = shutil.which("latentkv", path=Path(sys.executable).parent)
    version = subprocess.check_output([command, "--version"], text=True)
    assert version == f"latentkv {latentkv.__version__}\n"
    assert subprocess.run([command, "inspect"], capture_output=True).returncode == 2
