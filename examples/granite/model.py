"""Granite's forward pass, for one sequence.

The one mesh axis serves twice. For attention, each rank has all tokens and some of the heads. For
the experts, it has some of the tokens and some of the experts. So no large weight is held twice.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep.nnx import MoE

Weights = dict[str, Array]
Cache = tuple[Array, Array]  # A layer's keys and values, each [positions, heads, head size].
PADDING = -1

OUTER_SPECS = {"embedding": P("ep", None), "final_norm": P(None)}
LAYER_SPECS = {
    "attention_norm": P(None),
    "query": P(None, "ep"),
    "key": P(None, "ep"),
    "value": P(None, "ep"),
    "output": P("ep", None),
    "experts_norm": P(None),
}
TOKENS, HEADS = P("ep"), P(None, "ep")


@dataclasses.dataclass(frozen=True)
class Config:
    """The entries of `config.json` that we use. `MoE` reads its own."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int
    eos_token_id: int
    rms_norm_eps: float
    rope_theta: float
    attention_multiplier: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


@dataclasses.dataclass(frozen=True)
class Model:
    config: Config
    outer: Weights
    layers: list[Weights]
    blocks: list[MoE]


def attention(
    config: Config, w: Weights, x: Array, cache: Cache, start: Array
) -> tuple[Array, Cache]:
    """Takes and returns this rank's tokens. Those of all ranks follow on from position `start`."""
    x = lax.all_gather(x, "ep", tiled=True)
    positions = start + jnp.arange(len(x))
    query, key, value = (
        (x @ w[name]).reshape(len(x), -1, config.head_size) for name in ("query", "key", "value")
    )
    query, key = rotate(config, query, positions), rotate(config, key, positions)
    # Padding is cached too, but after every real token, and the next step overwrites it.
    keys = lax.dynamic_update_slice_in_dim(cache[0], key, start, axis=0)
    values = lax.dynamic_update_slice_in_dim(cache[1], value, start, axis=0)
    is_visible = jnp.arange(len(keys)) <= positions[:, None]
    heads = jax.nn.dot_product_attention(
        query, keys, values, mask=is_visible, scale=config.attention_multiplier
    )
    y = lax.psum_scatter(heads.reshape(len(x), -1) @ w["output"], "ep", tiled=True)
    return y, (keys, values)


def rotate(config: Config, x: Array, positions: Array) -> Array:
    """Rotary embedding, in which channel i pairs with channel i + head size / 2."""
    half = config.head_size // 2
    angles = positions[:, None, None] * config.rope_theta ** (-np.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def normalize(config: Config, x: Array, gain: Array) -> Array:
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=1, keepdims=True)
    return (x * lax.rsqrt(mean_square + config.rms_norm_eps)).astype(x.dtype) * gain


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def layer(
    config: Config, w: Weights, block: MoE, x: Array, cache: Cache, tokens: Array, start: int
) -> tuple[Array, Cache]:
    """The weights are arguments, so all layers share one program."""
    attend = jax.shard_map(
        functools.partial(attention, config),
        in_specs=(LAYER_SPECS, TOKENS, HEADS, P()),
        out_specs=(TOKENS, HEADS),
    )
    y, cache = attend(w, normalize(config, x, w["attention_norm"]), cache, jnp.asarray(start))
    x += config.residual_multiplier * y
    y = block(normalize(config, x, w["experts_norm"]), mask=tokens != PADDING)
    return x + config.residual_multiplier * y, cache


@functools.partial(jax.jit, static_argnames="config")
def embed(config: Config, w: Weights, tokens: Array) -> Array:
    return jax.reshard(w["embedding"][:, tokens].T * config.embedding_multiplier, TOKENS)


@functools.partial(jax.jit, static_argnames="config")
def unembed(config: Config, w: Weights, x: Array) -> Array:
    x = jax.reshard(normalize(config, x, w["final_norm"]), P(None, "ep"))
    logits = jnp.dot(x, w["embedding"], preferred_element_type=jnp.float32, out_sharding=P())
    return logits / config.logits_scaling


class Sequencer:
    """Feeds one sequence through the model, and keeps its keys and values."""

    def __init__(self, model: Model, max_length: int, chunk_tokens: int) -> None:
        self.model, self.length = model, 0
        self.chunk_tokens = _round_up(chunk_tokens)
        config, dtype = model.config, model.outer["embedding"].dtype
        shape = (max_length + self.chunk_tokens, config.num_key_value_heads, config.head_size)
        empty = functools.partial(jnp.zeros, shape, dtype, out_sharding=HEADS)
        self.caches = [(empty(), empty()) for _ in model.layers]

    def feed(self, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields the logits that follow each token."""
        # Two shapes, and so two programs: one for the prompt's chunks and one for decoding.
        width = self.chunk_tokens if len(tokens) > 1 else _round_up(1)
        for first in range(0, len(tokens), width):
            chunk = tokens[first : first + width]
            logits = self._forward(np.array([*chunk, *[PADDING] * (width - len(chunk))], np.int32))
            self.length += len(chunk)
            yield from logits[: len(chunk)]

    def _forward(self, tokens: np.ndarray) -> np.ndarray:
        config = self.model.config
        x = embed(config, self.model.outer, tokens)
        for i, (w, block) in enumerate(zip(self.model.layers, self.model.blocks, strict=True)):
            x, self.caches[i] = layer(config, w, block, x, self.caches[i], tokens, self.length)
        logits = np.asarray(unembed(config, self.model.outer, x))
        jax_ep.check()
        return logits


def _round_up(num_tokens: int) -> int:
    """Every rank takes as many tokens as the others."""
    return num_tokens + -num_tokens % jax.device_count()
