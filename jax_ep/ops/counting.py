"""Counts how often integers occur."""

import jax.numpy as jnp
from jax import Array, lax


def count_each(values: Array, limit: int) -> Array:
    """int32 [limit]. Values outside [0, limit) are left out."""
    zeros = jnp.zeros_like(values, jnp.int32, (limit,))
    return zeros.at[values.ravel()].add(1, mode="drop", wrap_negative_indices=False)


def count_earlier(values: Array) -> Array:
    """For each element, how many before it are equal to it."""
    flat = values.ravel()
    positions = jnp.zeros_like(flat, jnp.int32) + lax.iota(jnp.int32, len(flat))
    ascending, origins = lax.sort_key_val(flat, positions, is_stable=True)
    run_starts = lax.cummax(jnp.where(ascending != jnp.roll(ascending, 1), positions, 0))
    counts = positions.at[origins].set(positions - run_starts, unique_indices=True)
    return counts.reshape(values.shape)
