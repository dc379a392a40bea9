"""Mesh axes: checking the caller's names, and binding a primitive under the caller's mesh."""

import functools
import math
from collections.abc import Hashable, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import PartitionSpec, get_abstract_mesh
from jax.typing import DTypeLike

from jax_ep import _compat
from jax_ep.backends.interface import Layout

Axes = tuple[Hashable, ...]


def as_axes(keyword: str, value: Any) -> Axes:
    if isinstance(value, Set):
        raise TypeError(f"{keyword} must be a name or a tuple, whose order matters; got {value!r}")
    names = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(set(names)) < len(names):
        raise ValueError(f"{keyword} must name distinct mesh axes; got {value!r}")
    return names


def expert_axes(axis_name: Any) -> Axes:
    """Raises unless the names are mesh axes, and an enclosing `shard_map` has all or none."""
    mesh, names = get_abstract_mesh(), as_axes("axis_name", axis_name)
    if not names:
        raise ValueError(f"axis_name must name one or more mesh axes; got {axis_name!r}")
    for name in names:
        if name not in mesh.axis_names:
            hint = (
                "call this inside jax.shard_map, or under jax.set_mesh"
                if mesh.empty
                else f"use one of {mesh.axis_names!r}"
            )
            raise ValueError(f"axis_name {name!r} is not an axis of the current mesh; {hint}")
    if len({name in mesh.manual_axes for name in names}) > 1:
        raise ValueError(
            f"the enclosing shard_map is over only some of axis_name={names!r}; give it all or none"
        )
    return names


def count_devices(names: Sequence[Hashable]) -> int:
    return math.prod(get_abstract_mesh().shape[name] for name in names)


def are_all_manual() -> bool:
    """Whether the compiler has no axis to partition over, and so adds no collectives."""
    mesh = get_abstract_mesh()
    return count_devices(mesh.manual_axes) == mesh.size


def vary(names: frozenset[Hashable], x: Array) -> Array:
    return lax.pcast(x, tuple(names - _compat.varying_axes(x)), to="varying")


def allocate_like(
    x: Array, dtype: DTypeLike | None = None, shape: tuple[int, ...] | None = None
) -> Array:
    """`jnp.zeros_like` without the pass over memory, so it holds anything. Auto axes repeat it."""
    sharding = jax.typeof(x).sharding
    sharding = sharding.update(spec=PartitionSpec()) if shape else sharding
    empty = lax.empty(shape or x.shape, dtype or x.dtype, out_sharding=sharding)
    return vary(_compat.varying_axes(x), empty)


def declare_equal(names: Axes, x: Array) -> Array:
    """For integers that are equal along `names`: changes their type, and sends nothing."""
    varying = _compat.varying_axes(x).intersection(names)
    return _declare_equal_p.bind(x, names=varying) if varying else x


def _equal_type(x: Any, *, names: frozenset[Hashable]) -> Any:
    return x.update(manual_axis_type=x.mat.update(varying=x.mat.varying - names))


_declare_equal_p = Primitive("jax_ep_declare_equal")
_declare_equal_p.def_abstract_eval(_equal_type)
batching.defvectorized(_declare_equal_p)
_compat.register_lowering(_declare_equal_p, lambda ctx, x, names: [x], platform=None)


def gather(arrays: Sequence[Array]) -> Sequence[Array]:
    """Replicates along Explicit axes. See `selection._on_one_device`."""
    return jax.reshard(arrays, PartitionSpec()) if get_abstract_mesh().explicit_axes else arrays


def whole() -> PartitionSpec | None:
    """The `out_sharding` for indexing gathered arrays, which `vmap` over an Explicit axis needs."""
    return PartitionSpec() if get_abstract_mesh().explicit_axes else None


def align(operands: Sequence[Array], names: Axes = ()) -> list[Array]:
    """Gathers them, and makes all vary over the same axes, `names` among them."""
    wanted = frozenset(names).union(*map(_compat.varying_axes, operands))
    return [vary(wanted, x) for x in gather(operands)]


def bind(primitive: Primitive, *operands: Any, layout: Layout, **flags: Any) -> Sequence[Array]:
    """Binds with all operands varying over the same axes, the expert axes among them."""
    varying = align(operands, layout.axis_names)
    if len(operands[0]) == 0:
        # No rank has a token. Results that ignore the operands let JAX drop them, which matters
        # because Shardy, XLA's partitioner, can fail on a shard_map with empty inputs.
        types = jax.eval_shape(functools.partial(primitive.bind, layout=layout, **flags), *varying)
        return [jnp.zeros_like(varying[0], x.dtype, x.shape) for x in types]
    with jax.named_scope(primitive.name):
        return primitive.bind(*varying, layout=layout, **flags)
