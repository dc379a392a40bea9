"""`plan`: decides which row of which rank each (token, k) pair gets."""

import dataclasses
import math
from collections.abc import Hashable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import get_abstract_mesh
from jax.typing import ArrayLike

from jax_ep import _compat
from jax_ep.backends.interface import BACKENDS, Layout, RoutingTables
from jax_ep.ops import axes, splits
from jax_ep.ops.arguments import as_array, as_integer, as_real
from jax_ep.ops.primitives import plan_p
from jax_ep.ops.splits import Split

CHECKPOINT_NAME = "jax_ep_plan"
_INT32_MAX = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """One rank's routing: a pytree that serves any number of calls, in any order.

    To return a field from `shard_map`, give it a leading axis: `plan.num_dropped[None]` with
    `out_specs=P("ep")` is an array [R]. For a whole plan, use
    `jax.tree.map(lambda a: a[None], plan)` on the way out, and `a[0]` on the way back in.

    A plan of global arrays holds all ranks' sizes and counts, end to end, and the totals of their
    two counters. A plan works only on the side of `shard_map` on which it was made, and on a mesh
    whose axes have the sizes that they had then.

    Attributes:
        group_sizes: int32 [E / R]. Rows per local expert, padding included. Their sum is at most
            `capacity`, and the rows past it are called the tail.
        expert_counts: int32 [E / R]. Real rows kept per local expert.
        num_dropped: int32 scalar. Rows that this rank had no room for.
        num_invalid: int32 scalar. This rank's ids that are neither -1 nor in [0, E), or whose
            expert is on a lost rank.
        capacity: A Python int. The number of rows that `dispatch` returns on each rank.
    """

    _owners: Array
    _entry_rows: Array
    group_sizes: Array
    expert_counts: Array
    num_dropped: Array
    num_invalid: Array
    _layout: Layout = dataclasses.field(metadata={"static": True})
    _split: Split | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def capacity(self) -> int:
        """The number of rows that `dispatch` returns on each rank."""
        return self._layout.capacity


def plan(
    expert_ids: ArrayLike,
    *,
    num_experts: int,
    axis_name: Hashable | tuple[Hashable, ...],
    capacity: int | None = None,
    capacity_factor: float | None = None,
    alignment: int = 1,
    backend: str = "auto",
    token_axes: Hashable | tuple[Hashable, ...] | None = None,
    hidden_axes: Hashable | tuple[Hashable, ...] | None = None,
) -> Plan:
    """Plans the exchange of one layer's tokens.

    Inside a `shard_map` over `axis_name`, arrays are one rank's. Elsewhere they are global, and
    split over the mesh of `jax.set_mesh`. `help(jax_ep.ops)` has the rules that all calls share.

    A rank's rows are ordered by (expert, source rank, token, k). Rows whose position would be
    `capacity` or more are dropped, and add exactly zero to every value and gradient.

    Args:
        expert_ids: [T, K], of any integer dtype. -1 routes nowhere. So does any other id outside
            [0, E), which is counted in `num_invalid`. An expert that one token names twice gets
            two rows.
        num_experts: E, a multiple of R. Rank r, which is `lax.axis_index(axis_name)`, owns experts
            `r * E / R` to `(r + 1) * E / R - 1`.
        axis_name: The mesh axis, or tuple of axes, over which the experts are spread, in any device
            order. The mesh's other axes form independent groups.
        capacity: Rows per rank, rounded up to `alignment`. The default is the worst case,
            `R * T * K` plus padding, so that nothing is dropped.
        capacity_factor: Instead of `capacity`: `ceil(factor * T * K)` rows, plus `alignment - 1`
            for each local expert.
        alignment: Each expert's rows are padded at their end, with zeros, to a multiple of this. An
            empty group stays empty.
        backend: `"cuda"` for our kernels, `"xla"` for plain collectives, or `"auto"`.
        token_axes: For global arrays, the mesh axes that split the first dimension of `x`,
            `expert_ids`, `weights` and the result. `axis_name` is appended if it is missing. The
            default is the Explicit axes of `expert_ids`, or of `x` if the call has it and it is
            split further.
        hidden_axes: For global arrays, the mesh axes that split the last dimension of tokens and
            rows, in each array where they divide it. Explicit axes on any dimension but the first
            stay where they are without being named.

    Returns:
        A `Plan`.
    """
    experts, ids = axes.expert_axes(axis_name), as_ids(expert_ids)
    split = splits.choose(experts, ids, token_axes, hidden_axes)
    layout = lay_out(
        ids, experts, split, num_experts, alignment, backend, capacity, capacity_factor
    )
    return plan_all_ranks(ids, layout, split) if split else plan_one_rank(ids, layout)


