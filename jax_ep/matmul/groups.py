"""Which rows are in which group, and the two linear maps between groups and rows."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_ep.matmul import dtypes
from jax_ep.ops.axes import gather, whole


def find_bounds(group_sizes: Array, num_rows: int) -> Array:
    """The first row of each group and of the tail: ascending, and at most `num_rows`."""
    (sizes,) = gather([group_sizes])
    sizes = jnp.clip(sizes, 0, min(num_rows, jnp.iinfo(sizes.dtype).max)).astype(jnp.int32)
    sizes = jnp.pad(sizes, (1, 0))
    if len(sizes) * num_rows >= 2**31:
        return lax.associative_scan(lambda a, b: a + jnp.minimum(b, num_rows - a), sizes)
    return jnp.minimum(jnp.cumsum(sizes, dtype=jnp.int32), num_rows)


def of_rows(bounds: Array, num_rows: int) -> Array:
    """Each row's group. The tail counts as one more."""
    rows = jnp.arange(num_rows, dtype=jnp.int32)
    return (bounds[None, 1:] <= rows[:, None]).sum(1, dtype=jnp.int32)


def spread(values: Array, bounds: Array, num_rows: int) -> Array:
    """[G, F] to [M, F]: each row gets its group's values, and the tail zeros."""
    return values.at[of_rows(bounds, num_rows)].get(mode="fill", fill_value=0, out_sharding=whole())


def total(rows: Array, bounds: Array, dtype: DTypeLike) -> Array:
    """[M, F] to [G, F]: the sum of each group's rows, in at least float32 and in a fixed order.

    A scatter's order is not fixed on a GPU, and a product with a mask would carry NaNs between
    groups. So a group is the whole blocks of rows inside it, plus a part of a block at either end.
    """
    wide, length = dtypes.of_sums(rows.dtype, dtype), math.isqrt(len(rows))

    def add(values: Array, starts: Array, ends: Array, numbers: Array) -> Array:
        is_member = (starts <= numbers) & (numbers < ends)
        return jnp.where(is_member[..., None], values.astype(wide), 0).sum(1)

    def add_few(starts: Array, ends: Array) -> Array:
        numbers = starts + jnp.arange(length, dtype=jnp.int32)[None]
        return add(jnp.take(rows, numbers, axis=0, mode="clip"), starts, ends, numbers)

    starts, ends = bounds[:-1, None], bounds[1:, None]
    inner_starts = starts + jnp.minimum(-starts % length, ends - starts)
    inner_ends = jnp.maximum(ends - ends % length, inner_starts)
    count = len(rows) // length
    blocks = rows[: count * length].reshape(1, count, length, -1).astype(wide).sum(2)
    inner = add(blocks, inner_starts, inner_ends, jnp.arange(count, dtype=jnp.int32)[None] * length)
    return (add_few(starts, inner_starts) + inner + add_few(inner_ends, ends)).astype(dtype)
