"""The loop that adds the further rounds to the first: its form, its length and its rounding."""

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import get_abstract_mesh

from jax_ep import _compat
from jax_ep.ops import axes

Arrays = Sequence[Array]
_State = tuple[list[Array], list[Array | None]]  # The totals, and what rounding took from each.

_MOST_IDLE_TURNS = int(os.environ.get("IDLE", "8"))


@dataclasses.dataclass(frozen=True)
class Loop:
    """What is known of the rounds at trace time.

    Attributes:
        most_rounds: No count is larger.
        agreed_axes: The mesh axes along which the count is the same already.
        is_precise: Whether sums in narrow types carry their rounding errors from round to round.
        is_disjoint: Whether each element is +0 in all rounds but one, so that nothing is rounded.
    """

    most_rounds: int
    agreed_axes: axes.Axes
    is_precise: bool
    is_disjoint: bool = True

    def agree(self, count: Array, named_axes: Set[Hashable]) -> Array:
        """Devices that communicate during a round, along `named_axes`, must all run it."""
        varying = _compat.varying_axes(count)
        names = tuple(
            name
            for name in get_abstract_mesh().manual_axes
            if name in named_axes - set(self.agreed_axes)
            and (name in varying or not _compat.checks_varying_axes())
        )
        return lax.pmax(count, names) if axes.count_devices(names) > 1 else count

    def run(self, term: Callable[[Array], Arrays], count: Array, first: Arrays) -> Arrays:
        """`first + term(1) + ... + term(count - 1)`.

        XLA's GPU runtime makes the host wait for a `while` loop's predicate, unless it knows the
        number of turns. It decides a conditional on the GPU, unless that holds a loop.
        """
        count = axes.declare_equal(tuple(_compat.varying_axes(count)), count)

        def add(index: Array, state: _State) -> _State:
            sums = map(functools.partial(self._add, index), *state, term(index))
            totals, errors = zip(*sums, strict=True)
            return list(totals), list(errors)

        def add_all(totals: list[Array]) -> list[Array]:
            if self.most_rounds == 2:
                return add(jnp.int32(1), (totals, [None] * len(totals)))[0]
            errors = self._start_errors(totals, lambda x, dtype: jnp.zeros_like(x, dtype))
            return lax.fori_loop(jnp.int32(1), count, add, (totals, errors))[0]

        def add_if_needed(state: _State, index: Array) -> tuple[_State, None]:
            is_needed = index < count
            for _ in range(int(os.environ.get("PAD", "3"))):
                is_needed = lax.optimization_barrier(is_needed) & (index < count)
            return lax.cond(is_needed, add, lambda _, state: state, index, state), None

        if 2 < self.most_rounds <= 1 + _MOST_IDLE_TURNS and _is_all_manual():
            state = list(first), self._start_errors(first, _allocate_like)
            return lax.scan(add_if_needed, state, jnp.arange(1, self.most_rounds, dtype=jnp.int32))[
                0
            ][0]
        return lax.cond(count > 1, add_all, list, list(first))

    def _start_errors(self, totals: Arrays, make: Callable[[Array, Any], Array]) -> list[Any]:
        # Eight more bits hold the errors of a thousand roundings well below that of the last.
        dtype = jnp.bfloat16 if self.most_rounds <= 1024 else jnp.float32
        rounds_off = self.is_precise and not self.is_disjoint
        return [make(x, dtype) if rounds_off and x.dtype.itemsize < 4 else None for x in totals]

    def _add(
        self, index: Array, total: Array, error: Array | None, term: Array
    ) -> tuple[Array, Array | None]:
        if self.is_disjoint:  # Adding would turn a -0 into +0.
            bits = lax.bitcast_convert_type(total, jnp.dtype(f"uint{8 * total.dtype.itemsize}"))
            return jnp.where(bits == 0, term, jnp.where(term == 0, total, total + term)), None
        if error is None:
            return total + term, None
        carried = jnp.where(index > 1, error, 0).astype(jnp.float32)
        exact = total.astype(jnp.float32) + (term.astype(jnp.float32) + carried)
        # Not by a cast and back, which XLA may skip.
        rounded = lax.reduce_precision(exact, 8, jnp.finfo(total.dtype).nmant)
        lost = jnp.where(jnp.isfinite(rounded), exact - rounded, 0)
        return rounded.astype(total.dtype), lost.astype(error.dtype)


def _is_all_manual() -> bool:
    mesh = get_abstract_mesh()
    return axes.count_devices(mesh.manual_axes) == mesh.size


def _allocate_like(x: Array, dtype: Any) -> Array:
    """Zeros would cost a pass over the memory even when no round needs it."""
    sharding = jax.typeof(x).sharding
    return axes.vary(_compat.varying_axes(x), lax.empty(x.shape, dtype, out_sharding=sharding))
