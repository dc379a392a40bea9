"""`move_experts`: lays out the experts' parameters by slot."""

import functools
from collections.abc import Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ep.backends.interface import Layout
from jax_ep.layers.balance.slots import as_slots, read
from jax_ep.ops import axes, domains, splits
from jax_ep.ops.all_gather import all_gather
from jax_ep.ops.fetch import fetch, flatten_items
from jax_ep.ops.plan import as_backend
from jax_ep.runtime import session

_Tree = TypeVar("_Tree")


def move_experts(
    params: _Tree,
    slots: ArrayLike,
    *,
    axis_name: Hashable | tuple[Hashable, ...],
    previous: ArrayLike | None = None,
    backend: str = "auto",
) -> _Tree:
    """Puts a copy of expert `slots[i]` in slot i, and zeros where that is -1.

    A rank copies from its own experts if it can, and otherwise from its NVLink domain if it can.
    The temporary memory is about twice one rank's slots. The gradient of an expert is the sum of
    those of its copies. An expert that cannot be found is a `ValueError`, but if the slots are
    traced, its slot holds zeros. An expert whose only copies were on lost ranks is all NaN.

    Outside `shard_map`, Explicit axes on the other dimensions stay as they are, and arrays are
    gathered along other Auto axes. Experts that do not divide among the ranks are first gathered
    along any axis that splits them.

    Args:
        params: A pytree of arrays that lead with all E experts, or with the slots of `previous`.
            Inside a `shard_map` over `axis_name`, they lead with this rank's share of those.
        slots: Integers [num_slots], whole on every rank, as from `place_experts`.
        axis_name: The mesh axis, or tuple of axes, over which the slots are spread.
        previous: The `slots` by which `params` are laid out now.
        backend: As in `plan`.

    Returns:
        `params` with `num_slots` leading, split over `axis_name`.
    """
    experts = axes.expert_axes(axis_name)
    num_ranks, split = axes.count_devices(experts), splits.arrange(experts, (), None, None)
    layout = Layout(experts, num_ranks, 0, 0, 1, as_backend(backend))
    wanted = as_slots("slots", slots, num_ranks)
    held = None if previous is None else as_slots("previous", previous, num_ranks)
    leaves, structure = flatten_items(params)
    if not leaves:
        return params
    num_held = len(leaves[0]) * (1 if split else num_ranks)
    if held is not None and len(held) != num_held:
        raise ValueError(
            f"params must lead with the {len(held)} slots of previous (inside shard_map, with "
            f"this rank's {len(held) // num_ranks}); got {leaves[0].shape}"
        )
    _check_sources(read(slots), np.arange(num_held) if held is None else read(previous))
    if held is None:
        held = jnp.pad(
            lax.iota(jnp.int32, num_held), (0, -num_held % num_ranks), constant_values=-1
        )
    if split is None:
        return jax.tree.unflatten(structure, _on_one_rank(leaves, wanted, held, layout=layout))
    specs = [splits.spec(experts, *split.columns(leaf)) for leaf in leaves]
    arrays = [_pad(leaf, len(held)) for leaf in leaves], wanted, held
    in_specs = specs, splits.spec(), splits.spec()
    moved = splits.per_rank(_on_one_rank, arrays, in_specs, specs, layout=layout)
    return jax.tree.unflatten(structure, moved)


def _check_sources(wanted: np.ndarray | None, held: np.ndarray | None) -> None:
    if wanted is None or held is None:
        return
    if (missing := np.setdiff1d(wanted, [-1, *held])).size:
        raise ValueError(
            f"slots holds {missing[0]}, which is neither -1 nor among the "
            f"{np.unique(held[held >= 0]).size} experts that params has"
        )


def _pad(leaf: Array, length: int) -> Array:
    """Makes the experts divide among the ranks."""
    if len(leaf) == length:
        return leaf
    leaf = splits.reshard(leaf, splits.spec((), *splits.typed_axes(leaf)[1:]))
    return jnp.pad(leaf, [(0, length - len(leaf))] + [(0, 0)] * (leaf.ndim - 1))


def _on_one_rank(leaves: list[Array], wanted: Array, held: Array, *, layout: Layout) -> list[Array]:
    wanted, held = axes.gather([wanted, held])
    sources = _choose_sources(wanted, held, layout).reshape(layout.num_ranks, -1)
    move = functools.partial(fetch, most_takers=layout.num_ranks, may_repeat=True)
    with jax.named_scope("jax_ep_move_experts"):
        return [move(leaf, sources, layout) for leaf in leaves]


def _choose_sources(wanted: Array, held: Array, layout: Layout) -> Array:
    """For each new slot, the nearest old one that has its expert, or -1."""
    num_ranks = layout.num_ranks
    takers, givers = (lax.iota(jnp.int32, len(x)) // (len(x) // num_ranks) for x in (wanted, held))
    # Counting around the ring spreads the takers over an expert's copies.
    distances = (givers[None] - takers[:, None]) % num_ranks
    distances += jnp.where(domains.find_neighbours(layout)[takers][:, givers], 0, num_ranks)
    if session.may_lose_ranks():  # A lost rank comes last, and its copy arrives as NaN.
        is_live = all_gather(jnp.ones(1, jnp.int32), layout)[:, 0] > 0
        distances += jnp.where(is_live[givers], 0, 2 * num_ranks)[None]
    is_source = (wanted[:, None] == held[None]) & (wanted[:, None] >= 0)
    nearest = jnp.where(is_source, distances, 4 * num_ranks).argmin(axis=1).astype(jnp.int32)
    return jnp.where(is_source.any(axis=1), nearest, -1)
