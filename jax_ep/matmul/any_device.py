"""The grouped products as loops of ordinary matmuls, for any device and dtype.

Each step takes a window of rows from one group, so the work follows the rows that are in groups.
Rows of the window that are not the group's are selected away: a product with zero would keep NaNs.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

MIN_WINDOW, MAX_WINDOW = 8, 512


def outputs(rows: Array, w: Array, bounds: Array) -> Array:
    return _map_rows(rows, w, bounds, contracted=0)


def inputs(w: Array, rows: Array, bounds: Array) -> Array:
    return _map_rows(rows, w, bounds, contracted=1)


def weights(left: Array, right: Array, bounds: Array) -> Array:
    def one_group(group: Array) -> Array:
        def add(total: Array, start: Array, is_member: Array) -> Array:
            a, b = (jnp.where(is_member, _window(x, start, is_member), 0) for x in (left, right))
            return total + _dot(a, b, 0, 0)

        zeros = jnp.zeros_like(left, _sum_dtype(left), (left.shape[1], right.shape[1]))
        return _fold_windows(add, zeros, bounds, group, len(left)).astype(left.dtype)

    return lax.map(one_group, jnp.arange(len(bounds) - 1))


def _map_rows(rows: Array, w: Array, bounds: Array, contracted: int) -> Array:
    def one_group(group: Array, result: Array) -> Array:
        def write(result: Array, start: Array, is_member: Array) -> Array:
            new = _dot(_window(rows, start, is_member), w[group], 1, contracted).astype(rows.dtype)
            merged = jnp.where(is_member, new, _window(result, start, is_member))
            return lax.dynamic_update_slice_in_dim(result, merged, start, 0)

        return _fold_windows(write, result, bounds, group, len(rows))

    zeros = jnp.zeros_like(rows, shape=(len(rows), w.shape[2 - contracted]))
    return lax.fori_loop(0, len(w), one_group, zeros)


def _fold_windows(
    step: Callable[[Array, Array, Array], Array],
    initial: Array,
    bounds: Array,
    group: Array,
    num_rows: int,
) -> Array:
    """Folds `step(state, first row, which rows count)` over windows that cover the group once."""
    even_share = num_rows // (len(bounds) - 1)
    length = min(max(even_share // 2 // MIN_WINDOW, 1) * MIN_WINDOW, MAX_WINDOW, num_rows)
    end = bounds[group + 1]

    def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        row, state = carry
        start = jnp.minimum(row, num_rows - length)
        members = start + jnp.arange(length, dtype=jnp.int32)[:, None]
        return start + length, step(state, start, (row <= members) & (members < end))

    return lax.while_loop(lambda carry: carry[0] < end, advance, (bounds[group], initial))[1]


def _window(x: Array, start: Array, is_member: Array) -> Array:
    return lax.dynamic_slice_in_dim(x, start, len(is_member))


def _sum_dtype(x: Array) -> type:
    return jnp.float64 if x.dtype == jnp.float64 else jnp.float32


def _dot(a: Array, b: Array, a_dim: int, b_dim: int) -> Array:
    dims = (((a_dim,), (b_dim,)), ((), ()))
    return lax.dot_general(a, b, dims, preferred_element_type=_sum_dtype(a))
