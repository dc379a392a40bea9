"""The operations in plain JAX. `interface` describes them.

Tokens go out by all-gather, and one partial sum per rank and token comes home by all-to-all.
Working memory is a few arrays of R * T rows. Nothing adds floats by scatter, whose order varies.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ep.backends import fp8
from jax_ep.backends.interface import (
    DROPPED,
    UNROUTED,
    Encoding,
    Layout,
    RoutingTables,
    split_operands,
)


def plan(expert_ids: Array, *, layout: Layout) -> list[Array]:
    num_local = layout.num_local_experts
    is_valid = (expert_ids >= 0) & (expert_ids < layout.num_experts)
    owners = jnp.where(is_valid, expert_ids // num_local, UNROUTED)
    num_invalid = jnp.sum(~is_valid & (expert_ids != UNROUTED), dtype=jnp.int32)

    # Entries for other ranks' experts sort last, as one more expert.
    ids = _gather(jnp.where(is_valid, expert_ids, UNROUTED), layout).ravel()
    experts = ids - lax.axis_index(layout.axis_names) * num_local
    experts = jnp.where((experts >= 0) & (experts < num_local), experts, num_local)
    positions = lax.iota(jnp.int32, ids.size)
    sorted_experts, entries = lax.sort_key_val(experts, positions, is_stable=True)

    counts = jnp.zeros(num_local + 1, jnp.int32).at[experts].add(1)
    padded = counts + -counts % layout.alignment
    starts, sorted_starts = jnp.cumsum(padded) - padded, jnp.cumsum(counts) - counts
    rows = (starts - sorted_starts)[sorted_experts] + positions
    rows = jnp.where(rows < layout.capacity, rows, DROPPED)
    rows = jnp.where(sorted_experts < num_local, rows, UNROUTED)
    entry_rows = jnp.zeros_like(rows).at[entries].set(rows, unique_indices=True)

    room = jnp.maximum(layout.capacity - starts, 0)[:-1]
    expert_counts = jnp.minimum(counts[:-1], room)
    return [
        owners,
        entry_rows.reshape(layout.num_ranks, *expert_ids.shape),
        jnp.minimum(padded[:-1], room),
        expert_counts,
        jnp.sum(counts[:-1] - expert_counts, dtype=jnp.int32),
        num_invalid,
    ]


def dispatch(*operands: Array, layout: Layout, encoding: Encoding, zero_tail: bool) -> list[Array]:
    tables, tokens = split_operands(operands)
    entries = _entry_of_each_row(tables, layout)
    sent = tokens
    if encoding is not Encoding.EXACT:
        sent = fp8.quantize(tokens[0], power_of_two=encoding is Encoding.POWER_OF_TWO_FP8)
    rows = [_send(array, entries, tables, layout) for array in sent]
    if encoding is Encoding.THROUGH_FP8:
        return [fp8.restore(rows[0], rows[1], tokens[0].dtype)]
    return rows


def low_latency_dispatch(
    expert_ids: Array, *tokens: Array, layout: Layout, **flags: Any
) -> list[Array]:
    planned = plan(expert_ids, layout=layout)
    return planned + dispatch(*split_operands(planned)[0], *tokens, layout=layout, **flags)


def combine(*operands: Array, layout: Layout, zero_tail: bool) -> list[Array]:
    tables, (rows, *weights) = split_operands(operands)
    num_tokens, top_k = tables.owners.shape
    wide = _sum_dtype(rows)
    entry_rows = tables.entry_rows.reshape(-1, top_k)
    factors = _gather(weights[0], layout) if weights else jnp.ones_like(entry_rows, wide)
    factors = jnp.where(entry_rows >= 0, factors, 0).astype(wide)

    def add(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        return total + column[1][:, None] * _take(rows, column[0]).astype(wide), None

    zeros = jnp.zeros_like(entry_rows, wide, shape=(len(entry_rows), rows.shape[1]))
    partials, _ = lax.scan(add, zeros, (entry_rows.T, factors.T), unroll=min(top_k, 8))
    partials = partials.astype(rows.dtype).reshape(layout.num_ranks, num_tokens, rows.shape[1])
    return [_sum_at_home(partials, layout)]


def combine_grad(*operands: Array, layout: Layout, zero_tail: bool) -> list[Array]:
    tables, (tokens, weights, *saved_rows) = split_operands(operands)
    entries = _entry_of_each_row(tables, layout)
    rows = _send(tokens, entries, tables, layout).astype(jnp.float32)
    scaled = _take(_gather(weights, layout).ravel(), entries)[:, None] * rows
    results = [scaled.astype(tokens.dtype)]
    if saved_rows:
        dots = jnp.sum(rows * saved_rows[0].astype(jnp.float32), axis=1)
        results.append(_sum_at_home(_take(dots, tables.entry_rows), layout))
    return results


def _gather(x: Array, layout: Layout) -> Array:
    """Every rank's `x`, concatenated."""
    return lax.all_gather(x, layout.axis_names, tiled=True)


def _sum_at_home(parts: Array, layout: Layout) -> Array:
    """Sends `parts[r]` to rank r, which adds what it gets in the order of the ranks."""
    # Without the barriers, XLA may skip a rounding or not, depending on the code around the call.
    parts = lax.optimization_barrier(lax.all_to_all(parts, layout.axis_names, 0, 0, tiled=True))
    wide = _sum_dtype(parts)
    total, _ = lax.scan(
        lambda total, part: (total + part.astype(wide), None),
        jnp.zeros_like(parts[0], wide),
        parts,
        unroll=min(layout.num_ranks, 8),
    )
    return lax.optimization_barrier(total.astype(parts.dtype))


def _sum_dtype(x: Array) -> type:
    return jnp.float64 if x.dtype == jnp.float64 else jnp.float32


def _take(x: Array, indices: Array) -> Array:
    """`x[indices]`, with zeros where an index is negative."""
    if len(x) == 0:
        return jnp.zeros_like(x, shape=indices.shape + x.shape[1:])
    return x.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _entry_of_each_row(tables: RoutingTables, layout: Layout) -> Array:
    """Indices into the flattened `entry_rows`; UNROUTED for padding and the tail."""
    rows = tables.entry_rows.ravel()
    unused = jnp.full_like(rows, UNROUTED, shape=(layout.capacity,))
    if layout.capacity == 0:
        return unused
    entries = lax.iota(jnp.int32, rows.size)
    return unused.at[rows].set(entries, mode="drop", wrap_negative_indices=False)


def _send(tokens: Array, entries: Array, tables: RoutingTables, layout: Layout) -> Array:
    sources = entries // tables.owners.shape[1]
    return on_bits(lambda bits: _take(_gather(bits, layout), sources), tokens)


def on_bits(move: Callable[[Array], Array], x: Array) -> Array:
    """Moves floats as integers. XLA may otherwise widen them on the way, which changes a NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return move(x)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(move(bits), x.dtype)
