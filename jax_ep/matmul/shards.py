"""Global arrays whose shards each have their own groups and tail."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec, get_abstract_mesh

from jax_ep import _compat
from jax_ep.ops import splits
from jax_ep.ops.axes import Axes, as_axes, count_devices


def axes_to_split(axis_name: Hashable | None, name: str, x: Array) -> Axes:
    """Those of `axis_name` that are not manual. The type of `x` must show no other split."""
    mesh, names = get_abstract_mesh(), () if axis_name is None else as_axes("axis_name", axis_name)
    for axis in names:
        if axis not in mesh.axis_names:
            hint = "set one with jax.set_mesh" if mesh.empty else f"use one of {mesh.axis_names!r}"
            raise ValueError(f"axis_name {axis!r} is not an axis of the current mesh; {hint}")
    axes, sharded_over = splits.without(names, mesh.manual_axes), splits.typed_axes(x)[0]
    if sharded_over and sharded_over != axes:
        raise ValueError(
            f"{name} is sharded over {sharded_over!r} on its first dimension. If each shard has "
            f"its own groups, as after dispatch, pass axis_name={sharded_over!r}. Otherwise "
            "replicate that dimension with jax.reshard."
        )
    return axes


def check_divides(what: str, length: int, axes: Axes) -> None:
    if length % (num_shards := count_devices(axes)):
        raise ValueError(
            f"{what} must be a multiple of the {num_shards} shards of axis_name {axes!r}; "
            f"got {length}"
        )


def run_on_each(
    function: Callable[..., Any],
    arrays: Sequence[Any],
    in_specs: Sequence[Any],
    out_spec: PartitionSpec,
) -> Any:
    """Makes manual only the axes in the specs, so that the compiler may still use the others.

    `arrays` may hold pytrees, and `in_specs` then has a spec for each leaf.
    """
    specs = jax.tree.leaves(in_specs)
    names = {name for spec in specs for name in jax.tree.leaves(spec.partitions)}
    if not names:
        return function(*arrays)
    # `vmap(spmd_axis_name=...)` adds its axes to the specs, where only manual ones may stand.
    names |= _compat.spmd_axes() & set(get_abstract_mesh().auto_axes)
    return splits.shard_map(
        function, wants_check=True, in_specs=tuple(in_specs), out_specs=out_spec, axis_names=names
    )(*jax.tree.map(splits.reshard, list(arrays), list(in_specs)))
