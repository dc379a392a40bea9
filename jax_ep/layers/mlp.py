"""One rank's round of `moe_mlp`, whose backward pass needs only the preactivations and the plan.

For a row with weight w and activation a, let u be its cotangent times `down` transposed. Then the
gradient of w is <u, a>, that of a is w u, and that of `down` is made of w a and the cotangent. So
the experts' outputs are not kept, and the cotangent travels by a plain dispatch. The rows are not
kept either: the tokens are dispatched again.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jax_ep.matmul import fused, groups, primitives
from jax_ep.matmul.activations import Activation
from jax_ep.matmul.product import Product
from jax_ep.ops import axes
from jax_ep.ops.combine import combine
from jax_ep.ops.dispatch import dispatch
from jax_ep.ops.plan import Plan, unpack

CHECKPOINT_NAME = "jax_ep_preactivations"
Params = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class _Options:
    activation: Activation
    wire_dtype: DTypeLike | None


def serve(
    activation: Activation,
    plan: Plan,
    x: Array,
    weights: Array | None,
    params: Mapping[str, Array],
    *,
    wire_dtype: DTypeLike | None = None,
) -> Array:
    """Dispatches, applies this rank's experts, and combines. It has first derivatives in reverse.

    The arguments must have been checked. `plan` is one rank's, `x` is [T, H], `weights` is float32
    [T, K], and `params` has a gate if and only if `activation` takes one.
    """
    # A custom rule must give each gradient its argument's type, so sums over axes stay outside it.
    leaves, structure = jax.tree.flatten((plan, x, weights, dict(params)))
    arrays = jax.tree.unflatten(structure, axes.align(leaves))
    return _serve(_Options(activation, wire_dtype), *arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _serve(options: _Options, plan: Plan, x: Array, weights: Array | None, params: Params) -> Array:
    return _forward(options, plan, x, weights, params, keep=False)[0]


def _forward(
    options: _Options,
    plan: Plan,
    x: Array,
    weights: Array | None,
    params: Params,
    keep: bool = True,
) -> tuple[Array, Any]:
    cast, bounds = _cast(params, x), groups.find_bounds(plan.group_sizes, plan.capacity)
    matrices = [cast[name] for name in _projections(params)]
    rows = dispatch(x, plan, wire_dtype=options.wire_dtype, zero_tail=False)
    activated, preactivations = fused.project_up(
        rows, matrices, _biases(cast), bounds, activation=options.activation, keep=keep
    )
    bias = [cast["down_bias"]] if "down_bias" in cast else []
    product = Product("outputs", x.dtype, zero_tail=False)
    outputs = primitives.multiply(activated, cast["down"], bounds, *bias, product=product)
    kept = [checkpoint_name(array, CHECKPOINT_NAME) for array in preactivations]
    return combine(outputs, plan, weights), (plan, x, weights, params, kept)


def _backward(options: _Options, kept: Any, cotangent: Array) -> tuple[Any, ...]:
    plan, x, weights, params, preactivations = kept
    cast, bounds = _cast(params, x), groups.find_bounds(plan.group_sizes, plan.capacity)
    names = _projections(params)

    def differentiate(matrices: list[str], left: Array, rights: list[Array]) -> Params:
        is_narrow = all(params[name].dtype == x.dtype for name in matrices)
        dtype = x.dtype if is_narrow else np.dtype(np.float32)
        results = fused.each_weights(left, rights, bounds, dtype=dtype)
        return dict(zip(matrices, results, strict=True))

    d_outputs, row_weights = _dispatch_with_weights(cotangent, weights, plan)
    d_preactivations, weighted, dots = fused.differentiate_down(
        d_outputs, cast["down"], preactivations, row_weights, bounds, activation=options.activation
    )
    gradients = differentiate(["down"], weighted, [d_outputs])
    if "down_bias" in params:
        wide = d_outputs.astype(jnp.float32)
        gradients["down_bias"] = _total(row_weights[:, None] * wide, bounds)
        dots += _dot_with_bias(wide, cast["down_bias"], bounds)
    for name, gradient in zip(names, d_preactivations, strict=True):
        if f"{name}_bias" in params:
            gradients[f"{name}_bias"] = _total(gradient, bounds)

    # Otherwise XLA would merge this dispatch with the forward one, and keep the rows after all.
    tokens, d_preactivations = lax.optimization_barrier((x, d_preactivations))
    rows = dispatch(tokens, plan, wire_dtype=options.wire_dtype, zero_tail=False)
    gradients |= differentiate(names, rows, d_preactivations)
    d_rows = fused.sum_inputs(d_preactivations, [cast[name] for name in names], bounds)
    return (
        None,
        combine(d_rows, plan),
        None if weights is None else _return_to_entries(dots, plan),
        {name: gradients[name].astype(param.dtype) for name, param in params.items()},
    )


_serve.defvjp(_forward, _backward)


def _cast(params: Params, x: Array) -> Params:
    return {name: param.astype(x.dtype) for name, param in params.items()}


def _projections(params: Params) -> list[str]:
    return [name for name in ("gate", "up") if name in params]


def _biases(params: Params) -> list[Array]:
    """One for each projection, or none at all."""
    found = [params.get(f"{name}_bias") for name in _projections(params)]
    given = [bias for bias in found if bias is not None]
    return [jnp.zeros_like(given[0]) if bias is None else bias for bias in found] if given else []


def _total(rows: Array, bounds: Array) -> Array:
    if rows.size == 0:
        return jnp.zeros_like(rows, jnp.float32, (len(bounds) - 1, rows.shape[1]))
    return groups.total(rows, bounds, jnp.float32)


def _dot_with_bias(rows: Array, bias: Array, bounds: Array) -> Array:
    return (rows * groups.spread(bias, bounds, len(rows)).astype(rows.dtype)).sum(1)


def _dispatch_with_weights(tokens: Array, weights: Array | None, plan: Plan) -> tuple[Array, Array]:
    """The rows, and each one's weight."""
    if weights is None:
        rows = dispatch(tokens, plan, zero_tail=False)
        return rows, jnp.ones_like(rows, jnp.float32, (len(rows),))
    if len(unpack(plan)[0].entry_rows) == 1:
        return dispatch(tokens, plan, zero_tail=False), _place_in_rows(weights[None], plan, 0)
    # A row arrives with all of its token's weights.
    rows, choices = dispatch((tokens, weights), plan, zero_tail=False)
    return rows, jnp.where(_find_choices(plan), choices, 0).sum(1)


