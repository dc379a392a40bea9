"""Carries out one call's loans: experts go to their borrowers, and their gradients come home.

Each step runs only if something is lent. The gradients are added in a fixed order.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ep.backends.interface import Layout
from jax_ep.layers.rounds import apply_if, update_if
from jax_ep.ops import axes, counting, splits
from jax_ep.ops.fetch import fetch, flatten_items


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["experts"],
    meta_fields=["per_rank", "domain_size", "layout"],
)
@dataclasses.dataclass(frozen=True)
class Copies:
    """`borrow` has derivatives. The other two methods are its backward pass, in two steps.

    Attributes:
        experts: int32 [R, S]. The expert in each spare slot, or -1.
        per_rank: A rank's own experts.
        domain_size: No domain has more ranks.
    """

    experts: Array
    per_rank: int
    domain_size: int
    layout: Layout

    @jax.named_scope("jax_ep_lend")
    def borrow(self, params: Any) -> tuple[Any, Any]:
        """`params` again, and those of the spare experts, [S, ...]. An empty slot has zeros."""
        leaves, structure = flatten_items(params)
        if not leaves:
            return params, params

        def fetch_all(leaves: Sequence[Array]) -> list[Array]:
            specs = [splits.spec((), *splits.typed_axes(leaf)[1:]) for leaf in leaves]
            return list(map(splits.reshard, self._send(self._offer(leaves)), specs))

        results = apply_if(self._is_needed(), fetch_all, leaves, self.layout.axis_names)
        return jax.tree.unflatten(structure, results[0]), jax.tree.unflatten(structure, results[1])

    @jax.named_scope("jax_ep_lend")
    def send_home(self, gradients: Any) -> list[Array]:
        """From the spare experts' gradients to what `add_returned` takes."""
        leaves = jax.tree.leaves(gradients)
        unset = [axes.allocate_like(x, shape=(self._num_offers, *x.shape[1:])) for x in leaves]

        def send_back() -> Sequence[Array]:
            return jax.vjp(self._send, unset)[1](leaves)[0]

        return update_if(self._is_needed(), send_back, unset, self.layout.axis_names, adds=False)

    @jax.named_scope("jax_ep_lend")
    def add_returned(self, gradients: Any, returned: list[Array]) -> Any:
        """Completes the gradients of this rank's own experts.

        In one conditional with the exchanges, XLA would copy them, even if nothing is lent. In one
        conditional for all, a further round would have to hold them all at once.
        """

        def add(own: Array, arrived: Array) -> Array:
            def place() -> Sequence[Array]:
                return jax.vjp(self._offer, [own])[1]([arrived])[0]

            return update_if(self._is_needed(), place, [own], self.layout.axis_names, adds=True)[0]

        leaves, structure = jax.tree.flatten(gradients)
        return jax.tree.unflatten(structure, map(add, leaves, returned))

    @property
    def _num_offers(self) -> int:
        """An exchange's gradient is as large as all that it could send, so the offers are few."""
        return min((self.domain_size - 1) * self.experts.shape[1], self.per_rank)

    def _is_needed(self) -> Array:
        return (self.experts >= 0).any()

    def _count_lent(self) -> Array:
        """[R, per_rank]: how many of a rank's experts are lent, up to and including each."""
        num_ranks = len(self.experts)
        is_lent = counting.count_each(self.experts, num_ranks * self.per_rank) > 0
        return jnp.cumsum(is_lent.reshape(num_ranks, -1), axis=1, dtype=jnp.int32)

    def _offer(self, leaves: Sequence[Array]) -> list[Array]:
        """Those of this rank's experts that it lends, or else all."""
        leaves = list(axes.gather(leaves))
        if self._num_offers == self.per_rank:
            return leaves
        totals = self._count_lent()[lax.axis_index(self.layout.axis_names)]
        places = lax.iota(jnp.int32, self._num_offers)
        offers = jnp.sum(totals[None] <= places[:, None], axis=1, dtype=jnp.int32)
        offers += jnp.where(offers == self.per_rank, places, 0)  # Unused ones must be distinct too.
        options: dict[str, Any] = {"mode": "fill", "fill_value": 0, "unique_indices": True}
        return [x.at[offers].get(**options, out_sharding=axes.whole()) for x in leaves]

    def _send(self, offered: Sequence[Array]) -> list[Array]:
        wanted = self.experts
        if self._num_offers < self.per_rank:
            places = self._count_lent().ravel()[wanted] - 1
            wanted = jnp.where(wanted >= 0, wanted // self.per_rank * self._num_offers + places, -1)
        send = functools.partial(fetch, most_takers=self.domain_size - 1, may_repeat=False)
        return [send(x, wanted, self.layout) for x in offered]
