"""The grouped products as loops of ordinary matmuls, for any device and dtype.

Each step takes a window of rows from one group, so the work follows the rows that are in groups.
Rows of the window that are not the group's are selected away: a product with zero would keep NaNs.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jax_ep.matmul import dtypes
from jax_ep.matmul.product import Product

MIN_SUM_WINDOW, MAX_SUM_WINDOW = 8, 512


def multiply(
    product: Product,
    first: Array,
    second: Array,
    bounds: Array,
    bias: Array | None = None,
    *,
    window: int,
) -> Array:
    """`window` must not follow the number of rows, since a matmul's shape orders its sums."""
    if product.name == "weights":
        return _sum_rows(product, first, second, bounds)
    rows, w = (first, second) if product.name == "outputs" else (second, first)
    padded = jnp.pad(rows, ((0, max(window - len(rows), 0)), (0, 0)))
    return _map_rows(product, padded, w, bounds, bias, window)[: len(rows)]


def _sum_rows(product: Product, left: Array, right: Array, bounds: Array) -> Array:
    half_share = len(left) // (len(bounds) - 1) // 2
    window = min(max(half_share // MIN_SUM_WINDOW, 1) * MIN_SUM_WINDOW, MAX_SUM_WINDOW, len(left))
    wide = dtypes.of_sums(left.dtype, right.dtype, product.dtype)

    def add(total: Array, start: Array, is_member: Array) -> Array:
        a, b = (jnp.where(is_member, _window(x, start, is_member), 0) for x in (left, right))
        return total + _dot(product, a, b, 0, 0)

    def one_group(group: Array) -> Array:
        zeros = jnp.zeros_like(left, wide, (left.shape[1], right.shape[1]))
        return _fold_windows(add, zeros, bounds, group, len(left), window).astype(product.dtype)

    return lax.map(one_group, jnp.arange(len(bounds) - 1))


def _map_rows(
    product: Product, rows: Array, w: Array, bounds: Array, bias: Array | None, window: int
) -> Array:
    contracted = 0 if product.name == "outputs" else 1

    def one_group(group: Array, result: Array) -> Array:
        def write(result: Array, start: Array, is_member: Array) -> Array:
            new = _dot(product, _window(rows, start, is_member), w[group], 1, contracted)
            if bias is not None:
                new += bias[group][None].astype(new.dtype)
            old = _window(result, start, is_member)
            merged = jnp.where(is_member, new.astype(product.dtype), old)
            return lax.dynamic_update_slice_in_dim(result, merged, start, 0)

        return _fold_windows(write, result, bounds, group, len(rows), window)

    zeros = jnp.zeros_like(rows, product.dtype, (len(rows), w.shape[2 - contracted]))
    return lax.fori_loop(0, len(w), one_group, zeros)


def _fold_windows(
    step: Callable[[Array, Array, Array], Array],
    initial: Array,
    bounds: Array,
    group: Array,
    num_rows: int,
    length: int,
) -> Array:
    """Folds `step(state, first row, which rows count)` over windows that cover the group once."""
    end = bounds[group + 1]

    def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        row, state = carry
        start = jnp.minimum(row, num_rows - length)
        members = start + jnp.arange(length, dtype=jnp.int32)[:, None]
        return start + length, step(state, start, (row <= members) & (members < end))

    return lax.while_loop(lambda carry: carry[0] < end, advance, (bounds[group], initial))[1]


def _window(x: Array, start: Array, is_member: Array) -> Array:
    return lax.dynamic_slice_in_dim(x, start, len(is_member))


def _dot(product: Product, a: Array, b: Array, a_dim: int, b_dim: int) -> Array:
    common, dims = dtypes.holding(a.dtype, b.dtype), (((a_dim,), (b_dim,)), ((), ()))
    wide = dtypes.of_sums(common, product.dtype)
    return lax.dot_general(a.astype(common), b.astype(common), dims, preferred_element_type=wide)
