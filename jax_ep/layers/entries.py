"""Moves a number for each entry to that entry's row, and back, on one rank's plan."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ep.matmul.quantized import Factor, values_of
from jax_ep.ops.combine import combine
from jax_ep.ops.dispatch import dispatch
from jax_ep.ops.plan import Plan, unpack


def dispatch_with_weights(tokens: Factor, weights: Array | None, plan: Plan) -> tuple[Any, Array]:
    """The rows, and each one's weight."""
    if weights is None:
        rows = dispatch(tokens, plan, zero_tail=False)
        return rows, jnp.ones_like(values_of(rows), jnp.float32, (plan.capacity,))
    if len(unpack(plan)[0].entry_rows) == 1:
        return dispatch(tokens, plan, zero_tail=False), place_in_rows(weights[None], plan, 0)
    # A row arrives with all of its token's weights.
    rows, choices = dispatch((tokens, weights), plan, zero_tail=False)
    return rows, jnp.where(_find_choices(plan), choices, 0).sum(1)


def return_to_entries(values: Array, plan: Plan) -> Array:
    """[T, K]: the value of each entry's row, or zero if it has none."""
    entry_rows = unpack(plan)[0].entry_rows
    if len(entry_rows) == 1:
        return values.at[entry_rows[0]].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return combine(jnp.where(_find_choices(plan), values[:, None], 0), plan)


def place_in_rows(values: Array, plan: Plan, default: int) -> Array:
    """From a value for each entry of each rank, [R, T, K], to one for each of this rank's rows."""
    entry_rows = unpack(plan)[0].entry_rows
    rows = jnp.full_like(entry_rows, default, values.dtype, (plan.capacity,))
    return scatter(rows, entry_rows, values)


def scatter(array: Array, rows: Array, values: Array) -> Array:
    """Sets the `rows` that are not negative, which must be distinct."""
    # The others get distinct places out of bounds, so that XLA may write all at once.
    nowhere = -1 - jnp.arange(rows.size, dtype=jnp.int32).reshape(rows.shape)
    return array.at[jnp.where(rows >= 0, rows, nowhere)].set(
        values, mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def _find_choices(plan: Plan) -> Array:
    """bool [capacity, K]: which of its token's choices each row is."""
    choices = jnp.arange(unpack(plan)[0].owners.shape[1], dtype=jnp.int32)
    return place_in_rows(choices[None, None], plan, -1)[:, None] == choices[None]