def _return_to_entries(values: Array, plan: Plan) -> Array:
    """[T, K]: the value of each entry's row, or zero if it has none."""
    entry_rows = unpack(plan)[0].entry_rows
    if len(entry_rows) == 1:
        return values.at[entry_rows[0]].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return combine(jnp.where(_find_choices(plan), values[:, None], 0), plan)


def _find_choices(plan: Plan) -> Array:
    """bool [capacity, K]: which of its token's choices each row is."""
    choices = jnp.arange(unpack(plan)[0].owners.shape[1], dtype=jnp.int32)
    return _place_in_rows(choices[None, None], plan, -1)[:, None] == choices[None]


def _place_in_rows(values: Array, plan: Plan, default: int) -> Array:
    """From a value for each entry of each rank, [R, T, K], to one for each of this rank's rows."""
    entry_rows = unpack(plan)[0].entry_rows
    # Entries without a row get distinct places out of bounds, so that XLA may write all at once.
    nowhere = -1 - jnp.arange(entry_rows.size, dtype=jnp.int32).reshape(entry_rows.shape)
    places = jnp.where(entry_rows >= 0, entry_rows, nowhere)
    rows = jnp.full_like(entry_rows, default, values.dtype, (plan.capacity,))
    return rows.at[places].set(
        values, mode="drop", unique_indices=True, wrap_negative_indices=False
    )
