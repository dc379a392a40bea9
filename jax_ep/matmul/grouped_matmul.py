"""`grouped_matmul`: its arguments, and how it is spread over a mesh."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import get_abstract_mesh
from jax.typing import ArrayLike

from jax_ep.matmul import primitives
from jax_ep.ops import splits
from jax_ep.ops.arguments import as_array, as_flag
from jax_ep.ops.axes import Axes, as_axes, count_devices, gather


def grouped_matmul(
    rows: ArrayLike,
    w: ArrayLike,
    group_sizes: ArrayLike,
    *,
    axis_name: Hashable | None = None,
    zero_tail: bool = True,
) -> Array:
    """Multiplies each group of consecutive rows by its own matrix, as `lax.ragged_dot` does.

    Args:
        rows: [M, H]. Rows past `sum(group_sizes)` may hold anything, and give zeros.
        w: [G, H, F], a matrix for each group.
        group_sizes: [G] integers. A negative size counts as 0, and groups stop at row M.
        axis_name: outside `shard_map`, the mesh axis or tuple of axes over which all three are
            split on their first dimension. Each shard of `rows` then has its own groups and tail,
            as `dispatch` returns them. Axes of an enclosing `shard_map` are split already.
        zero_tail: False leaves the tail unspecified, in the result and in the gradient of `rows`,
            which saves writing it.

    Returns:
        [M, F], in whichever dtype of `rows` and `w` has the wider range.
    """
    rows, w = as_array("rows", rows), as_array("w", w)
    group_sizes = as_array("group_sizes", group_sizes)
    _check_arrays(rows, w, group_sizes)
    axes = _axes_to_split(axis_name)
    _check_split(rows, w, axes)
    return _multiply(rows, w, group_sizes, axes, as_flag("zero_tail", zero_tail))


def _check_arrays(rows: Array, w: Array, group_sizes: Array) -> None:
    if rows.ndim != 2:
        raise ValueError(f"rows must have shape [rows, hidden]; got {rows.shape}")
    if w.ndim != 3 or w.shape[1] != rows.shape[1]:
        raise ValueError(
            f"w must have shape [groups, {rows.shape[1]}, features], to match rows of shape "
            f"{rows.shape}; got {w.shape}"
        )
    if group_sizes.shape != w.shape[:1]:
        raise ValueError(
            f"group_sizes must have shape [{len(w)}], a size for each matrix of w; got "
            f"{group_sizes.shape}. Inside shard_map, w holds this rank's experts only."
        )
    for name, x in {"rows": rows, "w": w}.items():
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"{name} must have a floating-point dtype; got {x.dtype}")
    if not jnp.issubdtype(group_sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must have an integer dtype; got {group_sizes.dtype}")


def _axes_to_split(axis_name: Hashable | None) -> Axes:
    mesh, names = get_abstract_mesh(), () if axis_name is None else as_axes("axis_name", axis_name)
    for name in names:
        if name not in mesh.axis_names:
            hint = "set one with jax.set_mesh" if mesh.empty else f"use one of {mesh.axis_names!r}"
            raise ValueError(f"axis_name {name!r} is not an axis of the current mesh; {hint}")
    return splits.without(names, mesh.manual_axes)


def _check_split(rows: Array, w: Array, axes: Axes) -> None:
    sharded_over = splits.typed_axes(rows)[0]
    if sharded_over and sharded_over != axes:
        raise ValueError(
            f"rows is sharded over {sharded_over!r} on its first dimension. If each shard has its "
            f"own groups, as after dispatch, pass axis_name={sharded_over!r}. Otherwise replicate "
            "that dimension with jax.reshard."
        )
    num_shards = count_devices(axes)
    for name, x in {"rows": rows, "w": w}.items():
        if len(x) % num_shards:
            raise ValueError(
                f"the first dimension of {name} must be a multiple of the {num_shards} shards of "
                f"axis_name {axes!r}; got {x.shape}"
            )


@functools.partial(jax.jit, static_argnames=("axes", "zero_tail"))
def _multiply(rows: Array, w: Array, group_sizes: Array, axes: Axes, zero_tail: bool) -> Array:
    """Runs on each shard of `axes`, and of the Explicit axes that split the matrices."""
    _, hidden, features = splits.typed_axes(w)
    hidden = splits.without(hidden, axes) if hidden == splits.typed_axes(rows)[1] else ()
    features = splits.without(features, axes)
    if not axes + hidden + features:
        return _multiply_shard(rows, w, group_sizes, (), zero_tail)
    specs = splits.spec(axes, hidden), splits.spec(axes, hidden, features), splits.spec(axes)
    return splits.shard_map(
        functools.partial(_multiply_shard, summed_over=hidden, zero_tail=zero_tail),
        wants_check=True,
        in_specs=specs,
        out_specs=splits.spec(axes, features),
        axis_names={*axes, *hidden, *features},
    )(*map(splits.reshard, (rows, w, group_sizes), specs))


def _multiply_shard(
    rows: Array, w: Array, group_sizes: Array, summed_over: Axes, zero_tail: bool
) -> Array:
    dtype = max(rows.dtype, w.dtype, key=lambda t: (jnp.finfo(t).maxexp, jnp.finfo(t).nmant))
    bounds = _group_bounds(group_sizes, len(rows))
    result = primitives.multiply(rows.astype(dtype), w.astype(dtype), bounds, zero_tail=zero_tail)
    return lax.psum(result, summed_over) if summed_over else result


def _group_bounds(group_sizes: Array, num_rows: int) -> Array:
    """The first row of each group and of the tail: ascending, and at most `num_rows`."""
    (sizes,) = gather([group_sizes])
    sizes = jnp.clip(sizes, 0, min(num_rows, jnp.iinfo(sizes.dtype).max)).astype(jnp.int32)
    sizes = jnp.pad(sizes, (1, 0))
    if len(sizes) * num_rows >= 2**31:
        return lax.associative_scan(lambda a, b: a + jnp.minimum(b, num_rows - a), sizes)
    return jnp.minimum(jnp.cumsum(sizes, dtype=jnp.int32), num_rows)