def plan_one_rank(ids: Array, layout: Layout, split: Split | None = None) -> Plan:
    return assemble(name_for_checkpoints(axes.bind(plan_p, ids, layout=layout)), layout, split)


def name_for_checkpoints(arrays: Any) -> Any:
    return jax.tree.map(lambda x: checkpoint_name(x, CHECKPOINT_NAME), arrays)


def plan_all_ranks(ids: Array, layout: Layout, split: Split) -> Plan:
    in_specs = (splits.spec(split.tokens),)
    out_specs = plan_specs(layout, split)
    return splits.per_rank(_plan_part, (ids,), in_specs, out_specs, layout=layout, split=split)


def _plan_part(ids: Array, *, layout: Layout, split: Split) -> Plan:
    return as_part(plan_one_rank(ids, layout), split)


def as_part(plan: Plan, split: Split) -> Plan:
    """One rank's plan, as its part of a global one. JAX drops the sums if nobody reads them."""
    dropped, invalid = lax.psum((plan.num_dropped, plan.num_invalid), split.tokens)
    return dataclasses.replace(plan, num_dropped=dropped, num_invalid=invalid, _split=split)


def table_specs(split: Split) -> RoutingTables:
    return RoutingTables(*map(splits.spec, [split.tokens, split.rows, split.rows, split.rows]))


def plan_specs(layout: Layout, split: Split) -> Plan:
    return assemble([*table_specs(split), splits.spec(), splits.spec()], layout, split)


def assemble(results: Any, layout: Layout, split: Split | None = None) -> Plan:
    owners, entry_rows, sizes, counts, num_dropped, num_invalid = results
    return Plan(owners, entry_rows, sizes, counts, num_dropped, num_invalid, layout, split)


def unpack(plan: Plan) -> tuple[RoutingTables, Layout, Split | None]:
    """Raises unless `plan` suits the mesh that is in force."""
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be the result of jax_ep.plan; got {type(plan).__name__}")
    layout, split = plan._layout, plan._split
    _check_mesh(layout, split)
    tables = RoutingTables(plan._owners, plan._entry_rows, plan.group_sizes, plan.expert_counts)
    num_parts = split.num_parts if split else 1
    num_tokens, top_k = (0, 0, *tables.owners.shape)[-2:]
    per_rank = (num_parts * layout.num_ranks, num_tokens // num_parts, top_k)
    per_expert = (num_parts * layout.num_local_experts,)
    shapes = [(num_tokens, top_k), per_rank, per_expert, per_expert]
    if [(table.shape, table.dtype) for table in tables] != [(s, jnp.int32) for s in shapes]:
        raise ValueError(
            "plan's arrays have been stacked, sliced or cast since jax_ep.plan returned them; "
            "use vmap or scan over a stack of plans"
        )
    return tables, layout, split


def _check_mesh(layout: Layout, split: Split | None) -> None:
    mesh, experts = get_abstract_mesh(), axes.expert_axes(layout.axis_names)
    if (num_ranks := axes.count_devices(experts)) != layout.num_ranks:
        raise ValueError(f"plan was made for {layout.num_ranks} ranks, not {num_ranks}; plan again")
    if split is None and experts[0] not in mesh.manual_axes:
        raise ValueError(
            "plan was made inside shard_map, for one rank; call this inside jax.shard_map too, "
            "or plan outside it"
        )
    for name in split.tokens + split.hidden if split else ():
        if name not in mesh.auto_axes + mesh.explicit_axes:
            raise ValueError(
                f"plan was made for global arrays that are split over {name!r}; call this under "
                "the same mesh and outside shard_map, or plan again here"
            )
    for name, size in layout.axis_sizes:
        if mesh.shape.get(name, size) != size:
            raise ValueError(
                f"plan was made on a mesh with {size} devices on {name!r}, and this one has "
                f"{mesh.shape[name]}; plan again"
            )


def lay_out(
    ids: Array,
    experts: axes.Axes,
    split: Split | None,
    num_experts: Any,
    alignment: Any,
    backend: Any,
    capacity: Any = None,
    capacity_factor: Any = None,
    *,
    num_entries: int | None = None,
) -> Layout:
    """Checks the rest of `plan`'s arguments. `num_entries` is a rank's, if `ids` need padding."""
    num_ranks = axes.count_devices(experts)
    num_experts = as_num_experts(num_experts, experts)
    alignment = as_integer("alignment", alignment, least=1)
    if num_entries is None:
        num_entries = ids.size // (split.num_parts if split else 1)
    layout = Layout(experts, num_ranks, num_experts, 0, alignment, as_backend(backend))
    worst_case = choose_capacity(layout, num_entries, None, None)
    capacity = choose_capacity(layout, num_entries, capacity, capacity_factor)
    if (largest := max(worst_case + alignment, capacity, num_experts)) >= _INT32_MAX:
        raise ValueError(
            f"rows and experts are numbered in int32, and this plan could need {largest}; use "
            "fewer tokens per call, or a smaller capacity, alignment or num_experts"
        )
    mesh = get_abstract_mesh()
    differing = _compat.varying_axes(ids) if _compat.checks_varying_axes() else mesh.manual_axes
    names = {*experts, *differing, *(split.tokens if split else ())}
    sizes = tuple(item for item in mesh.shape.items() if item[0] in names)
    return dataclasses.replace(layout, capacity=capacity, axis_sizes=sizes)


def as_num_experts(value: Any, experts: axes.Axes) -> int:
    """They must divide among the ranks on these axes."""
    num_experts, num_ranks = as_integer("num_experts", value, least=1), axes.count_devices(experts)
    if num_experts % num_ranks != 0:
        raise ValueError(
            f"num_experts={num_experts} is not a multiple of the {num_ranks} ranks on axis "
            f"{experts!r}; pad it to {_round_up(num_experts, num_ranks)} or use fewer ranks. The "
            "layers also take slots, from place_experts"
        )
    return num_experts


def as_backend(backend: Any) -> str:
    name = backend.strip().lower() if isinstance(backend, str) else backend
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}; got {backend!r}")
    return name


