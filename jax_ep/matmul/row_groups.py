"""`row_groups`: the group of each row."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ep.matmul import groups, shards
from jax_ep.ops import splits
from jax_ep.ops.arguments import as_array, as_integer
from jax_ep.ops.axes import Axes, count_devices


def row_groups(
    group_sizes: ArrayLike, num_rows: int, *, axis_name: Hashable | None = None
) -> Array:
    """Each row's group, as `grouped_matmul` divides the rows.

    For example, sizes of [2, 0, 1] and 5 rows give [0, 0, 2, -1, -1]. Use it to apply an expert's
    own scale or norm. An index of -1 reads the last group, so mask the tail with `jnp.where`.

    Args:
        group_sizes: [G] integers. A negative size counts as 0, and groups stop at the last row.
        num_rows: `len(rows)`, which on global arrays counts the rows of all shards.
        axis_name: Outside `shard_map`, the mesh axis or tuple of axes that split the rows and
            `group_sizes`. Each shard then has its own groups and tail.

    Returns:
        int32 [num_rows]: an index into `group_sizes` as it was passed, or -1 in the tail. So inside
        `shard_map` it counts this rank's experts, and on global arrays all of them.
    """
    sizes, num_rows = (
        as_array("group_sizes", group_sizes),
        as_integer("num_rows", num_rows, least=0),
    )
    if sizes.ndim != 1:
        raise ValueError(f"group_sizes must have shape [groups]; got {sizes.shape}")
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must have an integer dtype; got {sizes.dtype}")
    axes = shards.axes_to_split(axis_name, "group_sizes", sizes)
    shards.check_divides("the length of group_sizes", len(sizes), axes)
    shards.check_divides("num_rows", num_rows, axes)
    if (rows_per_shard := num_rows // count_devices(axes)) >= 2**31:
        raise ValueError(f"num_rows must be less than 2**31 on each shard; got {num_rows}")
    return _row_groups(sizes, rows_per_shard, axes)


@functools.partial(jax.jit, static_argnames=("rows_per_shard", "axes"))
def _row_groups(group_sizes: Array, rows_per_shard: int, axes: Axes) -> Array:
    def one_shard(sizes: Array, first_group: Array) -> Array:
        own = groups.of_rows(groups.find_bounds(sizes, rows_per_shard), rows_per_shard)
        return jnp.where(own < len(sizes), first_group + own, -1)

    num_shards, spec = count_devices(axes), splits.spec(axes)
    first_groups = jnp.arange(num_shards, dtype=jnp.int32) * (len(group_sizes) // num_shards)
    return shards.run_on_each(one_shard, [group_sizes, first_groups], [spec, spec], spec)
