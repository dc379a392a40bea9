"""The grouped product and its two transposes, as primitives.

All three are derivatives of one scalar, the sum over groups g and their rows m of
`inputs[m] @ weights[g] @ outputs[m]`. Each takes two of these factors, in that order, and gives an
array like the third. So to transpose one is to call another, and every derivative is at hand.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jax_ep import _compat
from jax_ep.matmul import implementations
from jax_ep.ops import axes, rules

FACTORS = ("inputs", "weights", "outputs")


def multiply(rows: Array, w: Array, bounds: Array, *, zero_tail: bool) -> Array:
    """Group g is rows `bounds[g]` to `bounds[g + 1]`. The bounds must ascend within the rows."""
    return _bind("outputs", rows, w, bounds, zero_tail=zero_tail)


def _bind(product: str, *operands: Array, **flags: bool) -> Array:
    varying = axes.align(operands)
    first, second, bounds = varying
    if first.size == 0 or second.size == 0:
        return jnp.zeros_like(first, shape=_result_shape(product, first, second, bounds))
    return _PRIMITIVES[product].bind(*varying, **flags)


def _result_shape(product: str, first: Any, second: Any, bounds: Any) -> tuple[int, ...]:
    if product == "inputs":
        return second.shape[0], first.shape[1]
    if product == "weights":
        return bounds.shape[0] - 1, first.shape[1], second.shape[1]
    return first.shape[0], second.shape[2]


def _result_type(
    product: str, first: ShapedArray, *others: ShapedArray, **flags: bool
) -> ShapedArray:
    return _compat.aval_like(first, _result_shape(product, first, *others), first.dtype)


def _transpose(
    product: str, cotangent: Any, first: Any, second: Any, bounds: Array, **flags: bool
) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None, None]
    names = [name for name in FACTORS if name != product]
    factors = {product: cotangent, names[0]: first, names[1]: second}
    (wanted,) = (name for name in names if ad.is_undefined_primal(factors[name]))
    result = _bind(wanted, *(factors[name] for name in FACTORS if name != wanted), bounds, **flags)
    return [result if name == wanted else None for name in names] + [None]


def _batch(
    product: str,
    batch_axes: tuple[Hashable, ...] | None,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    **flags: bool,
) -> tuple[Array, int | None]:
    stacks = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    if not stacks:
        return _bind(product, *operands, **flags), None

    def call(members: Sequence[Array]) -> Array:
        return _bind(product, *rules.replace(operands, stacks, members), **flags)

    results = lax.map(call, axes.gather(list(stacks.values())))
    return results if batch_axes is None else jax.reshard(results, PartitionSpec(batch_axes)), 0


def _declare(product: str) -> Primitive:
    primitive = Primitive(f"jax_ep_grouped_{product}")
    primitive.def_abstract_eval(functools.partial(_result_type, product))
    ad.defjvp(
        primitive,
        lambda dot, _, second, bounds, **flags: _bind(product, dot, second, bounds, **flags),
        lambda dot, first, _, bounds, **flags: _bind(product, first, dot, bounds, **flags),
        None,
    )
    ad.primitive_transposes[primitive] = functools.partial(_transpose, product)
    _compat.register_batching(primitive, functools.partial(_batch, product))
    _compat.register_eager(primitive)
    implementations.register(primitive, product)
    return primitive


_PRIMITIVES = {product: _declare(product) for product in FACTORS}