def as_ids(expert_ids: Any, *, any_leading: bool = False) -> Array:
    if isinstance(expert_ids, np.ndarray) and expert_ids.dtype.kind in "iu":
        expert_ids = narrow_ids(expert_ids)  # Before JAX wraps 64-bit values around.
    ids = as_array("expert_ids", expert_ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"expert_ids must have an integer dtype; got {ids.dtype}")
    if any_leading and (ids.ndim < 2 or ids.shape[-1] == 0):
        raise ValueError(
            f"expert_ids must have shape [tokens, ..., top_k] with top_k >= 1; got {ids.shape}. "
            "Use expert_ids[..., None] for top-1"
        )
    if not any_leading and (ids.ndim != 2 or ids.shape[1] == 0):
        raise ValueError(
            f"expert_ids must have shape [tokens, top_k] with top_k >= 1; got {ids.shape}. "
            "Flatten batch dimensions, and use expert_ids[:, None] for top-1"
        )
    return narrow_ids(ids)


def narrow_ids(ids: Any) -> Any:
    """Converts to int32 such that no invalid id becomes a valid one, or -1."""
    limits = jnp.iinfo(ids.dtype)
    if limits.max > _INT32_MAX:
        ids = ids.clip(max(limits.min, -2), _INT32_MAX)
    return ids.astype(np.int32)


def choose_capacity(layout: Layout, num_entries: int, capacity: Any, factor: Any) -> int:
    """For a rank with so many entries. By default, the worst case."""
    if capacity is not None and factor is not None:
        raise ValueError("give capacity or capacity_factor, not both")
    if capacity is not None:
        return _round_up(as_integer("capacity", capacity, least=0), layout.alignment)
    times = layout.num_ranks if factor is None else _as_fraction(factor)
    return _round_up(math.ceil(times * num_entries) + layout.most_padding, layout.alignment)


def _as_fraction(factor: Any) -> Fraction:
    if isinstance(factor, np.ndarray) and factor.ndim == 0:
        factor = factor[()]
    if not 0 < as_real("capacity_factor", factor) < math.inf:
        raise ValueError(f"capacity_factor must be positive and finite; got {factor}")
    # As the fraction that was meant: in floating point, 1.1 * 100 rounds up to 111.
    exact = Fraction(str(factor))
    return exact.limit_denominator(10**12) or exact


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
