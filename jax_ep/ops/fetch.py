"""Copies whole items, such as experts' matrices, to the ranks that want them.

An item is cut into pieces, which travel as the tokens of a dispatch. All ranks know who wants what,
so each writes the plan's tables for itself. The transpose is a combine, which adds up the copies'
gradients at the item's rank in a fixed order.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ep.backends.interface import MAX_TOP_K, UNROUTED, Encoding, Layout, RoutingTables
from jax_ep.ops import axes, counting, payload
from jax_ep.ops.arguments import as_array
from jax_ep.ops.primitives import dispatch_p

_PIECE_BYTES = 16 << 10  # About a token of a large model, for which the kernels are tuned.
_NEGLIGIBLE_BYTES = 64 << 10


def flatten_items(params: Any) -> tuple[list[Array], Any]:
    """Raises unless every leaf can travel."""
    named, structure = jax.tree.flatten_with_path(params)
    leaves: list[Array] = []
    for path, leaf in named:
        name = f"params{jax.tree_util.keystr(path)}"
        leaves.append(payload.check_dtype(name, as_array(name, leaf), Encoding.EXACT))
        if leaves[-1].ndim == 0 or len(leaves[-1]) != len(leaves[0]):
            raise ValueError(
                f"every leaf of params must lead with the same experts, but {name} has shape "
                f"{leaves[-1].shape}" + f" and the first {leaves[0].shape}" * (len(leaves) > 1)
            )
    return leaves, structure


def fetch(
    items: Array, wanted: Array, layout: Layout, *, most_takers: int, may_repeat: bool
) -> Array:
    """[n, ...] on each rank -> [m, ...]. Its temporary memory is about that of `items`.

    Args:
        items: This rank's.
        wanted: int32 [R, m], the same on all ranks. Item i of rank r is r n + i, and -1 is zeros.
        layout: Gives the group and the backend.
        most_takers: No item is wanted by more ranks.
        may_repeat: Whether a rank may want an item twice.
    """
    shape = (wanted.shape[1], *items.shape[1:])
    if items.size == 0 or 0 in shape:
        return jnp.zeros_like(items, shape=shape)
    items, wanted = axes.align([items, wanted], layout.axis_names)
    flat = items.reshape(len(items), -1)
    places = lax.iota(jnp.int32, shape[0])
    firsts = (wanted[:, :, None] == wanted[:, None]).argmax(axis=2).astype(jnp.int32)
    routes = _Routes.find(
        jnp.where(firsts == places[None], wanted, -1), len(items), layout, most_takers
    )

    def move(columns: Array) -> Array:
        arrived = routes.send(columns)
        return arrived[firsts[lax.axis_index(layout.axis_names)]] if may_repeat else arrived

    size, length = flat.shape[1], _choose_turn_length(flat, layout, most_takers)
    if length >= size:
        return move(flat).reshape(shape)

    def take_turn(turn: Array, result: Array) -> Array:
        start = jnp.minimum(turn * length, size - length)
        arrived = move(lax.dynamic_slice_in_dim(flat, start, length, axis=1))
        return lax.dynamic_update_slice_in_dim(result, arrived, start, axis=1)

    zeros = jnp.zeros_like(flat, shape=(shape[0], size))
    return lax.fori_loop(0, -(-size // length), take_turn, zeros).reshape(shape)


def _choose_turn_length(flat: Array, layout: Layout, most_takers: int) -> int:
    """The columns to move at a time, such that an exchange needs no more memory than `flat`."""
    may_gather = layout.backend == "xla" or (
        layout.backend == "auto" and jax.default_backend() != "gpu"
    )
    # The xla backend gathers all ranks' tokens, and for a gradient holds up to 8 such arrays. The
    # kernels need only tables.
    growth = layout.num_ranks * (
        min(most_takers, 8) if may_gather else 4 * most_takers / _PIECE_BYTES
    )
    num_turns = math.ceil(min(growth, growth * flat.nbytes / _NEGLIGIBLE_BYTES))
    length, piece = -(-flat.shape[1] // num_turns), _PIECE_BYTES // flat.dtype.itemsize
    return length - length % piece if num_turns > 1 and length > piece else length


@dataclasses.dataclass(frozen=True)
class _Routes:
    """A plan in which each token is a whole item.

    Attributes:
        takers: [n, K]. The ranks that want each of this rank's items.
        places: [R, n, K]. Where this rank puts each rank's items, if it is their k-th taker.
        is_filled: bool [m].
    """

    takers: Array
    places: Array
    is_filled: Array
    layout: Layout

    @classmethod
    def find(cls, wanted: Array, num_items: int, layout: Layout, most_takers: int) -> "_Routes":
        rank = lax.axis_index(layout.axis_names)
        ranks, places = jnp.indices(wanted.shape, jnp.int32)
        order = counting.count_earlier(wanted)
        num_copies = -(-most_takers // MAX_TOP_K)
        shape = layout.num_ranks * num_items, most_takers + -most_takers % num_copies

        def tabulate(items: Array, order: Array, values: Array) -> Array:
            cells = jnp.full_like(wanted, UNROUTED, shape=shape).at[items, order]
            table = cells.set(values, mode="drop", wrap_negative_indices=False)
            return table.reshape(layout.num_ranks, num_items, -1)

        own = wanted[rank], order[rank], places[0]
        return cls(tabulate(wanted, order, ranks)[rank], tabulate(*own), own[0] >= 0, layout)

    def send(self, columns: Array) -> Array:
        (num_items, length), num_places = columns.shape, len(self.is_filled)
        width = min(length, _PIECE_BYTES // columns.dtype.itemsize)
        pieces = jnp.pad(columns, ((0, 0), (0, -length % width))).reshape(-1, width)
        num_pieces = len(pieces) // num_items
        # A token with more takers than the kernels allow is sent as several.
        num_copies = -(-self.takers.shape[1] // MAX_TOP_K)
        top_k = self.takers.shape[1] // num_copies
        places = self.places[:, :, None]
        rows = places * num_pieces + lax.iota(jnp.int32, num_pieces)[None, None, :, None]
        # Each place is a group. One that stays empty is all padding, and so is zeroed.
        tables = RoutingTables(
            self.takers.repeat(num_pieces, axis=0).reshape(-1, top_k),
            jnp.where(places >= 0, rows, UNROUTED).reshape(self.layout.num_ranks, -1, top_k),
            jnp.full(num_places, num_pieces, jnp.int32),
            self.is_filled.astype(jnp.int32) * num_pieces,
        )
        layout = dataclasses.replace(
            self.layout,
            num_experts=self.layout.num_ranks * num_places,
            capacity=num_places * num_pieces,
            alignment=2,  # With 1, the kernels would not look for padding.
            is_planned=False,
        )
        (arrived,) = axes.bind(
            dispatch_p,
            *tables,
            pieces.repeat(num_copies, axis=0),
            layout=layout,
            encoding=Encoding.EXACT,
            zero_tail=False,
        )
        return arrived.reshape(num_places, -1)[:, :length]
