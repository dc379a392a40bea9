"""The calls for decoding, where there are so few tokens that each round between ranks shows."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad
from jax.typing import ArrayLike, DTypeLike

from jax_ep import _compat
from jax_ep.backends.interface import NUM_PLAN_RESULTS, NUM_TABLES, Encoding, Layout, split_operands
from jax_ep.ops import axes, payload, splits
from jax_ep.ops.arguments import as_flag
from jax_ep.ops.combine import sum_at_home
from jax_ep.ops.dispatch import dispatch_tangents, dispatch_transpose, on_all_ranks, send
from jax_ep.ops.payload import choose_encoding
from jax_ep.ops.plan import (
    Plan,
    as_ids,
    as_part,
    assemble,
    lay_out,
    name_for_checkpoints,
    plan_all_ranks,
    plan_specs,
    unpack,
)
from jax_ep.ops.primitives import low_latency_dispatch_p, plan_p
from jax_ep.ops.splits import Split


def low_latency_dispatch(
    x: Any,
    expert_ids: ArrayLike,
    *,
    num_experts: int,
    axis_name: Hashable | tuple[Hashable, ...],
    fp8: bool = False,
    capacity: int | None = None,
    capacity_factor: float | None = None,
    alignment: int = 1,
    backend: str = "auto",
    wire_dtype: DTypeLike | None = None,
    power_of_two_scales: bool = False,
    zero_tail: bool = True,
    token_axes: Hashable | tuple[Hashable, ...] | None = None,
    hidden_axes: Hashable | tuple[Hashable, ...] | None = None,
) -> tuple[Any, Plan]:
    """Does `plan` and then `dispatch`, in one launch and one exchange.

    It takes the keywords of `plan`, `dispatch` and `dispatch_fp8`, and has their gradients. It
    needs room in the workspace for all of its tokens at once. Across NVLink domains it sends to
    each rank directly, which saves a hop and costs more bytes and workspace.

    Args:
        x: As in `dispatch`.
        expert_ids: As in `plan`.
        fp8: Does `dispatch_fp8` instead, and returns its pair as the rows.

    Returns:
        `(rows, plan)`, with the same bits as from the separate calls. Either plan works in the
        calls of the other family.
    """
    experts, ids = axes.expert_axes(axis_name), as_ids(expert_ids)
    encoding = choose_encoding(wire_dtype, fp8, power_of_two_scales)
    leaves, structure = payload.flatten(x, ids.shape[:1], encoding)
    split = splits.choose(experts, splits.most_split([ids, *leaves]), token_axes, hidden_axes)
    layout = lay_out(
        ids, experts, split, num_experts, alignment, backend, capacity, capacity_factor
    )
    flags: dict[str, Any] = {"encoding": encoding, "zero_tail": as_flag("zero_tail", zero_tail)}
    if split is None:
        rows, plan = on_one_rank(ids, leaves, layout=layout, **flags)
    else:
        rows, plan = _on_all_ranks(ids, leaves, split, layout=layout, **flags)
    return jax.tree.unflatten(structure, rows), plan


def on_one_rank(
    ids: Array, leaves: Sequence[Array], *, layout: Layout, encoding: Encoding, zero_tail: bool
) -> tuple[list[Any], Plan]:
    flags: dict[str, Any] = {"layout": layout, "encoding": encoding, "zero_tail": zero_tail}
    if launches := payload.launches(leaves, encoding):
        results = axes.bind(low_latency_dispatch_p, ids, *launches[0], **flags)
    else:
        results = axes.bind(plan_p, ids, layout=layout)
    planned = name_for_checkpoints(results[:NUM_PLAN_RESULTS])
    rows = [*results[NUM_PLAN_RESULTS:], *send(split_operands(planned)[0], launches[1:], **flags)]
    plan = assemble(planned, layout)
    return payload.unload(leaves, rows, encoding, layout.capacity), plan


def _on_all_ranks(
    ids: Array, leaves: Sequence[Array], split: Split, **flags: Any
) -> tuple[list[Any], Plan]:
    if not leaves:
        return [], plan_all_ranks(ids, flags["layout"], split)
    first, *others = payload.sort_by_axes(leaves, split, flags["encoding"])
    columns = list(first.values())
    arrived, plan = splits.per_rank(
        _on_one_part,
        (ids, [leaves[i] for i in first]),
        (splits.spec(split.tokens), [splits.spec(split.tokens, *c) for c in columns]),
        ([splits.spec(split.rows, *c) for c in columns], plan_specs(flags["layout"], split)),
        split=split,
        repeats=sum(columns[0], ()),
        **flags,
    )
    rows = dict(zip(first, arrived, strict=True))
    rows |= on_all_ranks(unpack(plan)[0], leaves, others, split, **flags)
    return [rows[i] for i in range(len(leaves))], plan


def _on_one_part(
    ids: Array, leaves: Sequence[Array], *, split: Split, repeats: axes.Axes, **flags: Any
) -> tuple[list[Any], Plan]:
    rows, plan = on_one_rank(ids, leaves, **flags)
    return rows, as_part(jax.tree.map(lambda x: axes.declare_equal(repeats, x), plan), split)


def low_latency_combine(
    rows: ArrayLike, plan: Plan, weights: ArrayLike | None = None, *, zero_tail: bool = True
) -> Array:
    """The counterpart of `low_latency_dispatch`: the result of `combine`, up to rounding.

    Within an NVLink domain it is `combine`, which is already one launch with no planning round,
    and which cuts its work finer when there are few tokens. Across domains, each rank sends its
    sums straight home, which saves a hop and costs more bytes.
    """
    tables, layout, split = unpack(plan)
    direct = dataclasses.replace(layout, is_direct=True)
    return sum_at_home(rows, tables, direct, split, weights, zero_tail)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    results = low_latency_dispatch_p.bind(*primals, **params)
    planned, rows = results[:NUM_PLAN_RESULTS], results[NUM_PLAN_RESULTS:]
    d_rows = dispatch_tangents(split_operands(planned)[0], rows, tangents[1:], **params)
    return results, [*map(_compat.zero_tangent, planned), *d_rows]


def _transpose(cotangents: Sequence[Any], ids: Array, *tokens: Any, **params: Any) -> list[Any]:
    """For `jax.linear_transpose` alone: gradients reuse the plan, through `_jvp`."""
    tables, _ = split_operands(plan_p.bind(ids, layout=params["layout"]))
    totals = dispatch_transpose(cotangents[NUM_PLAN_RESULTS:], *tables, *tokens, **params)
    return [None, *totals[NUM_TABLES:]]


ad.primitive_jvps[low_latency_dispatch_p] = _jvp
ad.primitive_transposes[low_latency_dispatch_p] = _transpose
