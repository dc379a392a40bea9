"""`place_experts`: its arguments, and how traced ones reach the search on the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.sharding import NamedSharding, PartitionSpec, get_abstract_mesh
from jax.typing import ArrayLike

from jax_ep import _compat
from jax_ep.backends.selection import repeat_along_other_axes
from jax_ep.layers.balance.placement_moves import EMPTY
from jax_ep.layers.balance.placement_search import search
from jax_ep.layers.balance.slots import from_list
from jax_ep.matmul.primitives import batch_in_turns
from jax_ep.ops import axes
from jax_ep.ops.arguments import as_integer

_KINDS = {
    "an integer or floating-point": (jnp.integer, jnp.floating),
    "an integer": (jnp.integer,),
    "a boolean": (jnp.bool_,),
}


def place_experts(
    loads: ArrayLike,
    *,
    num_ranks: int,
    num_slots: int,
    ranks_per_domain: int | None = None,
    previous: ArrayLike | None = None,
    live: ArrayLike | None = None,
) -> np.ndarray | Array:
    """Chooses the expert in each slot, so that the busiest rank has little more than the mean.

    Every expert gets a slot and busy ones several, among which its load is shared evenly. No rank
    holds an expert twice. The search runs on the host, and gives the same slots on every process.

    Traced arguments reach it through a callback, and their values raise no error: a negative or NaN
    load counts as zero, an unknown expert in `previous` as an empty slot, and if the live slots are
    too few, the coldest experts go without.

    Args:
        loads: [E] integers or floats, such as `Load.expert_counts`. All zeros count as equal loads.
        num_ranks: R.
        num_slots: The slots of all ranks together: a multiple of R, and at least E.
        ranks_per_domain: How many consecutive ranks share an NVLink domain, by default all of them.
            An expert's slots are spread over the domains as evenly as the balance allows.
        previous: [num_slots], the slots in use. Nothing moves while every expert has a live slot
            and the busiest rank is within 5% of a fresh placement's. Otherwise few experts move,
            preferably within a domain, and one that stays on its rank stays in its slot.
        live: bool [R]. The other ranks' slots are left empty. See `live_ranks`.

    Returns:
        int32 [num_slots]: the expert in each slot, or -1. Rank r has slots `r * num_slots / R` and
        on. It is a NumPy array unless an argument is traced.

    Raises:
        ValueError: The slots are too few, or a load is negative or not finite.
    """
    num_ranks = as_integer("num_ranks", num_ranks, least=1)
    num_slots = as_integer("num_slots", num_slots, least=1)
    domain = num_ranks if ranks_per_domain is None else ranks_per_domain
    domain = as_integer("ranks_per_domain", domain, least=1)
    _check_multiple("num_slots", num_slots, "num_ranks", num_ranks)
    _check_multiple("num_ranks", num_ranks, "ranks_per_domain", domain)
    previous = np.full(num_slots, EMPTY) if previous is None else previous
    live = np.ones(num_ranks, bool) if live is None else live
    arrays = {
        "loads": _as_vector("loads", loads, "an integer or floating-point", "experts"),
        "previous": _as_vector("previous", previous, "an integer", "num_slots", num_slots),
        "live": _as_vector("live", live, "a boolean", "num_ranks", num_ranks),
    }
    _check_values(**arrays)
    traced = {name: x for name, x in arrays.items() if isinstance(x, Tracer)}
    known = {name: x for name, x in arrays.items() if name not in traced}
    place = functools.partial(_place, ranks_per_domain=domain, **known)
    return _call_on_host(place, traced, num_slots) if traced else place()


def _check_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    if value % divisor:
        raise ValueError(f"{name} must be a multiple of {divisor_name}={divisor}; got {value}")


def _as_vector(name: str, value: Any, kind: str, meaning: str, length: int | None = None) -> Any:
    """A tracer or a NumPy array, which unlike JAX's keeps all 64 bits of a count."""
    value = from_list(value)
    if not isinstance(value, jax.Array | np.ndarray) and not hasattr(value, "__array__"):
        raise TypeError(f"{name} must be an array; got {type(value).__name__}")
    array = value if isinstance(value, Tracer) else _fetch(value)
    if not any(jnp.issubdtype(array.dtype, dtype) for dtype in _KINDS[kind]):
        raise TypeError(f"{name} must have {kind} dtype; got {array.dtype}")
    if array.ndim != 1 or array.size == 0 or length not in (None, array.size):
        size = "not empty" if length is None else f"which is [{length}]"
        raise ValueError(f"{name} must have shape [{meaning}], {size}; got {array.shape}")
    return array


