"""`combine`: brings the experts' rows home as weighted sums.

Write C(rows, w) for combine, and G(y, w, rows) for `combine_grad`, which returns the gradients of
<y, C(rows, w)> with respect to rows and w. C is linear in each argument; G is linear in y, and in
(w, rows) together. Their derivatives are again made of C and G, so every order works.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_ep import _compat
from jax_ep.backends.interface import NUM_TABLES, Encoding, Layout, RoutingTables, split_operands
from jax_ep.ops import axes, primitives, rules, splits
from jax_ep.ops.arguments import FLOAT_TYPES, as_array, as_flag, as_matrix, as_weights, check_rows
from jax_ep.ops.plan import Plan, table_specs, unpack
from jax_ep.ops.primitives import combine_grad_p, combine_p, dispatch_p
from jax_ep.ops.splits import Split


def combine(
    rows: ArrayLike, plan: Plan, weights: ArrayLike | None = None, *, zero_tail: bool = True
) -> Array:
    """Returns `y[t] = sum(weights[t, k] * rows[row of (t, k)] for k in range(K))` on t's rank.

    Padding rows, tail rows and the weights of unrouted or dropped entries are ignored, even NaNs.

    Sums are taken in float32 in a fixed order, and each rank's partial sum is rounded to the dtype
    of `rows`. In float16, a partial sum can therefore overflow where the total would not. Within an
    NVLink domain, the bits do not depend on which rank a token comes from.

    The `xla` backend adds the partial sums in the order of the ranks. The `cuda` backend adds them
    in the order of the token's entries, and rounds another domain's sum once more. Their results
    usually differ in the last place at most, but by more where large terms cancel.

    Args:
        rows: bfloat16, float16 or float32 [plan.capacity, ...], in the order of `dispatch`.
        plan: From `plan` or `low_latency_dispatch`.
        weights: Floats [T, K], or None for ones.
        zero_tail: As in `dispatch`, for the gradient with respect to `rows`.

    Returns:
        [T, ...] in the dtype of `rows`.
    """
    return sum_at_home(rows, *unpack(plan), weights, zero_tail)


def sum_at_home(
    rows: ArrayLike,
    tables: RoutingTables,
    layout: Layout,
    split: Split | None,
    weights: ArrayLike | None,
    zero_tail: bool,
) -> Array:
    zero_tail = as_flag("zero_tail", zero_tail)
    rows = as_array("rows", rows)
    if rows.dtype not in FLOAT_TYPES:
        raise TypeError(f"rows must be bfloat16, float16 or float32; got {rows.dtype}. Cast them")
    num_rows = layout.capacity * (split.num_parts if split else 1)
    check_rows("rows", rows, (num_rows,), "as many rows as plan.capacity for each rank")
    factors = [] if weights is None else [as_weights(weights, tables.owners.shape)]
    if split is None:
        return _on_one_rank(tables, rows, factors, layout=layout, zero_tail=zero_tail)
    columns = split.columns(rows)
    in_specs = (
        table_specs(split),
        splits.spec(split.rows, *columns),
        [splits.spec(split.tokens)] * len(factors),
    )
    out_specs = splits.spec(split.tokens, *columns)
    arrays = tables, rows, factors
    return splits.per_rank(
        _on_one_rank, arrays, in_specs, out_specs, layout=layout, zero_tail=zero_tail
    )


def _on_one_rank(
    tables: RoutingTables, rows: Array, weights: Sequence[Array], **params: Any
) -> Array:
    shape = (len(tables.owners), *rows.shape[1:])
    if 0 in shape[1:]:
        return jnp.zeros_like(rows, shape=shape)
    (tokens,) = axes.bind(combine_p, *tables, as_matrix(rows), *weights, **params)
    return tokens.reshape(shape)


def _is_zero(value: Any) -> bool:
    return isinstance(value, ad.Zero)


def _with_tables(cotangents: Sequence[Array | None]) -> list[Array | None]:
    return [*[None] * NUM_TABLES, *cotangents]


def _combine_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    tables, (rows, *weights) = split_operands(primals)
    d_rows, *d_weights = tangents[NUM_TABLES:]
    result = combine_p.bind(*primals, **params)
    if all(map(_is_zero, d_weights)):
        return result, combine_p.bind(*tables, ad.instantiate_zeros(d_rows), *weights, **params)
    if _is_zero(d_rows):
        return result, combine_p.bind(*tables, rows, *d_weights, **params)
    return result, combine_tangent_p.bind(*tables, d_rows, *weights, rows, *d_weights, **params)


def _transpose_one_factor(
    cotangent: Any, tables: RoutingTables, factors: Sequence[Any], params: dict[str, Any]
) -> list[Array | None]:
    """The cotangents of C's (rows[, weights]), of which at most one is wanted."""
    rows, *weights = factors
    if _is_zero(cotangent) or not any(map(ad.is_undefined_primal, factors)):
        return [None] * len(factors)
    if not weights:
        return dispatch_p.bind(*tables, cotangent, encoding=Encoding.EXACT, **params)
    if ad.is_undefined_primal(rows):
        return [*combine_grad_p.bind(*tables, cotangent, *weights, **params), None]
    any_weights = jnp.zeros_like(tables.owners, jnp.float32)
    return [None, combine_grad_p.bind(*tables, cotangent, any_weights, rows, **params)[1]]


