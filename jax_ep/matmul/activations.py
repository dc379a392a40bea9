"""The activations that have names. xla_ffi/matmul/activations.cuh has them too."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

# A name, or an elementwise function of (gate, up) or of (up).
Activation = str | Callable[..., Array]


def _gelu(x: Array) -> Array:
    """`gelu(x, approximate=True)`, whose 1 + tanh would cancel: at -4.5 its slope is 7% off."""
    return x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


def _swiglu_oai(gate: Array, up: Array) -> Array:
    gate = jnp.minimum(gate, 7)
    return gate * jax.nn.sigmoid(1.702 * gate) * (jnp.clip(up, -7, 7) + 1)


GATED: dict[str, Callable[..., Array]] = {
    "swiglu": lambda gate, up: jax.nn.silu(gate) * up,
    "geglu": lambda gate, up: _gelu(gate) * up,
    "swiglu_oai": _swiglu_oai,
}
UNGATED: dict[str, Callable[..., Array]] = {
    "gelu": _gelu,
    "relu2": lambda up: jax.nn.relu(up) ** 2,
}
# In the order of `Activation` in xla_ffi/matmul/matmul.h.
NAMED = GATED | UNGATED


def apply(activation: Activation, preactivations: Sequence[Array]) -> Array:
    """In float32."""
    function = NAMED[activation] if isinstance(activation, str) else activation
    result = function(*(x.astype(jnp.float32) for x in preactivations))
    if (shape := getattr(result, "shape", type(result).__name__)) != preactivations[0].shape:
        raise ValueError(
            f"activation must be elementwise, but for arguments of shape {preactivations[0].shape} "
            f"it returned {shape}"
        )
    return result.astype(jnp.float32)
