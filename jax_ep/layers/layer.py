"""What any expert layer does around its experts: the plan, the rounds, the load and the mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import get_abstract_mesh

from jax_ep import _compat
from jax_ep.backends.interface import UNROUTED, Layout
from jax_ep.layers import closures, cuts, eager
from jax_ep.layers.loop import Loop
from jax_ep.layers.rounds import add_rounds
from jax_ep.layers.tokens import Tokens
from jax_ep.ops import axes, splits
from jax_ep.ops.all_gather import all_gather
from jax_ep.ops.plan import Plan, plan_one_rank
from jax_ep.ops.splits import Columns, Split


class Load(NamedTuple):
    """How a layer's work was spread. For global arrays, over all groups.

    Attributes:
        expert_counts: int32 [E]. The entries that were routed to each expert.
        rank_rows: int32 [R]. The rows that each rank served, without padding.
        rounds: int32 scalar. The rounds that the group, or the one that needed most, took.
    """

    expert_counts: Array
    rank_rows: Array
    rounds: Array


@dataclasses.dataclass(frozen=True)
class Layer:
    """The static arguments. Its methods take `(x, expert_ids, weights, params)`.

    Attributes:
        serve: `(function, plan, x, weights, params) -> y`: one round on one rank.
        function: The caller's part of that, which may close over arrays.
        whole: The layout with room for the worst case.
        capacity: A round's.
    """

    serve: Callable[..., Array]
    function: Any
    whole: Layout
    capacity: int
    precise_gradients: bool
    return_load: bool

    def on_all_ranks(
        self, tokens: Tokens, x: Any, ids: Array, weights: Array | None, params: Any
    ) -> tuple[Array, Load | None]:
        """Axes that do not split tokens stay the compiler's, for it to partition the experts."""
        mesh, split = get_abstract_mesh(), tokens.split
        # Under `vmap`, JAX splits the batch over its `spmd_axis_name`, which must then be manual.
        own = split.tokens + splits.without(tuple(_compat.spmd_axes()), mesh.manual_axes)
        others = splits.without(mesh.axis_names, own + mesh.manual_axes)
        is_partial = axes.count_devices(others) > 1
        manual = own if is_partial else own + others
        columns = Split((), (), split.hidden) if is_partial else None
        shared, rebuild = closures.lift(self.function)

        def on_parts(shared: Any, x: Any, ids: Array, weights: Any, params: Any) -> Any:
            layer = dataclasses.replace(self, function=rebuild(shared))
            y, load = layer.on_one_rank(x, ids, weights, params, columns)
            return y, load and _over_groups(load, splits.without(split.tokens, self.experts))

        def run(shared: Any, x: Any, ids: Array, weights: Any, params: Any) -> Any:
            x, weights = jax.tree.map(tokens.pad, (x, weights))
            trees = shared, x, tokens.pad(ids, UNROUTED), weights, params
            leading = ((), *[tokens.dims] * 3, (self.experts,))
            placed = [
                jax.tree.map(functools.partial(_place, dims, manual), tree)
                for dims, tree in zip(leading, trees, strict=True)
            ]
            # The caller wrote no shard_map, so the experts need not declare what varies.
            y, load = splits.shard_map(
                on_parts,
                wants_check=False,
                in_specs=tuple(splits.spec(*dims) for dims in leading),
                out_specs=(splits.spec(*tokens.dims), splits.spec()),
                axis_names=set(manual if is_partial else ()),
            )(*placed)
            return tokens.trim(y), load

        with closures.explaining_misses():
            return eager.call(run, self.function, shared, x, ids, weights, params)

    def on_one_rank(
        self, x: Any, ids: Array, weights: Array | None, params: Any, columns: Split | None = None
    ) -> tuple[Array, Load | None]:
        """`columns` has no token axes. It keeps the exchanges from gathering along the others."""
        leading = ids.shape[:-1]
        x, ids, weights = jax.tree.map(functools.partial(_flatten, len(leading)), (x, ids, weights))
        whole = plan_one_rank(ids, self.whole, columns)
        if self.capacity == self.whole.capacity:
            y, count = self.serve(self.function, whole, x, weights, params), jnp.int32(1)
            counts = all_gather(whole.expert_counts, self.whole) if self.return_load else None
        else:
            rounds = cuts.cut(whole, self.capacity)
            y, count = self._serve_all(rounds, x, weights, params), rounds.count
            counts = rounds.expert_counts if self.return_load else None
        load = None if counts is None else self._describe_load(counts, count)
        return y.reshape(*leading, *y.shape[1:]), load

    @property
    def experts(self) -> axes.Axes:
        return self.whole.axis_names

    def _serve_all(self, rounds: cuts.Cuts, x: Any, weights: Array | None, params: Any) -> Array:
        # So that gradients are summed over data-parallel groups once, and not in every round.
        varying = _compat.varying_axes(rounds.first.group_sizes)
        inputs = jax.tree.map(functools.partial(axes.vary, varying), (x, weights, params))

        def serve(plan: Plan) -> list[Array]:
            return [self.serve(self.function, plan, *inputs)]

        loop = Loop(rounds.most_rounds, self.experts, self.precise_gradients)
        return add_rounds(serve, rounds.first, rounds.plan, rounds.count, loop)[0]

    def _describe_load(self, counts: Array, num_rounds: Array) -> Load:
        load = Load(counts.ravel(), counts.sum(axis=1, dtype=jnp.int32), num_rounds)
        return jax.tree.map(functools.partial(axes.declare_equal, self.experts), load)


def _flatten(num_leading: int, x: Array) -> Array:
    if num_leading == 1:
        return x
    # The exchanges would gather along these Explicit axes anyway.
    x = splits.reshard(x, splits.spec(*[()] * num_leading, *splits.typed_axes(x)[num_leading:]))
    return x.reshape(math.prod(x.shape[:num_leading]), *x.shape[num_leading:])


def _place(leading: Columns, manual: axes.Axes, x: Array) -> Array:
    """Of the `manual` axes, only `leading` may split `x`, on its first dimensions."""
    dims = [splits.without(names, manual) for names in splits.typed_axes(x)]
    return splits.reshard(x, splits.spec(*leading, *dims[len(leading) :]))


def _over_groups(load: Load, names: axes.Axes) -> Load:
    if not names:
        return load
    counts, rows, rounds = jax.tree.map(functools.partial(axes.vary, frozenset(names)), load)
    return Load(lax.psum(counts, names), lax.psum(rows, names), lax.pmax(rounds, names))