def _combine_transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    return _with_tables(_transpose_one_factor(cotangents[0], *split_operands(operands), params))


# C(d_rows, w) + C(rows, d_w). As one primitive it transposes to one G, and so to one exchange.
combine_tangent_p = primitives.declare("combine_tangent", primitives.combine_types)


def _tangent(*operands: Array, **params: Any) -> list[Array]:
    tables, (d_rows, weights, rows, d_weights) = split_operands(operands)
    (first,) = combine_p.bind(*tables, d_rows, weights, **params)
    (second,) = combine_p.bind(*tables, rows, d_weights, **params)
    return [first + second]


def _tangent_transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    (cotangent,) = cotangents
    tables, (d_rows, weights, rows, d_weights) = split_operands(operands)
    if not _is_zero(cotangent) and all(map(ad.is_undefined_primal, (d_rows, d_weights))):
        for_rows, for_weights = combine_grad_p.bind(*tables, cotangent, weights, rows, **params)
        return _with_tables([for_rows, None, None, for_weights])
    transpose = functools.partial(_transpose_one_factor, cotangent, tables, params=params)
    return _with_tables(transpose([d_rows, weights]) + transpose([rows, d_weights]))


def _grad_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    tables, (tokens, *factors) = split_operands(primals)
    d_tokens, *d_factors = tangents[NUM_TABLES:]
    terms = []
    if not _is_zero(d_tokens):
        terms.append(combine_grad_p.bind(*tables, d_tokens, *factors, **params))
    if not terms or not all(map(_is_zero, d_factors)):
        filled = map(ad.instantiate_zeros, d_factors)
        terms.append(combine_grad_p.bind(*tables, tokens, *filled, **params))
    totals = [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]
    return combine_grad_p.bind(*primals, **params), totals


def _grad_transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    tables, (tokens, weights, *saved_rows) = split_operands(operands)
    for_rows, *for_dots = cotangents
    if ad.is_undefined_primal(tokens):
        pairs = [(for_rows, weights), *zip(saved_rows, for_dots, strict=True)]
        terms = [
            combine_p.bind(*tables, *pair, **params)[0]
            for pair in pairs
            if not any(map(_is_zero, pair))
        ]
        total = functools.reduce(jnp.add, terms) if terms else None
        return _with_tables([total, None, *[None] * len(saved_rows)])
    scales = for_dots[0] if for_dots else jnp.zeros_like(tables.owners, jnp.float32)
    for_saved, for_weights = combine_grad_p.bind(
        *tables, tokens, ad.instantiate_zeros(scales), ad.instantiate_zeros(for_rows), **params
    )
    wanted = zip([weights, *saved_rows], [for_weights, for_saved], strict=False)
    return _with_tables([None, *(ct if ad.is_undefined_primal(x) else None for x, ct in wanted)])


ad.primitive_jvps[combine_p] = _combine_jvp
ad.primitive_transposes[combine_p] = _combine_transpose
ad.primitive_jvps[combine_tangent_p] = functools.partial(rules.jvp_through, _tangent)
ad.primitive_transposes[combine_tangent_p] = _tangent_transpose
_compat.register_lowering(combine_tangent_p, _compat.lower_fun(_tangent), platform=None)
ad.primitive_jvps[combine_grad_p] = _grad_jvp
ad.primitive_transposes[combine_grad_p] = _grad_transpose
