"""`dispatch`: sends each token to its experts' rows. Its transpose is an unweighted combine."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import ArrayLike, DTypeLike

from jax_ep import _compat
from jax_ep.backends.interface import NUM_TABLES, Encoding, Layout, RoutingTables, split_operands
from jax_ep.ops import axes, payload, splits
from jax_ep.ops.arguments import as_flag
from jax_ep.ops.payload import choose_encoding
from jax_ep.ops.plan import Plan, table_specs, unpack
from jax_ep.ops.primitives import combine_p, dispatch_p
from jax_ep.ops.splits import Columns, Split

_Tree = TypeVar("_Tree")


def dispatch(
    x: _Tree, plan: Plan, *, wire_dtype: DTypeLike | None = None, zero_tail: bool = True
) -> _Tree:
    """Sends tokens to their experts' ranks, bit for bit unless `wire_dtype` is given.

    Args:
        x: An array [T, ...] of any dtype of 1 to 8 bytes, or a pytree of them. Up to 8 leaves
            travel in one launch.
        plan: From `plan` or `low_latency_dispatch`.
        wire_dtype: With `jnp.float8_e4m3fn`, each leaf's tokens travel as in `dispatch_fp8`, with
            their trailing dimensions flattened, and arrive in their own dtype. The gradient passes
            straight through.
        zero_tail: Whether to zero the rows past `sum(plan.group_sizes)`. `False` saves writing
            them. They are then unspecified, and may hold NaNs.

    Returns:
        `x` with `plan.capacity` leading rows, grouped by local expert. Padding rows are zero bytes.
        With a plan of global arrays, the result holds every rank's rows, end to end.
    """
    return _dispatch(x, plan, choose_encoding(wire_dtype), zero_tail)


def dispatch_fp8(
    x: ArrayLike, plan: Plan, *, power_of_two_scales: bool = False, zero_tail: bool = True
) -> tuple[Array, Array]:
    """Quantises tokens at their source, and dispatches them. It has no gradient.

    Each group of 128 channels, of which the last may be short, is quantised as follows, with every
    step rounded to nearest:

        scale = max(largest magnitude, 1e-4) / 448
        row = float8(x * (1 / scale))

    A group with an Inf or a NaN becomes NaN in every value and in its scale. Both backends give the
    same bits.

    Args:
        x: bfloat16, float16 or float32 [T, H].
        plan: From `plan` or `low_latency_dispatch`.
        power_of_two_scales: Rounds the scales up to a power of two, as UE8M0 needs. They are still
            stored as float32. A value near its dtype's largest can then round up beyond it.
        zero_tail: As in `dispatch`.

    Returns:
        Rows in float8_e4m3fn [capacity, H], and scales in float32 [capacity, ceil(H / 128)]. A
        value is about its row's element times its group's scale.

    Raises:
        TypeError: It was differentiated with respect to `x`. Use `dispatch` with `wire_dtype`, or
            apply `stop_gradient` to `x` and not to the results.
    """
    encoding = choose_encoding(fp8=True, power_of_two_scales=power_of_two_scales)
    return _dispatch(x, plan, encoding, zero_tail)


def _dispatch(x: Any, plan: Plan, encoding: Encoding, zero_tail: bool) -> Any:
    tables, layout, split = unpack(plan)
    leaves, structure = payload.flatten(x, tables.owners.shape[:1], encoding)
    flags: dict[str, Any] = {
        "layout": layout,
        "encoding": encoding,
        "zero_tail": as_flag("zero_tail", zero_tail),
    }
    if split is None:
        return jax.tree.unflatten(structure, _on_one_rank(tables, leaves, **flags))
    rows = on_all_ranks(
        tables, leaves, payload.sort_by_axes(leaves, split, encoding), split, **flags
    )
    return jax.tree.unflatten(structure, [rows[i] for i in range(len(leaves))])


def on_all_ranks(
    tables: RoutingTables,
    leaves: Sequence[Array],
    loads: Sequence[dict[int, Columns]],
    split: Split,
    **flags: Any,
) -> dict[int, Any]:
    """The rows of the global leaves that `loads` names, by position."""
    rows: dict[int, Any] = {}
    for load in loads:
        arrays = tables, [leaves[i] for i in load]
        in_specs = table_specs(split), [splits.spec(split.tokens, *c) for c in load.values()]
        out_specs = [splits.spec(split.rows, *c) for c in load.values()]
        arrived = splits.per_rank(_on_one_rank, arrays, in_specs, out_specs, **flags)
        rows.update(zip(load, arrived, strict=True))
    return rows


def _on_one_rank(
    tables: RoutingTables,
    leaves: Sequence[Array],
    *,
    layout: Layout,
    encoding: Encoding,
    zero_tail: bool,
) -> list[Any]:
    launches = payload.launches(leaves, encoding)
    results = send(tables, launches, layout=layout, encoding=encoding, zero_tail=zero_tail)
    return payload.unload(leaves, results, encoding, layout.capacity)


def send(tables: RoutingTables, launches: Sequence[Sequence[Array]], **flags: Any) -> list[Array]:
    return [
        rows for tokens in launches for rows in axes.bind(dispatch_p, *tables, *tokens, **flags)
    ]


def dispatch_tangents(
    tables: RoutingTables,
    rows: Sequence[Array],
    tangents: Sequence[Any],
    *,
    encoding: Encoding,
    **params: Any,
) -> list[Any]:
    """The tangents of `rows`, given their tokens'. They always travel exactly."""
    if encoding.returns_scales:
        raise TypeError(
            "rows in FP8 have no gradient, since theirs would have to be FP8 too. Pass "
            "wire_dtype=jnp.float8_e4m3fn for a straight-through gradient, or stop_gradient(x)"
        )
    moving = [tangent for tangent in tangents if not isinstance(tangent, ad.Zero)]
    arrived = iter(
        dispatch_p.bind(*tables, *moving, encoding=Encoding.EXACT, **params) if moving else ()
    )
    return [
        _compat.zero_tangent(array) if isinstance(tangent, ad.Zero) else next(arrived)
        for array, tangent in zip(rows, tangents, strict=True)
    ]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    tables, _ = split_operands(primals)
    rows = dispatch_p.bind(*primals, **params)
    return rows, dispatch_tangents(tables, rows, tangents[NUM_TABLES:], **params)


def dispatch_transpose(
    cotangents: Sequence[Any], *operands: Any, encoding: Encoding, **params: Any
) -> list[Array | None]:
    if encoding.returns_scales:
        raise TypeError("dispatch_fp8 is not linear, so it has no transpose")
    tables, tokens = split_operands(operands)

    def add_up(rows: Array) -> Array:
        if jnp.iscomplexobj(rows):
            return lax.complex(add_up(rows.real), add_up(rows.imag))
        if rows.dtype.itemsize == 1:
            return add_up(rows.astype(jnp.float32)).astype(rows.dtype)
        return combine_p.bind(*tables, rows, **params)[0]

    totals = [
        add_up(cotangent)
        if ad.is_undefined_primal(x) and not isinstance(cotangent, ad.Zero)
        else None
        for x, cotangent in zip(tokens, cotangents, strict=True)
    ]
    return [*[None] * NUM_TABLES, *totals]


ad.primitive_jvps[dispatch_p] = _jvp
ad.primitive_transposes[dispatch_p] = dispatch_transpose
