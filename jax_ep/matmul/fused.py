"""The steps of an expert MLP's two passes, each of which an implementation may do in one kernel.

The functions here say what the steps compute, and they are what runs where there is no such kernel.
They have no derivatives of their own. All factors that are not `Quantized` have one dtype, biases
are float32, and the results' tails are unspecified. A list has an entry for each projection: the
gate's, if there is one, and then up's.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ep.matmul import activations, implementations, primitives, quantized, stacks
from jax_ep.matmul.activations import Activation
from jax_ep.matmul.product import Product
from jax_ep.matmul.quantized import Block, Factor, Quantized, values_of
from jax_ep.matmul.stacks import Biases, Stacks

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class _Step:
    """One call, less its arrays."""

    product: Product | None
    plain: Callable[..., Any]
    structure: Any
    options: tuple[tuple[str, Any], ...]

    def run(self, function: Callable[..., Any], *leaves: Array) -> list[Array]:
        arrays = jax.tree.unflatten(self.structure, leaves)
        return jax.tree.leaves(function(*arrays, **dict(self.options)))


def _fusable(
    name: str | None,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """For a step whose keywords are static. Its first two arguments are any product's factors."""

    def call(plain: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten(arrays)
        if callable(options.get("activation")) or not all(x.size for x in leaves):
            return plain(*arrays, **options)
        types, tree = jax.tree.flatten(jax.eval_shape(functools.partial(plain, **options), *arrays))
        product = None
        if name:
            kinds = list(map(_list_kinds, _find_factors(name, arrays)))
            if any(len(found) > 1 for found in kinds):
                return plain(*arrays, **options)
            scaled = tuple(is_scaled for ((is_scaled, _),) in kinds)
            product = Product(name, options.get("dtype", types[0].dtype), False, scaled)
        results = tuple((x.shape, x.dtype) for x in types)
        step = _Step(product, plain, structure, tuple(options.items()))
        return jax.tree.unflatten(tree, _bind(*leaves, step=step, results=results))

    return lambda plain: functools.wraps(plain)(functools.partial(call, plain))


def _find_factors(name: str, arguments: Sequence[Any]) -> Sequence[Any]:
    """In the product's order. A step always takes its rows first."""
    return arguments[1::-1] if name == "inputs" else arguments[:2]


def _list_kinds(factors: Any) -> set[tuple[bool, np.dtype]]:
    """Whether each has scales, and its dtype. A kernel takes one kind on each side."""
    leaves = jax.tree.leaves(factors, lambda node: isinstance(node, Quantized))
    return {(isinstance(x, Quantized), values_of(x).dtype) for x in leaves}


def _map_rows(
    name: str, dtype: Any, rows: Factor, w: Stacks, biases: Sequence[Biases], bounds: Array
) -> Array:
    def multiply(part: stacks.Part) -> Array:
        first, second = _find_factors(name, [rows, *part.matrices])
        product = Product(name, np.dtype(dtype), zero_tail=False)
        return primitives.multiply(first, second, part.bounds, *part.biases, product=product)

    first, *others = stacks.split([w], biases, bounds)
    result = multiply(first)
    for part in others:
        is_earlier = jnp.arange(len(result), dtype=jnp.int32)[:, None] < part.bounds[0]
        result = jnp.where(is_earlier, result, multiply(part))
    return result


@_fusable(None)
def quantize(array: Array, *, block: Block) -> Quantized:
    """For matrices and gradients."""
    return quantized.quantize_finely(array, block)


@_fusable("outputs")
def project(
    rows: Factor, w: Stacks, biases: Sequence[Biases], bounds: Array, *, dtype: np.dtype
) -> Array:
    """The rows times their groups' matrices. `biases` has one entry or none."""
    return _map_rows("outputs", dtype, rows, w, biases, bounds)


@_fusable("outputs")
def project_up(
    rows: Factor,
    matrices: Sequence[Stacks],
    biases: Sequence[Biases],
    bounds: Array,
    *,
    activation: Activation,
    keep: bool,
    dtype: np.dtype,
) -> tuple[Factor, list[Array]]:
    """The activation of the rounded projections and, if it is to `keep` them, the projections.

    `biases` may be empty. The activation is `Quantized` if `rows` is.
    """
    preactivations = [
        project(rows, w, biases[i : i + 1], bounds, dtype=dtype) for i, w in enumerate(matrices)
    ]
    activated, kept = activations.apply(activation, preactivations), preactivations if keep else []
    if isinstance(rows, Quantized):
        return quantized.quantize(activated, quantized.ROW_BLOCK), kept
    return activated.astype(dtype), kept


@_fusable("inputs")
def differentiate_down(
    cotangent: Factor,
    down: Stacks,
    preactivations: Sequence[Array],
    row_weights: Array,
    bounds: Array,
    *,
    activation: Activation,
) -> tuple[list[Array], Array, Array, list[Quantized]]:
    """The backward pass of `row_weights * (activation(preactivations) @ down)`.

    Returns:
        The gradients of `preactivations`; the weighted activations, which with `cotangent` give
        that of `down`; the float32 gradient of `row_weights`; and, if `cotangent` is `Quantized`,
        the first in FP8.
    """
    dtype = preactivations[0].dtype
    unweighted = sum_inputs([cotangent], [down], bounds, dtype=dtype).astype(jnp.float32)
    activated, pull = jax.vjp(functools.partial(activations.apply, activation), preactivations)
    (gradients,) = pull(row_weights[:, None] * unweighted)
    weighted = (row_weights[:, None] * activated).astype(dtype)
    wanted = gradients if isinstance(cotangent, Quantized) else []
    in_fp8 = [quantize(x, block=quantized.ROW_BLOCK) for x in wanted]
    return list(gradients), weighted, (unweighted * activated).sum(1), in_fp8


@_fusable("inputs")
def sum_inputs(
    cotangents: Sequence[Factor], matrices: Sequence[Stacks], bounds: Array, *, dtype: np.dtype
) -> Array:
    """The gradient of the rows that were projected, rounded once."""
    wide = dtype if len(matrices) == 1 else jnp.float32
    pairs = zip(cotangents, matrices, strict=True)
    terms = [_map_rows("inputs", wide, rows, w, [], bounds) for rows, w in pairs]
    return functools.reduce(jnp.add, terms).astype(dtype)


@_fusable("weights")
def each_weights(
    rows: Array, cotangents: Sequence[Array], bounds: Array, *, dtype: np.dtype
) -> list[Array]:
    """The gradients of one stack of each matrix, in float32 or in the dtype of `rows`."""
    product = Product("weights", np.dtype(dtype), zero_tail=False)
    return [primitives.multiply(rows, right, bounds, product=product) for right in cotangents]


def _choose(
    platform: str | None, types: Sequence[Any], *, step: _Step, **_: Any
) -> Callable[..., Any]:
    if step.product is None:
        kernel = implementations.find_quantizer(platform, *types)
    else:
        arguments = jax.tree.unflatten(step.structure, types)
        factors = [jax.tree.leaves(x)[0] for x in _find_factors(step.product.name, arguments)]
        kernel = implementations.find_fused(platform, step.plain.__name__, step.product, factors)
    if kernel is None:
        return functools.partial(step.run, step.plain)
    return implementations.on_one_device(functools.partial(step.run, kernel))


_step_p, _bind = primitives.declare_step("fused_step")
implementations.register(_step_p, _choose)