def _fetch(value: Any) -> np.ndarray:
    if isinstance(value, jax.Array) and isinstance(value.sharding, NamedSharding):
        is_whole_here = value.is_fully_addressable or value.is_fully_replicated
        if not is_whole_here:
            value = jax.device_put(value, NamedSharding(value.sharding.mesh, PartitionSpec()))
    return np.array(value)


def _check_values(loads: Any, previous: Any, live: Any) -> None:
    num_experts, num_slots, num_ranks = len(loads), len(previous), len(live)
    if num_slots < num_experts:
        raise ValueError(
            f"num_slots must be at least the {num_experts} experts in loads; got {num_slots}"
        )
    if isinstance(loads, np.ndarray):
        wide = loads.astype(np.float64)
        _check_all("loads", loads, np.isfinite(wide) & (wide >= 0), "finite and not negative")
    if isinstance(previous, np.ndarray):
        wanted = f"experts from 0 to {num_experts - 1}, or -1 for an empty slot"
        _check_all("previous", previous, (previous >= EMPTY) & (previous < num_experts), wanted)
    if isinstance(live, np.ndarray) and (room := live.sum() * num_slots // num_ranks) < num_experts:
        raise ValueError(
            f"the {live.sum()} live ranks have {room} slots, too few for {num_experts} experts"
        )


def _check_all(name: str, values: np.ndarray, is_good: np.ndarray, wanted: str) -> None:
    if not is_good.all():
        index = is_good.argmin()
        raise ValueError(f"{name} must be {wanted}; {name}[{index}] is {values[index]}")


def _place(
    loads: np.ndarray, previous: np.ndarray, live: np.ndarray, ranks_per_domain: int
) -> np.ndarray:
    """Takes any values, and leaves dead ranks and experts without room out of the search."""
    loads = np.nan_to_num(loads.astype(np.float64)).clip(0)
    old, lost = (previous.reshape(len(live), -1)[ranks] for ranks in (live, ~live))
    served = np.sort(np.argsort(-loads, kind="stable")[: old.size])
    slots = np.full(len(previous), EMPTY, np.int32).reshape(len(live), -1)
    if live.any():
        old = np.where(np.isin(old, served), np.searchsorted(served, old), EMPTY)
        domains = np.flatnonzero(live) // ranks_per_domain
        new = search(loads[served], domains, old, is_repair=bool((lost >= 0).any()))
        slots[live] = np.append(served, EMPTY)[new]
    return slots.ravel()


def _call_on_host(place: Callable[..., np.ndarray], traced: dict[str, Any], length: int) -> Array:
    def on_host(*arrays: Any) -> np.ndarray:
        return place(**dict(zip(traced, map(np.asarray, arrays), strict=True)))

    return _bind(*map(lax.stop_gradient, traced.values()), on_host=on_host, length=length)


def _bind(*arrays: Array, **params: Any) -> Array:
    return _place_p.bind(*axes.align(arrays), **params)


def _call_back(*arrays: Array, on_host: Callable[..., np.ndarray], length: int) -> Array:
    """Every device of the mesh makes the call, so that none waits for another's answer."""
    call = functools.partial(jax.pure_callback, on_host, jax.ShapeDtypeStruct((length,), np.int32))
    mesh = get_abstract_mesh()
    if mesh.empty or mesh.are_all_axes_manual:
        return call(*arrays)
    return repeat_along_other_axes(lambda *whole: call(*whole), check_vma=False)(*arrays)


# A bare callback in a `shard_map` could not be batched along an Explicit axis.
_place_p = Primitive("jax_ep_place_experts")
_place_p.def_abstract_eval(lambda x, *_, on_host, length: _compat.aval_like(x, (length,), np.int32))
_compat.register_batching(_place_p, functools.partial(batch_in_turns, _bind))
_compat.register_eager(_place_p)
_compat.register_lowering(_place_p, _compat.lower_fun(_call_back, multiple_results=False), None)
