"""The loop that adds the further rounds to the first: its form, its length and its rounding."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import get_abstract_mesh

from jax_ep import _compat
from jax_ep.ops import axes

Arrays = Sequence[Array]
_State = tuple[list[Array], list[Array | None]]  # The totals, and what rounding took from each.

# An idle turn costs a GPU about a tenth of what it loses when the host has to wait for it.
_MOST_IDLE_TURNS = 8


@dataclasses.dataclass(frozen=True)
class Loop:
    """What is known of the rounds at trace time.

    Attributes:
        most_rounds: No count is larger.
        agreed_axes: The mesh axes along which the count is the same already.
        is_precise: Whether sums in narrow types carry their rounding errors from round to round.
        is_disjoint: Whether each element is +0 in all rounds but one, so that nothing is rounded.
        replaces: Whether there is one more round at most, whose term takes the place of the
            first's. Not every dtype has a zero to add to.
    """

    most_rounds: int
    agreed_axes: axes.Axes
    is_precise: bool
    is_disjoint: bool = True
    replaces: bool = False

    def agree(self, count: Array, named_axes: Set[Hashable] | None) -> Array:
        """Devices that communicate during a round, along `named_axes` or any, must all run it.

        XLA's permutations can wait for every device, and it may add them along any axis of its own.
        """
        varying = _compat.varying_axes(count)
        names = tuple(
            name
            for name in get_abstract_mesh().manual_axes
            if name not in self.agreed_axes
            and (named_axes is None or name in named_axes or not axes.are_all_manual())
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

        def add_if_needed(index: Array, state: _State) -> _State:
            is_idle = index >= count
            # A turn needs five operations, or XLA makes no CUDA graph of it, and asks the host.
            for _ in range(3 if self.most_rounds > 2 else 0):
                is_idle = lax.optimization_barrier(is_idle) | (index >= count)
            # In this order, XLA copies nothing when the round is idle.
            return lax.cond(is_idle, lambda _, state: state, add, index, state)

        def add_all(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            errors = self._start_errors(state[1], jnp.zeros_like)
            return ~state[0], lax.fori_loop(jnp.int32(1), count, add, (state[1], errors))[0]

        if self.most_rounds <= 1 + _MOST_IDLE_TURNS and axes.are_all_manual():
            state = list(first), self._start_errors(first, axes.allocate_like)
            if self.most_rounds == 2:  # On another stream, XLA would keep a loop of one turn.
                return add_if_needed(jnp.int32(1), state)[0]
            return lax.fori_loop(jnp.int32(1), jnp.int32(self.most_rounds), add_if_needed, state)[0]
        # This loop takes one turn or none. Around a conditional, XLA would copy the totals.
        return lax.while_loop(lambda state: state[0], add_all, (count > 1, list(first)))[1]

    def _start_errors(self, totals: Arrays, make: Callable[[Array, Any], Array]) -> list[Any]:
        # Eight more bits hold the errors of a thousand roundings well below that of the last.
        dtype = jnp.bfloat16 if self.most_rounds <= 1024 else jnp.float32
        rounds_off = self.is_precise and not self.is_disjoint and self.most_rounds > 2
        return [make(x, dtype) if rounds_off and x.dtype.itemsize < 4 else None for x in totals]

    def _add(
        self, index: Array, total: Array, error: Array | None, term: Array
    ) -> tuple[Array, Array | None]:
        if self.replaces:
            return term, None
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
