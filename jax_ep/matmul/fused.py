"""The steps of an expert MLP's two passes, each of which an implementation may do in one kernel.

The functions here say what the steps compute, and they are what runs where there is no such kernel.
They have no derivatives of their own. All factors have one dtype, and the results' tails are
unspecified. A list has an array for each projection: the gate's, if there is one, and then up's.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jax_ep import _compat
from jax_ep.matmul import activations, implementations, primitives
from jax_ep.matmul.activations import Activation
from jax_ep.matmul.product import Product
from jax_ep.ops import axes

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class _Step:
    """One call, less its arrays."""

    product: Product
    plain: Callable[..., Any]
    structure: Any
    options: tuple[tuple[str, Any], ...]
    results: tuple[tuple[tuple[int, ...], np.dtype], ...]

    def run(self, function: Callable[..., Any], *leaves: Array) -> list[Array]:
        arrays = jax.tree.unflatten(self.structure, leaves)
        return jax.tree.leaves(function(*arrays, **dict(self.options)))


def _fusable(
    name: str,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """For a step whose first two arguments are this product's factors, and keywords static."""

    def call(plain: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten(arrays)
        if callable(options.get("activation")) or not all(x.size for x in leaves):
            return plain(*arrays, **options)
        types, tree = jax.tree.flatten(jax.eval_shape(functools.partial(plain, **options), *arrays))
        product = Product(name, types[0].dtype, zero_tail=False)
        results = tuple((x.shape, x.dtype) for x in types)
        step = _Step(product, plain, structure, tuple(options.items()), results)
        return jax.tree.unflatten(tree, _bind(*leaves, step=step))

    return lambda plain: functools.wraps(plain)(functools.partial(call, plain))


def _multiply(name: str, dtype: Any, *operands: Array) -> Array:
    return primitives.multiply(*operands, product=Product(name, np.dtype(dtype), zero_tail=False))


@_fusable("outputs")
def project_up(
    rows: Array,
    matrices: Sequence[Array],
    biases: Sequence[Array],
    bounds: Array,
    *,
    activation: Activation,
    keep: bool,
) -> tuple[Array, list[Array]]:
    """The activation of the rounded projections and, if it is to `keep` them, the projections.

    `biases` may be empty.
    """
    preactivations = [
        _multiply("outputs", rows.dtype, rows, w, bounds, *biases[i : i + 1])
        for i, w in enumerate(matrices)
    ]
    activated = activations.apply(activation, preactivations).astype(rows.dtype)
    return activated, preactivations if keep else []


@_fusable("inputs")
def differentiate_down(
    cotangent: Array,
    down: Array,
    preactivations: Sequence[Array],
    row_weights: Array,
    bounds: Array,
    *,
    activation: Activation,
) -> tuple[list[Array], Array, Array]:
    """The backward pass of `row_weights * (activation(preactivations) @ down)`.

    Returns:
        The gradients of `preactivations`; the weighted activations, which with `cotangent` give
        that of `down`; and the float32 gradient of `row_weights`.
    """
    unweighted = _multiply("inputs", cotangent.dtype, down, cotangent, bounds).astype(jnp.float32)
    activated, pull = jax.vjp(functools.partial(activations.apply, activation), preactivations)
    (gradients,) = pull(row_weights[:, None] * unweighted)
    weighted = (row_weights[:, None] * activated).astype(cotangent.dtype)
    return list(gradients), weighted, (unweighted * activated).sum(1)


@_fusable("inputs")
def sum_inputs(cotangents: Sequence[Array], matrices: Sequence[Array], bounds: Array) -> Array:
    """The gradient of the rows that were projected, rounded once."""
    pairs = zip(matrices, cotangents, strict=True)
    terms = [_multiply("inputs", jnp.float32, *pair, bounds) for pair in pairs]
    return functools.reduce(jnp.add, terms).astype(cotangents[0].dtype)


@_fusable("weights")
def each_weights(
    rows: Array, cotangents: Sequence[Array], bounds: Array, *, dtype: np.dtype
) -> list[Array]:
    """The gradients of the matrices, in float32 or in the dtype of `rows`."""
    return [_multiply("weights", dtype, rows, cotangent, bounds) for cotangent in cotangents]


def _bind(*leaves: Array, step: _Step) -> list[Array]:
    return _step_p.bind(*axes.align(leaves), step=step)


def _result_types(first: ShapedArray, *others: ShapedArray, step: _Step) -> list[ShapedArray]:
    return [_compat.aval_like(first, *result) for result in step.results]


def _batch(*arguments: Any, step: _Step) -> tuple[Any, list[int | None]]:
    results, dim = primitives.batch_in_turns(_bind, *arguments, step=step)
    return results, [dim] * len(results)


def _choose(platform: str | None, types: Sequence[Any], *, step: _Step) -> Callable[..., Any]:
    arguments = jax.tree.unflatten(step.structure, types)
    factors = [jax.tree.leaves(argument)[0] for argument in arguments[:2]]
    kernel = implementations.find_fused(platform, step.plain.__name__, step.product, factors)
    if kernel is None:
        return functools.partial(step.run, step.plain)
    return implementations.on_one_device(functools.partial(step.run, kernel))


_step_p = Primitive("jax_ep_fused_step")
_step_p.multiple_results = True
_step_p.def_abstract_eval(_result_types)
_compat.register_batching(_step_p, _batch)
_compat.register_eager(_step_p)
implementations.register(_step_p, _choose)
