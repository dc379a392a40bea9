"""What `MoE.from_pretrained` makes of checkpoints as people have them, whole or not."""

import codecs
import json
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import errors
from jax.sharding import AxisType

from jax_ep import launch
from jax_ep.nnx import CheckpointError, MoE
from tests import checkpoints
from tests.checkpoints import BLOCK, CONFIG, INDEX, E, F, H

UP = f"{BLOCK}experts.3.up_proj.weight"


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("ep",))):
        yield


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write(tmp_path / "a model")


def load(source, layer=1, **options):
    return MoE.from_pretrained(source, layer, axis_name="ep", **options)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_each_device_gets_its_part(folder, kind):
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("fsdp", "ep", "model"), (kind,) * 3)):
        module = load(folder, fsdp_axes="fsdp", feature_axes="model", bias_speed=0, top_k=1)
        checkpoints.check(module)
        assert module.experts.down[...].addressable_shards[0].data.shape == (3, F // 2, H // 2)
    assert (module.bias_speed, module.top_k, module.scale) == (0, 1, 2.5)


@pytest.mark.full
def test_a_process_needs_only_its_own_experts_files(tmp_path):
    command = [sys.executable, "-m", "tests.programs.own_experts", str(tmp_path)]
    assert launch.run(command, 2, num_gpus=0, timeout_s=120) == [0, 0]


def test_folders_that_were_edited_or_copied(folder, monkeypatch):
    config = folder / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + json.dumps(CONFIG, indent=2).encode() + b"\r\n")
    monkeypatch.setenv("HOME", str(folder.parent))
    checkpoints.check(load("~/a model/"))

    (folder / INDEX).unlink()
    (folder / "._expert0.safetensors").write_bytes(b"What macOS leaves on other file systems")
    checkpoints.check(load(folder))
    (folder / "copy.safetensors").write_bytes((folder / "expert0.safetensors").read_bytes())
    with pytest.raises(CheckpointError, match=r"in both copy\.safetensors and expert0"):
        load(folder)

    (folder / INDEX).write_text("left by an earlier save")
    compiled = {f"_orig_mod.{name}": x for name, x in checkpoints.make_tensors().items()}
    safetensors.numpy.save_file(compiled, folder / "model.safetensors")
    checkpoints.check(load(folder))


def test_from_the_hub_it_fetches_only_what_it_needs(folder, monkeypatch):
    fetched = []

    def download(name, file, revision):
        if (name, revision) != ("maker/model", "v2"):
            raise errors.LocalEntryNotFoundError("the hub says no")
        if not (folder / file).exists():
            raise errors.LocalEntryNotFoundError(file)
        fetched.append(file)
        return str(folder / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    checkpoints.check(load("maker/model", revision="v2"))
    shards = ["layer1.safetensors", *(f"expert{i}.safetensors" for i in range(E))]
    assert fetched == ["config.json", INDEX, *shards]
    with pytest.raises(CheckpointError, match=r"'maker/typo' is not a folder.*the hub says no"):
        load("maker/typo")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "llama"}, "model_type='llama', but MoE reads only 'mixtral', 'qwen3_moe'"),
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5}, "swiglu_limit=5"),
        ({"model_type": "mixtral"}, "lacks intermediate_size"),
        ({"n_group": "8"}, "n_group='8', which is no int"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method='awq'"),
        ({"quantization_config": {"weight_block_size": [1, 32]}}, r"size=\[1, 32\]"),
        ({"n_routed_experts": E + 1}, r"experts\.5\.gate_proj\.weight is missing"),
        ({"n_routed_experts": E - 1}, r"experts\.4\.down_proj\.weight has no place"),
        ({"hidden_size": 8}, r"gate\.weight has shape \(5, 136\); config.json makes it \(5, 8\)"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=message):
        load(checkpoints.write(tmp_path, **settings))


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        (UP, None, f"{UP} is missing"),
        (f"{UP}_scale_inv", None, f"{UP}_scale_inv is missing"),
        (f"{BLOCK}gate.e_score_correction_bias", None, "e_score_correction_bias is missing"),
        (f"{BLOCK}shared_experts.up_proj.weight", None, "shared_experts.up_proj.weight is missing"),
        (f"{BLOCK}gate.lora_A.weight", np.ones(1), "lora_A.weight has no place"),
        (f"{BLOCK}gate.weight", np.ones((E, H), jnp.float8_e4m3fn), "is in FP8, but .* is missing"),
        (f"{BLOCK}gate.weight", np.ones((E, H), np.int8), "has dtype I8"),
        (UP, np.ones((F, H), np.float16), f"{UP} has dtype float16; it must be float8_e4m3fn"),
        (f"{UP}_scale_inv", np.ones((1, 1)), r"has shape \(1, 1\); config.json makes it \(1, 2\)"),
        ("vision.layers.1.mlp.gate.weight", np.ones(1), "has layer 1 twice"),
    ],
)
def test_a_tensor_that_does_not_fit(tmp_path, name, array, message):
    tensors = checkpoints.make_tensors() | {name: array}
    with pytest.raises(CheckpointError, match=message):
        load(checkpoints.write(tmp_path, {k: x for k, x in tensors.items() if x is not None}))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-1], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        (INDEX, lambda data: b"{}", "has no weight_map"),
        ("expert2.safetensors", None, "has no expert2.safetensors"),
        ("expert2.safetensors", lambda data: data[:-1], "expert2.safetensors is damaged"),
        ("expert2.safetensors", lambda data: b"version https://git-lfs", "is damaged"),
        ("expert2.safetensors", lambda data: safetensors.numpy.save({}), "missing from expert2"),
        ("*.safetensors*", None, "has no model.safetensors"),
    ],
)
def test_a_file_that_is_missing_or_damaged(folder, file, change, message):
    for path in folder.glob(file):
        path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(CheckpointError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"layer": 0}, CheckpointError, r"layer 0 is dense .* layers are \[1, 11\]"),
        ({"layer": 2}, CheckpointError, r"layer 2 has no tensors .* layers are \[1, 11\]"),
        ({"layer": -1}, ValueError, "layer must be at least 0"),
        ({"num_experts": 4}, TypeError, "takes no num_experts"),
        ({"bias_speed": None}, ValueError, "would drop the checkpoint's bias"),
        ({"source": __file__}, CheckpointError, "is a file; give the folder"),
        ({"source": "/no/such/folder"}, CheckpointError, "'/no/such/folder' is not a folder"),
    ],
)
def test_bad_arguments(folder, arguments, error, message):
    with pytest.raises(error, match=message):
        load(**{"source": folder} | arguments)
