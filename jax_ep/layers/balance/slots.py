"""`slots`: checks a placement, and shares each expert's entries among its copies.

A rank deals its entries for an expert to that expert's slots in turn, with no exchange. In one
NVLink domain, the slots' shares then differ by at most one entry for each rank. Across domains, a
slot takes as much of its share as it can from its own domain.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ep.backends.interface import UNROUTED, Layout
from jax_ep.ops import axes, counting, domains
from jax_ep.ops.arguments import as_array
from jax_ep.ops.plan import narrow_ids


def from_list(value: Any) -> Any:
    """Placements and loads are short, so people write them as lists."""
    if not isinstance(value, list | tuple):
        return value
    return (jnp if any(isinstance(x, jax.core.Tracer) for x in value) else np).asarray(value)


def as_slots(name: str, value: Any, num_ranks: int) -> Array:
    slots = as_array(name, from_list(value))
    if not jnp.issubdtype(slots.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype; got {slots.dtype}")
    if slots.ndim != 1 or slots.size == 0 or slots.size % num_ranks != 0:
        raise ValueError(
            f"{name} must have shape [num_slots], a multiple of the {num_ranks} ranks, and be "
            f"whole on every rank; got {slots.shape}"
        )
    return narrow_ids(slots)


def read(value: Any) -> np.ndarray | None:
    """Its values, if this process can know them before the program runs."""
    value = from_list(value)
    if isinstance(value, jax.core.Tracer) or (
        isinstance(value, Array) and not (value.is_fully_addressable or value.is_fully_replicated)
    ):
        return None
    return np.asarray(value)


def check_placement(value: Any, num_slots: int, num_experts: int) -> None:
    if num_slots < num_experts:
        raise ValueError(f"slots has {num_slots} entries, too few for num_experts={num_experts}")
    if (slots := read(value)) is None:
        return
    if (strays := np.setdiff1d(slots, np.arange(-1, num_experts))).size:
        raise ValueError(
            f"slots holds {strays[0]}, which is neither -1 nor one of num_experts={num_experts}"
        )
    if (missing := np.setdiff1d(np.arange(num_experts), slots)).size:
        raise ValueError(
            f"slots has no slot for expert {missing[0]} ({missing.size} in all); every expert "
            "needs one, as place_experts gives it"
        )


def reroute(ids: Array, slots: Array, num_experts: int, layout: Layout) -> Array:
    """Each entry's slot. An expert without one counts as an invalid id.

    A rank deals its entries for an expert to that expert's slots in turn, and each rank begins at
    another turn. So the ranks need not hear from each other.
    """
    ids, slots = axes.align([ids, slots], layout.axis_names)
    rank = lax.axis_index(layout.axis_names)
    takers = lax.iota(jnp.int32, len(slots))
    if domains.are_several():
        takers = _prefer_near(slots, domains.find_neighbours(layout), rank)
    holds = (ids[..., None] == slots[None, None]) & ((ids >= 0) & (ids < num_experts))[..., None]
    num_copies = holds.sum(axis=2, dtype=jnp.int32)
    turns = (counting.count_earlier(ids) + rank) % jnp.maximum(num_copies, 1)
    has_turn = holds & (turns[..., None] == counting.count_earlier(slots)[None, None])
    chosen = jnp.where(has_turn, takers[None, None], 0).sum(axis=2, dtype=jnp.int32)
    return jnp.where(num_copies > 0, chosen, jnp.where(ids == UNROUTED, ids, UNROUTED - 1))


def _prefer_near(slots: Array, neighbours: Array, rank: Array) -> Array:
    """For each slot, the copy of its expert that this rank uses in that slot's turn.

    A copy takes as much of its even share as it can from its own domain. What domains have left
    over fills the other copies. The shares stay even as far as ranks send alike.
    """
    homes = lax.iota(jnp.int32, len(slots)) // (len(slots) // len(neighbours))
    is_copy = slots[:, None] == slots[None]

    def total(is_counted: Array, values: Any = 1.0) -> Array:
        return jnp.where(is_counted, jnp.atleast_2d(values), 0).astype(jnp.float32).sum(axis=1)

    # These are fractions of all entries for a slot's expert.
    even, sent = 1 / total(is_copy), total(neighbours) / len(neighbours)
    from_near = jnp.minimum(even, sent[homes] / total(is_copy & neighbours[homes][:, homes]))
    ours, room = jnp.where(neighbours[rank][homes], from_near, 0), even - from_near
    left_over = jnp.maximum(sent[rank] - total(is_copy, ours), 0)
    shares = (ours + left_over * room / jnp.maximum(total(is_copy, room), 1e-9)) / sent[rank]

    # The turns of a domain's ranks are spread evenly over the shares, laid end to end.
    is_earlier = is_copy & jnp.tri(len(slots), k=-1, dtype=bool)
    place = total(neighbours & jnp.tri(len(neighbours), k=-1, dtype=bool))[rank] + 0.5
    points = (total(is_earlier) + place / total(neighbours)[rank]) * even
    has_begun = is_copy & (total(is_earlier, shares)[None] <= points[:, None])
    return jnp.where(has_begun, lax.iota(jnp.int32, len(slots))[None], 0).max(axis=1)
