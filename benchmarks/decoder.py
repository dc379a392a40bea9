"""Qwen3-MoE's decoder layers in Flax, around `jax_ep.nnx.MoE`, and the same from transformers."""

import dataclasses
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jax_ep.nnx import MoE

_ROPE_THETA, _EPSILON, _SPREAD = 1e6, 1e-6, 0.02


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Those of Qwen3-30B-A3B, by transformers' names, but with few of its 48 layers."""

    num_hidden_layers: int = 4
    hidden_size: int = 2048
    num_attention_heads: int = 32
    num_key_value_heads: int = 4
    head_dim: int = 128
    moe_intermediate_size: int = 768
    num_experts: int = 128
    num_experts_per_tok: int = 8


class Layer(nnx.Module):
    """Its parts have transformers' names."""

    def __init__(self, sizes: Sizes, dtype: DTypeLike, rngs: nnx.Rngs, **options: Any) -> None:
        types: dict[str, Any] = {"dtype": dtype, "param_dtype": dtype, "rngs": rngs}
        normal = jax.nn.initializers.normal(_SPREAD)
        linear: Any = functools.partial(nnx.Linear, use_bias=False, kernel_init=normal, **types)
        norm: Any = functools.partial(nnx.RMSNorm, epsilon=_EPSILON, **types)
        hidden, self.head_dim = sizes.hidden_size, sizes.head_dim
        self.input_layernorm, self.post_attention_layernorm = norm(hidden), norm(hidden)
        self.q_norm, self.k_norm = norm(self.head_dim), norm(self.head_dim)
        self.q_proj = linear(hidden, sizes.num_attention_heads * self.head_dim)
        self.k_proj = linear(hidden, sizes.num_key_value_heads * self.head_dim)
        self.v_proj = linear(hidden, sizes.num_key_value_heads * self.head_dim)
        self.o_proj = linear(sizes.num_attention_heads * self.head_dim, hidden)
        width, top_k = sizes.moe_intermediate_size, sizes.num_experts_per_tok
        options |= types | {"axis_name": "ep", "kernel_init": normal}
        self.mlp = MoE(hidden, width, sizes.num_experts, top_k, **options)

    def __call__(self, x: Array) -> Array:
        normed = self.input_layernorm(x)
        query, key, value = (
            project(normed).reshape(*x.shape[:2], -1, self.head_dim)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        has_cudnn = jax.default_backend() == "gpu" and x.dtype.itemsize == 2
        heads = jax.nn.dot_product_attention(
            _rotate(self.q_norm(query)),
            _rotate(self.k_norm(key)),
            value,
            is_causal=True,
            implementation="cudnn" if has_cudnn else "xla",
        )
        x += self.o_proj(heads.reshape(*x.shape[:2], -1))
        return x + self.mlp(self.post_attention_layernorm(x))


def _rotate(x: Array) -> Array:
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * _ROPE_THETA ** (-np.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], np.cos(angles), np.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def make_theirs(sizes: Sizes, dtype: Any, experts: str) -> Any:
    """It takes `inputs_embeds`, and has neither a vocabulary to speak of nor a final norm."""
    torch, transformers = map(importlib.import_module, ["torch", "transformers"])
    config = transformers.Qwen3MoeConfig(
        **dataclasses.asdict(sizes),
        vocab_size=1,
        norm_topk_prob=True,
        rms_norm_eps=_EPSILON,
        initializer_range=_SPREAD,
        rope_parameters={"rope_type": "default", "rope_theta": _ROPE_THETA},
        use_cache=False,
    )
    model = transformers.AutoModel.from_config(
        config, dtype=dtype, attn_implementation="sdpa", experts_implementation=experts
    )
    model.norm = torch.nn.Identity()
    return model
