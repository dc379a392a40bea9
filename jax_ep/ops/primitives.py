"""The primitives and their types. Each operation's file adds its differentiation rules.

They are declared together because they are each other's transposes. Like JAX's own collectives,
they have no effect but to name their axes. So JAX is free to remove or recompute them, which it
does alike on every rank.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec

from jax_ep import _compat
from jax_ep.backends import selection
from jax_ep.backends.interface import NUM_TABLES, Encoding, Layout, count_fp8_groups, split_operands
from jax_ep.ops import axes, rules


def declare(name: str, result_types: Callable[..., Sequence[ShapedArray]]) -> Primitive:
    primitive = Primitive(f"jax_ep_{name}")
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(
        lambda *operands, layout, **flags: (
            result_types(*operands, layout=layout, **flags),
            _compat.axis_effects(layout.axis_names),
        )
    )
    _compat.register_batching(primitive, functools.partial(_batch, primitive))
    return primitive


def _declare_operation(name: str, result_types: Callable[..., Sequence[ShapedArray]]) -> Primitive:
    primitive = declare(name, result_types)
    selection.register(primitive, name)
    return primitive


def _plan_types(expert_ids: ShapedArray, *, layout: Layout) -> list[ShapedArray]:
    per_expert = (layout.num_local_experts,)
    shapes = [
        expert_ids.shape,
        (layout.num_ranks, *expert_ids.shape),
        per_expert,
        per_expert,
        (),
        (),
    ]
    return [_compat.aval_like(expert_ids, shape, np.dtype(np.int32)) for shape in shapes]


def _row_types(
    tokens: Sequence[ShapedArray], layout: Layout, encoding: Encoding
) -> list[ShapedArray]:
    kinds = [(x, x.shape[1], x.dtype) for x in tokens]
    if encoding.returns_scales:
        ((x, hidden, _),) = kinds
        kinds = [(x, hidden, jnp.float8_e4m3fn), (x, count_fp8_groups(hidden), jnp.float32)]
    return [
        _compat.aval_like(x, (layout.capacity, width), np.dtype(dtype)) for x, width, dtype in kinds
    ]


def _dispatch_types(
    *operands: ShapedArray, layout: Layout, encoding: Encoding, zero_tail: bool
) -> list[ShapedArray]:
    return _row_types(operands[NUM_TABLES:], layout, encoding)


def _low_latency_types(
    expert_ids: ShapedArray,
    *tokens: ShapedArray,
    layout: Layout,
    encoding: Encoding,
    zero_tail: bool,
) -> list[ShapedArray]:
    return _plan_types(expert_ids, layout=layout) + _row_types(tokens, layout, encoding)


def combine_types(*operands: ShapedArray, layout: Layout, zero_tail: bool) -> list[ShapedArray]:
    tables, (rows, *_) = split_operands(operands)
    return [_compat.aval_like(rows, (tables.owners.shape[0], rows.shape[1]), rows.dtype)]


def _combine_grad_types(
    *operands: ShapedArray, layout: Layout, zero_tail: bool
) -> list[ShapedArray]:
    _, (tokens, weights, *saved_rows) = split_operands(operands)
    dots = _compat.aval_like(weights, weights.shape, weights.dtype)
    return _row_types([tokens], layout, Encoding.EXACT) + [dots] * len(saved_rows)


def _batch(
    primitive: Primitive,
    batch_axes: tuple[Hashable, ...] | None,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    **params: Any,
) -> tuple[Sequence[Array], list[int | None]]:
    batched = [index for index, dim in enumerate(dims) if dim is not None]
    if not batched:
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)

    def call(replacements: Sequence[Array]) -> Sequence[Array]:
        # Under `spmd_axis_name`, the batched operands vary over more axes than the others.
        return axes.bind(primitive, *rules.replace(operands, batched, replacements), **params)

    stacks = axes.gather(
        [jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True) if dim is not None]
    )
    copies_one_array = len(operands) == NUM_TABLES + 1 and params.get("encoding") is Encoding.EXACT
    treats_columns_alike = primitive is combine_p or (primitive is dispatch_p and copies_one_array)
    if batched == [NUM_TABLES] and treats_columns_alike and _fits_in_one_row(stacks[0]):
        # One routing for the whole batch, which therefore travels as one wide row.
        size, length, width = stacks[0].shape
        (wide,) = call([stacks[0].swapaxes(0, 1).reshape(length, size * width)])
        results, dim = [wide.reshape(len(wide), size, width)], 1
    else:
        results, dim = lax.map(call, stacks), 0
    if batch_axes is not None:
        results = jax.reshard(results, PartitionSpec(*[None] * dim, batch_axes))
    return results, [dim] * len(results)


def _fits_in_one_row(stack: Array) -> bool:
    """Wider rows would be no more efficient, and might outgrow the workspace."""
    size, _, width = stack.shape
    return 0 < size * width * stack.dtype.itemsize <= 8 << 10


plan_p = _declare_operation("plan", _plan_types)
dispatch_p = _declare_operation("dispatch", _dispatch_types)
low_latency_dispatch_p = _declare_operation("low_latency_dispatch", _low_latency_types)
combine_p = _declare_operation("combine", combine_types)
combine_grad_p = _declare_operation("combine_grad", _combine_grad_types)
