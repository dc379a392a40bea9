"""Which of a rank's groups serves each entry: that of its expert, or of a copy of that expert."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ep import _compat
from jax_ep.backends.interface import Layout
from jax_ep.layers.balance import slots
from jax_ep.layers.balance.copies import Copies
from jax_ep.layers.balance.lending import Lending
from jax_ep.ops import axes, counting, domains
from jax_ep.ops.all_gather import all_gather
from jax_ep.ops.arguments import as_integer, as_real
from jax_ep.ops.plan import as_num_experts
from jax_ep.runtime import session

DEFAULT_MAX_IMBALANCE = 1.05


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["slots"],
    meta_fields=["num_experts", "num_ranks", "lending"],
)
@dataclasses.dataclass(frozen=True)
class Balance:
    """A rank's groups are its slots and then its spare ones. By default a slot is an expert."""

    slots: Array | None
    num_experts: int
    num_ranks: int
    lending: Lending | None

    @classmethod
    def make(
        cls, experts: axes.Axes, num_experts: Any, given: Any, num_spare: Any, max_imbalance: Any
    ) -> "Balance":
        """Checks the keywords."""
        num_ranks = axes.count_devices(experts)
        num_experts = as_num_experts(num_experts, experts if given is None else ())
        placement = None if given is None else slots.as_slots("slots", given, num_ranks)
        num_slots = num_experts if placement is None else len(placement)
        if placement is not None:
            slots.check_placement(given, num_slots, num_experts)
        num_spare = as_integer("spare_experts", num_spare, least=0)
        if num_spare and session.may_lose_ranks():
            raise ValueError(
                'spare_experts cannot be used with on_failure="continue", because a lost rank '
                "would seem idle; use replicas from place_experts"
            )
        max_imbalance, lending = _as_imbalance(max_imbalance), None
        if num_spare and (domain_size := domains.most_ranks(num_ranks)) > 1:
            # A rank can borrow no more experts than its neighbours have.
            num_spare = min(num_spare, (domain_size - 1) * num_slots // num_ranks)
            lending = Lending(
                num_ranks, num_slots // num_ranks, num_spare, max_imbalance, domain_size
            )
        return cls(placement, num_experts, num_ranks, lending)

    @property
    def num_slots(self) -> int:
        return self.num_experts if self.slots is None else len(self.slots)

    @property
    def num_spare(self) -> int:
        return self.lending.num_spare if self.lending else 0

    @property
    def num_groups(self) -> int:
        return self.num_slots + self.num_ranks * self.num_spare

    def apply(self, ids: Array, params: Any, layout: Layout) -> tuple[Array, Any, Copies | None]:
        """Each entry's group, `params` again, and the experts of any spare groups."""
        if self.slots is None and self.lending is None:
            return ids, params, None
        return jax.jit(Balance._apply, static_argnums=3, inline=True)(self, ids, params, layout)

    def _apply(self, ids: Array, params: Any, layout: Layout) -> tuple[Array, Any, Copies | None]:
        if self.slots is not None:
            ids = slots.reroute(ids, self.slots, self.num_experts, layout)
        if self.lending is None:
            return ids, params, None
        ids, loans = self.lending.reroute(ids, layout)
        # So that both parts of a gradient are summed over data-parallel groups together.
        params = jax.tree.map(functools.partial(axes.vary, _compat.varying_axes(ids)), params)
        sizes = self.lending.per_rank, self.lending.domain_size
        return ids, params, Copies(loans.experts, *sizes, layout)

    def count_routed(self, ids: Array, group_counts: Array, layout: Layout) -> Array:
        """[E]: all ranks' entries for each expert."""
        if self.slots is None and self.lending is None and not session.may_lose_ranks():
            return group_counts.ravel()
        own = counting.count_each(axes.gather([ids])[0], self.num_experts)
        return all_gather(own, layout).sum(axis=0, dtype=jnp.int32)


def _as_imbalance(value: Any) -> float:
    if not as_real("max_imbalance", value) >= 1:
        raise ValueError(
            f"max_imbalance is the busiest rank's rows over the mean, so it must be at least 1; "
            f"got {value}"
        )
    return float(value)
