"""The grouped products as loops of ordinary matmuls, for any device and dtype.

Each step takes a window of rows from one group, so the work follows the rows that are in groups.
Rows of the window that are not the group's are selected away: a product with zero would keep NaNs.
Of a scaled factor, only one window or one group's matrix is dequantised at a time.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec, get_abstract_mesh

from jax_ep.backends.interface import FP8_GROUP
from jax_ep.matmul import dtypes
from jax_ep.matmul.product import Product
from jax_ep.matmul.quantized import Factor, Quantized, values_of

MIN_SUM_WINDOW, MAX_SUM_WINDOW = 8, 512


def multiply(product: Product, *operands: Array, window: int) -> Array:
    """`window` must not follow the number of rows, since a matmul's shape orders its sums."""
    first, second, bounds, *bias = product.unpack(operands)
    shape = product.shape(*operands[:3])
    if product.name == "weights":
        return _sum_rows(product, first, second, bounds, shape)
    rows, w = (first, second) if product.name == "outputs" else (second, first)
    padding = (0, max(window - shape[0], 0)), (0, 0)
    padded = jax.tree.map(lambda x: jnp.pad(x, padding), rows)
    return _map_rows(product, padded, w, bounds, bias, window, shape[1])[: shape[0]]


def _sum_rows(
    product: Product, left: Factor, right: Factor, bounds: Array, shape: tuple[int, ...]
) -> Array:
    num_rows = len(values_of(left))
    half_share = num_rows // shape[0] // 2
    window = min(max(half_share // MIN_SUM_WINDOW, 1) * MIN_SUM_WINDOW, MAX_SUM_WINDOW, num_rows)
    wide = dtypes.of_sums(values_of(left).dtype, values_of(right).dtype, product.dtype)

    def add(total: Array, start: Array, is_member: Array) -> Array:
        a, b = (jnp.where(is_member, _take(x, start, window), 0) for x in (left, right))
        return total + _dot(product, a, b, 0, 0)

    def one_group(group: Array) -> Array:
        zeros = jnp.zeros_like(bounds, wide, shape[1:])
        return _fold_windows(add, zeros, bounds, group, num_rows, window).astype(product.dtype)

    return lax.map(one_group, jnp.arange(shape[0]))


def _map_rows(
    product: Product,
    rows: Factor,
    w: Factor,
    bounds: Array,
    bias: Sequence[Array],
    window: int,
    width: int,
) -> Array:
    """It goes from row to row, and so never reads the matrix of an empty group."""
    num_rows, contracted = len(values_of(rows)), 0 if product.name == "outputs" else 1

    def one_group(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        group = jnp.sum(bounds[1:] <= carry[0], dtype=jnp.int32)
        matrix = _take(w, group, 1)[0]

        def write(result: Array, start: Array, is_member: Array) -> Array:
            new = _dot(product, _take(rows, start, window), matrix, 1, contracted)
            if bias:
                new += _take(bias[0], group, 1).astype(new.dtype)
            merged = jnp.where(is_member, new.astype(product.dtype), _take(result, start, window))
            return lax.dynamic_update_slice_in_dim(result, merged, start, 0)

        return bounds[group + 1], _fold_windows(write, carry[1], bounds, group, num_rows, window)

    zeros = jnp.zeros_like(bounds, product.dtype, (num_rows, width))
    return lax.while_loop(lambda carry: carry[0] < bounds[-1], one_group, (bounds[0], zeros))[1]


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


def _take(x: Factor, start: Array, length: int) -> Array:
    if isinstance(x, Quantized):
        # Otherwise XLA's CPU backend would widen all the values, before the loop.
        values, start = lax.optimization_barrier((x.values, start))
        return _dequantize(_take(values, start, length), _take(x.scales, start, length))
    return lax.dynamic_slice_in_dim(x, start, length)


def _dequantize(values: Array, scales: Array) -> Array:
    """Looks the scales up. `fp8.scale` reshapes and slices them, which could deadlock in a loop.

    Where an Auto axis cuts blocks, XLA does that with permutations. Those wait for every device,
    and each rank takes its own number of turns.
    """
    if get_abstract_mesh().auto_axes:  # XLA's partitioner can abort on a look-up in split scales.
        scales = lax.with_sharding_constraint(scales, PartitionSpec())
    for axis in -1, -2:
        if scales.shape[axis] != values.shape[axis]:
            blocks = lax.iota(jnp.int32, values.shape[axis]) // FP8_GROUP
            scales = jnp.take(scales, blocks, axis, mode="clip")
    return values.astype(jnp.float32) * scales


def _dot(product: Product, a: Array, b: Array, a_dim: int, b_dim: int) -> Array:
    common, dims = dtypes.holding(a.dtype, b.dtype), (((a_dim,), (b_dim,)), ((), ()))
    wide = dtypes.of_sums(common, product.dtype)
    # A dequantised factor is in float32, which some devices would round by default.
    precision = lax.Precision.HIGHEST if any(product.scaled) else None
    return lax.dot_general(a.astype(common), b.astype(common), dims, precision, wide)
