"""Shares a few integers among the ranks. Unlike XLA's all-gather, its wait is bounded."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ep.backends.interface import MAX_TOP_K, UNROUTED, Encoding, Layout, RoutingTables
from jax_ep.ops import axes
from jax_ep.ops.primitives import dispatch_p
from jax_ep.runtime import session

_MAX_WIDTH = 1024  # One warp moves a row, so a long message goes faster as several.


def all_gather(values: Array, layout: Layout) -> Array:
    """int32 counts [N] on each rank -> [R, N] on all. A lost rank's are 0, and a failure's all -1.

    It is a dispatch of tokens that each name every rank, whose plan is known without asking.
    """
    num_ranks, length = layout.num_ranks, len(values)
    if num_ranks == 1:
        return values[None]
    num_pieces, num_copies = -(-length // _MAX_WIDTH), -(-num_ranks // MAX_TOP_K)
    pieces = jnp.pad(values, (0, -length % num_pieces)).reshape(num_pieces, -1)

    targets = np.arange(num_ranks + -num_ranks % num_copies, dtype=np.int32)
    targets[num_ranks:] = UNROUTED
    owners = np.tile(targets.reshape(num_copies, -1), (num_pieces, 1))
    capacity = num_ranks * num_pieces
    rows = np.arange(capacity, dtype=np.int32).repeat(num_copies).reshape(num_ranks, -1, 1)
    entry_rows = jnp.where(owners[None] == lax.axis_index(layout.axis_names), rows, UNROUTED)
    sizes = jnp.full(1, capacity, jnp.int32)

    (gathered,) = axes.bind(
        dispatch_p,
        *RoutingTables(jnp.asarray(owners), entry_rows, sizes, sizes),
        pieces.repeat(num_copies, axis=0),
        layout=dataclasses.replace(
            layout, num_experts=num_ranks, capacity=capacity, alignment=1, is_planned=False
        ),
        encoding=Encoding.EXACT,
        zero_tail=False,
    )
    if session.may_lose_ranks():  # A lost rank's rows are poisoned.
        gathered = jnp.maximum(gathered, jnp.minimum(gathered.max(), 0))
    return gathered.reshape(num_ranks, -1)[:, :length]
