"""Finds a Granite checkpoint, and reads each device's part of it."""

import dataclasses
import pathlib
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import tokenizers
from huggingface_hub import errors
from jax import Array
from jax.sharding import NamedSharding, get_mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from examples.granite.model import LAYER_SPECS, OUTER_SPECS, Config, Model
from jax_ep.nnx import CheckpointError, MoE
from jax_ep.nnx.checkpoint import Checkpoint

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

OUTER_TENSORS = {"embedding": "embed_tokens", "final_norm": "norm"}
LAYER_TENSORS = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "experts_norm": "post_attention_layernorm",
}
IMPLEMENTED = {
    "model_type": "granitemoe",
    "attention_bias": False,
    "tie_word_embeddings": True,
    "rope_scaling": None,
}


def find(name: str) -> pathlib.Path:
    """Returns the folder `name`, or else the one into which the hub's model was downloaded."""
    folder = pathlib.Path(name)
    if not folder.is_dir():
        try:
            # A model of another kind is refused before its weights are fetched.
            read_config(pathlib.Path(huggingface_hub.hf_hub_download(name, "config.json")).parent)
            patterns = ["config.json", "tokenizer.json", "*.safetensors"]
            folder = pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
        except (OSError, errors.HFValidationError) as error:
            raise CheckpointError(
                f"{name!r} is not a folder, and could not be fetched from Hugging Face: {error}"
            ) from error
    for pattern in "config.json", "tokenizer.json", "*.safetensors":
        if not any(folder.glob(pattern)):
            raise CheckpointError(f"{folder} has no {pattern}; give a folder like the hub's")
    return folder


def read_config(folder: pathlib.Path) -> Config:
    path, settings = folder / "config.json", Checkpoint(folder).config
    # From version 5, transformers saves these under one key.
    if rope := settings.get("rope_parameters"):
        settings |= rope | {"rope_scaling": None if rope["rope_type"] == "default" else rope}
    for name, value in IMPLEMENTED.items():
        if settings.get(name) != value:
            raise CheckpointError(
                f"{path} has {name}={settings.get(name)!r}, but this example implements only "
                f"{value!r}, as in {DEFAULT_MODEL}"
            )
    names = [field.name for field in dataclasses.fields(Config)]
    if missing := [name for name in names if name not in settings]:
        raise CheckpointError(f"{path} lacks {', '.join(missing)}")
    return Config(**{name: settings[name] for name in names})


def read_tokenizer(folder: pathlib.Path) -> Any:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    # From tokenizers 1.0, only a compiled one can encode. transformers installs an earlier version.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def load(folder: pathlib.Path, config: Config, dtype: DTypeLike, in_fp8: bool = False) -> Model:
    """Spreads the weights over the current mesh. `in_fp8` stores and multiplies the experts so."""
    checkpoint = Checkpoint(folder)

    def read(module: str, spec: P) -> Array:
        """The checkpoint's matrices are [outputs, inputs], and ours [inputs, outputs]."""
        tensor, sharding = (
            checkpoint.read(f"model.{module}.weight").T,
            NamedSharding(get_mesh(), spec),
        )
        return jax.make_array_from_callback(
            tensor.shape, sharding, lambda i: tensor[i].astype(dtype)
        )

    outer = {name: read(OUTER_TENSORS[name], spec) for name, spec in OUTER_SPECS.items()}
    model = Model(config, outer, layers=[], blocks=[])
    options: dict[str, Any] = {"compute_dtype": jnp.float8_e4m3fn if in_fp8 else None}
    for i in range(config.num_hidden_layers):
        specs = LAYER_SPECS.items()
        model.layers.append({k: read(f"layers.{i}.{LAYER_TENSORS[k]}", spec) for k, spec in specs})
        model.blocks.append(MoE.from_pretrained(folder, i, axis_name="ep", dtype=dtype, **options))
        if in_fp8:
            model.blocks[i].quantize()
    return model
