"""The grouped products as a primitive, and the two that differentiate a bias.

To transpose one product is to call another, so every derivative is at hand. Likewise, spreading a
bias over its group's rows and summing those rows are each other's transposes.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jax_ep import _compat
from jax_ep.matmul import dtypes, groups, implementations
from jax_ep.matmul.product import FACTORS, Product
from jax_ep.matmul.quantized import Factor, Quantized, values_of
from jax_ep.ops import axes, rules


def multiply(first: Factor, second: Factor, bounds: Array, *bias: Array, product: Product) -> Array:
    """The factors decide `product.scaled`. Those that are `Quantized` must have no tangent."""
    scaled = tuple(isinstance(x, Quantized) for x in (first, second))
    scales = [x.scales for x in (first, second) if isinstance(x, Quantized)]
    operands = values_of(first), values_of(second), bounds, *scales, *bias
    return _bind_product(*operands, product=dataclasses.replace(product, scaled=scaled))


def _bind_product(*operands: Array, product: Product) -> Array:
    first, second, bounds, *_ = varying = axes.align(operands)
    bias = product.unpack(varying)[3:]
    if first.size and second.size:
        return _product_p.bind(*varying, product=product)
    zeros = jnp.zeros_like(first, product.dtype, product.shape(first, second, bounds))
    return add_bias(zeros, bias[0], bounds) if bias else zeros


def add_bias(result: Array, bias: Array, bounds: Array) -> Array:
    """For a result that is already rounded, with a gradient that is summed in a fixed order."""
    if result.size == 0 or bias.size == 0:
        return result
    wide = dtypes.of_sums(result.dtype, bias.dtype)
    spread = _spread(bias, bounds, num_rows=len(result), dtype=wide)
    return (result.astype(wide) + spread).astype(result.dtype)


def _product_type(first: ShapedArray, *others: ShapedArray, product: Product) -> ShapedArray:
    return _compat.aval_like(first, product.shape(first, *others[:2]), product.dtype)


def _product_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, product: Product
) -> tuple[Array, Array]:
    result, num_before_bias = _bind_product(*primals, product=product), 3 + sum(product.scaled)

    def term(position: int) -> Array:
        tangent = tangents[position]
        if position == num_before_bias:
            return _spread(tangent, primals[2], num_rows=len(result), dtype=product.dtype)
        operands = rules.replace(primals[:num_before_bias], [position], [tangent])
        return _bind_product(*operands, product=product)

    return result, functools.reduce(operator.add, map(term, rules.find_moving(tangents)))


def _product_transpose(cotangent: Any, *operands: Any, product: Product) -> list[Any]:
    """A bias is an operand here only under `jax.linear_transpose`, since tangents leave it out."""
    results: list[Any] = [None] * len(operands)
    if isinstance(cotangent, ad.Zero):
        return results
    first, second, bounds, *bias = product.unpack(operands)
    names = [name for name in FACTORS if name != product.name]
    factors = {product.name: cotangent, names[0]: first, names[1]: second}
    for position, wanted in enumerate(names):
        if ad.is_undefined_primal(factors[wanted]):
            other = dataclasses.replace(product, name=wanted, dtype=factors[wanted].aval.dtype)
            left, right = (factors[name] for name in FACTORS if name != wanted)
            results[position] = multiply(left, right, bounds, product=other)
    if bias and ad.is_undefined_primal(bias[0]):
        results[-1] = _total(cotangent, bounds, dtype=bias[0].aval.dtype)
    return results


def _spread(values: Array, bounds: Array, *, num_rows: int, dtype: np.dtype) -> Array:
    return _spread_p.bind(*axes.align([values, bounds]), num_rows=num_rows, dtype=dtype)


def _total(rows: Array, bounds: Array, *, dtype: np.dtype) -> Array:
    return _total_p.bind(*axes.align([rows, bounds]), dtype=dtype)


def batch_in_turns(
    bind: Callable[..., Any],
    batch_axes: tuple[Hashable, ...] | None,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    **params: Any,
) -> tuple[Any, int | None]:
    stacks = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    if not stacks:
        return bind(*operands, **params), None

    def call(members: Sequence[Array]) -> Any:
        return bind(*rules.replace(operands, stacks, members), **params)

    results = lax.map(call, axes.gather(list(stacks.values())))
    return results if batch_axes is None else jax.reshard(results, PartitionSpec(batch_axes)), 0


def declare_step(name: str) -> tuple[Primitive, Callable[..., list[Array]]]:
    """A primitive without derivatives, and its `bind`, whose `results` are shapes and dtypes."""

    def bind(*operands: Array, **params: Any) -> list[Array]:
        return primitive.bind(*axes.align(operands), **params)

    def result_types(first: ShapedArray, *others: Any, results: Any, **_: Any) -> list[ShapedArray]:
        return [_compat.aval_like(first, *result) for result in results]

    def batch(*arguments: Any, **params: Any) -> tuple[Any, list[int | None]]:
        results, dim = batch_in_turns(bind, *arguments, **params)
        return results, [dim] * len(results)

    primitive = Primitive(f"jax_ep_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)
    _compat.register_batching(primitive, batch)
    _compat.register_eager(primitive)
    return primitive, bind


def _declare(name: str, bind: Callable[..., Array], result_type: Callable[..., Any]) -> Primitive:
    primitive = Primitive(f"jax_ep_grouped_{name}")
    primitive.def_abstract_eval(result_type)
    _compat.register_batching(primitive, functools.partial(batch_in_turns, bind))
    _compat.register_eager(primitive)
    return primitive


def _declare_linear(
    name: str,
    bind: Callable[..., Array],
    meaning: Callable[..., Array],
    transpose: Callable[[Array, ShapedArray, Array], Array],
) -> Primitive:
    """Of a matrix and the bounds. The result has `num_rows` rows, or else one for each group."""

    def result_type(x: ShapedArray, bounds: ShapedArray, **params: Any) -> ShapedArray:
        shape = params.get("num_rows", bounds.shape[0] - 1), x.shape[1]
        return _compat.aval_like(x, shape, params["dtype"])

    def transpose_rule(cotangent: Any, x: Any, bounds: Array, **_: Any) -> list[Any]:
        is_zero = isinstance(cotangent, ad.Zero)
        return [None if is_zero else transpose(cotangent, x.aval, bounds), None]

    primitive = _declare(name, bind, result_type)
    ad.defjvp(primitive, lambda dot, _, bounds, **params: bind(dot, bounds, **params), None)
    ad.primitive_transposes[primitive] = transpose_rule
    _compat.register_lowering(primitive, _compat.lower_fun(meaning, multiple_results=False), None)
    return primitive


_product_p = _declare("product", _bind_product, _product_type)
ad.primitive_jvps[_product_p] = _product_jvp
ad.primitive_transposes[_product_p] = _product_transpose
implementations.register(_product_p, implementations.choose_product)

_spread_p = _declare_linear(
    "spread",
    _spread,
    lambda values, bounds, num_rows, dtype: groups.spread(values.astype(dtype), bounds, num_rows),
    lambda cotangent, like, bounds: _total(cotangent, bounds, dtype=like.dtype),
)
_total_p = _declare_linear(
    "total",
    _total,
    groups.total,
    lambda cotangent, like, bounds: _spread(
        cotangent, bounds, num_rows=like.shape[0], dtype=like.dtype
    ),
)
