"""Global arrays: which mesh axes split them, and how to run one rank's code on each part."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec, get_abstract_mesh

from jax_ep import _compat
from jax_ep.ops.axes import Axes, as_axes, count_devices

Columns = tuple[Axes, ...]  # For each dimension but the first.


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes that split a plan's global arrays.

    Attributes:
        tokens: Those of the first dimension of tokens, ids and weights.
        rows: The same with the expert axes last, for rows and per-expert arrays, so that each
            group's experts come in order.
        hidden: Those that the caller named for the last dimension.
    """

    tokens: Axes
    rows: Axes
    hidden: Axes

    @classmethod
    def of(cls, experts: Axes, leading: Axes, hidden: Axes) -> "Split":
        tokens = leading + without(experts, leading)
        if without(hidden, tokens) != hidden:
            raise ValueError(f"hidden_axes={hidden!r} overlaps the tokens' axes, {tokens!r}")
        return cls(tokens, without(leading, experts) + experts, hidden)

    @property
    def num_parts(self) -> int:
        return count_devices(self.tokens)

    def columns(self, x: Array) -> Columns:
        """Columns travel independently, so they stay on the devices that have them."""
        found = [without(names, self.tokens + self.hidden) for names in typed_axes(x)[1:]]
        if found and x.shape[-1] % count_devices(found[-1] + self.hidden) == 0:
            found[-1] += self.hidden
        return tuple(found)


def choose(experts: Axes, tokens: Array, token_axes: Any, hidden_axes: Any) -> Split | None:
    """`arrange`, for tokens that must divide among the devices."""
    split = arrange(experts, typed_axes(tokens)[0], token_axes, hidden_axes)
    if split and len(tokens) % split.num_parts != 0:
        raise ValueError(
            f"expert_ids has {len(tokens)} tokens, which is not a multiple of the "
            f"{split.num_parts} devices on {split.tokens!r}; pad it with tokens routed to -1"
        )
    return split


def arrange(experts: Axes, typed: Axes, token_axes: Any, hidden_axes: Any) -> Split | None:
    """Returns None inside a `shard_map` over the expert axes, where arrays are one rank's."""
    given = free_axes("token_axes", token_axes)
    hidden = free_axes("hidden_axes", hidden_axes)
    if experts[0] not in get_abstract_mesh().manual_axes:
        return Split.of(experts, typed if token_axes is None else given, hidden)
    if given or hidden:
        raise ValueError(
            "token_axes and hidden_axes describe global arrays; leave them out inside a "
            "shard_map over axis_name, and split the arrays with its in_specs"
        )
    return None


def most_split(arrays: Sequence[Array], num_leading: int = 1) -> Array:
    """The array whose tokens the others should follow."""

    def fineness(x: Array) -> tuple[int, int]:
        names = sum(typed_axes(x)[:num_leading], ())
        return count_devices(names), len(names)

    return max(arrays, key=fineness)


def free_axes(keyword: str, value: Any) -> Axes:
    mesh, names = get_abstract_mesh(), () if value is None else as_axes(keyword, value)
    for name in names:
        if name not in mesh.axis_names:
            raise ValueError(f"{keyword} must name axes among {mesh.axis_names!r}; got {value!r}")
    return without(names, mesh.manual_axes)


def without(names: Axes, others: Sequence[Any]) -> Axes:
    return tuple(name for name in names if name not in others)


def typed_axes(x: Array) -> Columns:
    """The Explicit axes of each dimension."""
    return axes_of(jax.typeof(x).sharding.spec)


def axes_of(dims: PartitionSpec) -> Columns:
    return tuple(() if names is None else as_axes("spec", names) for names in dims.partitions)


def spec(*dims: Axes) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in dims))


def reshard(x: Array, wanted: PartitionSpec) -> Array:
    """Along Explicit axes. `shard_map` does the same along Auto axes by itself."""
    dims = [without(names, get_abstract_mesh().auto_axes) for names in axes_of(wanted)]
    dims += [()] * (x.ndim - len(dims))
    return x if tuple(dims) == typed_axes(x) else jax.reshard(x, spec(*dims))


def shard_map(
    function: Callable[..., Any], *, wants_check: bool, **options: Any
) -> Callable[..., Any]:
    """`jax.shard_map`. Inside another, `check_vma` is that one's, whatever `wants_check` says."""
    if not get_abstract_mesh().manual_axes:
        return jax.shard_map(function, check_vma=wants_check, **options)
    if checks := _compat.checks_varying_axes():
        # JAX would split this one's residuals over the outer axes again, and fail to compile.
        function = jax.checkpoint(function, prevent_cse=False)
    return jax.shard_map(function, check_vma=checks, **options)


def per_rank(
    function: Callable[..., Any],
    arrays: tuple[Any, ...],
    in_specs: tuple[Any, ...],
    out_specs: Any,
    **static: Any,
) -> Any:
    """Runs `function(*parts, **static)` on every device. Eager calls compile only once.

    `in_specs` has a spec for each array, and not only for each argument.
    """
    specs, structure = jax.tree.flatten((in_specs, out_specs))
    if not any(any(dims.partitions) for dims in specs):
        return function(*arrays, **static)
    return _per_rank(function, tuple(static.items()), tuple(specs), structure, arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _per_rank(
    function: Callable[..., Any], static: Any, specs: Any, structure: Any, arrays: Any
) -> Any:
    in_specs, out_specs = jax.tree.unflatten(structure, specs)
    bound = functools.partial(function, **dict(static))
    # Unchecked, the backward pass would sum over every axis along which an operand is repeated.
    mapped = shard_map(bound, wants_check=True, in_specs=in_specs, out_specs=out_specs)
    return mapped(*jax.tree.map(reshard, arrays, in_specs))
