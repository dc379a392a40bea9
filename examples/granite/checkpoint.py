"""Finds a Granite checkpoint, and reads each device's part of it."""

import contextlib
import dataclasses
import functools
import json
import pathlib
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors
import tokenizers
from huggingface_hub import errors
from jax import Array
from jax.sharding import NamedSharding, get_mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from examples.granite.model import LAYER_SPECS, OUTER_SPECS, Config, Model

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

OUTER_TENSORS = {"embedding": "embed_tokens", "final_norm": "norm"}
LAYER_TENSORS = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "experts_norm": "post_attention_layernorm",
    "router": "block_sparse_moe.router.layer",
    "gate": "block_sparse_moe.input_linear",
    "up": "block_sparse_moe.input_linear",
    "down": "block_sparse_moe.output_linear",
}
HALVES = {"gate": 0, "up": 1}  # Of the outputs of the tensor that they share.
IMPLEMENTED = {
    "model_type": "granitemoe",
    "hidden_act": "silu",
    "attention_bias": False,
    "tie_word_embeddings": True,
    "rope_scaling": None,
}


class CheckpointError(Exception):
    pass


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
    path = folder / "config.json"
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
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


def load(folder: pathlib.Path, config: Config, dtype: DTypeLike) -> Model:
    """Spreads the weights over the current mesh, a tensor at a time."""
    with contextlib.ExitStack() as files:
        tensors: dict[str, Any] = {}
        for path in folder.glob("*.safetensors"):
            try:
                file = files.enter_context(safetensors.safe_open(path, "numpy"))
            except safetensors.SafetensorError as error:
                raise CheckpointError(f"{path} is damaged; fetch it again: {error}") from error
            tensors |= {name: file.get_slice(name) for name in file.offset_keys()}

        def read(module: str, spec: P, half: int | None = None) -> Array:
            if (tensor := tensors.get(f"model.{module}.weight")) is None:
                raise CheckpointError(f"no file in {folder} holds model.{module}.weight")
            sharding = NamedSharding(get_mesh(), P(*_swap_last_two(tuple(spec))))
            stored = jax.make_array_from_callback(
                tuple(tensor.get_shape()), sharding, tensor.__getitem__
            )
            return _convert(stored, dtype, half).block_until_ready()

        outer = {name: read(OUTER_TENSORS[name], spec) for name, spec in OUTER_SPECS.items()}
        layers = [
            {
                name: read(f"layers.{i}.{LAYER_TENSORS[name]}", spec, HALVES.get(name))
                for name, spec in LAYER_SPECS.items()
            }
            for i in range(config.num_hidden_layers)
        ]
    return Model(config, outer, layers)


def _swap_last_two(items: tuple) -> tuple:
    return items[:-2] + items[-2:][::-1]


@functools.partial(jax.jit, static_argnames=("dtype", "half"))
def _convert(stored: Array, dtype: DTypeLike, half: int | None) -> Array:
    """The checkpoint's matrices are [outputs, inputs], and ours [inputs, outputs]."""
    ours = stored.transpose(_swap_last_two(tuple(range(stored.ndim)))).astype(dtype)
    return ours if half is None else jnp.split(ours, 2, axis=-1)[half]
