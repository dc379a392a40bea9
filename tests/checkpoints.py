"""Writes a small checkpoint in DeepSeek-V3's layout, without PyTorch."""

import json

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

E, H, F = 5, 136, 8  # H ends in a short FP8 block.
BLOCK, INDEX = "model.layers.1.mlp.", "model.safetensors.index.json"
CONFIG = {
    "model_type": "deepseek_v3",
    "hidden_size": H,
    "moe_intermediate_size": F,
    "n_routed_experts": E,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def make_tensors():
    """The routed experts are in FP8, and the shared one in bfloat16."""
    random = np.random.default_rng(0)
    tensors = {
        "model.layers.0.mlp.up_proj.weight": np.zeros((F, H), np.float32),
        "model.layers.11.mlp.gate.weight": np.zeros((E, H), np.float32),
        f"{BLOCK}gate.weight": random.standard_normal((E, H), np.float32),
        f"{BLOCK}gate.e_score_correction_bias": random.standard_normal(E, np.float32),
    }
    for key, shape in {"gate": (F, H), "up": (F, H), "down": (H, F)}.items():
        shared = random.standard_normal(shape).astype(jnp.bfloat16)
        tensors[f"{BLOCK}shared_experts.{key}_proj.weight"] = shared
        for expert in range(E):
            name = f"{BLOCK}experts.{expert}.{key}_proj.weight"
            tensors[name] = random.standard_normal(shape).astype(jnp.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = random.random(-(-np.array(shape) // 128), np.float32)
    return tensors


def write(folder, tensors=None, **settings):
    """Each routed expert gets a file of its own, and so does each other layer."""
    tensors, files = tensors or make_tensors(), {}
    for name in tensors:
        words = name.split(".")
        stem = f"expert{words[5]}" if words[4] == "experts" else f"layer{words[2]}"
        files[name] = f"{stem}.safetensors"
    folder.mkdir(exist_ok=True)
    for file in set(files.values()):
        part = {name: array for name, array in tensors.items() if files[name] == file}
        safetensors.numpy.save_file(part, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    return folder


def check(module):
    """Compares what this process holds with the checkpoint."""
    tensors = make_tensors()
    wanted = [
        (module.router.kernel, tensors[f"{BLOCK}gate.weight"].T),
        (module.router.balance, tensors[f"{BLOCK}gate.e_score_correction_bias"]),
    ]
    for key in "gate", "up", "down":
        wanted.append((module.shared[key], tensors[f"{BLOCK}shared_experts.{key}_proj.weight"].T))
        for ours, theirs in (key, "weight"), (f"{key}_scales", "weight_scale_inv"):
            slots = [tensors[f"{BLOCK}experts.{i}.{key}_proj.{theirs}"].T for i in range(E)]
            slots += [np.zeros_like(slots[0])] * (module.num_slots - E)
            wanted.append((module.experts[ours], np.stack(slots)))
    for variable, array in wanted:
        assert (variable.shape, variable.dtype) == (array.shape, array.dtype)
        for shard in variable[...].addressable_shards:
            np.testing.assert_array_equal(np.asarray(shard.data), array[shard.index])
