"""What any expert layer does around its experts: the plan, the rounds, the load and the mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec, get_abstract_mesh

from jax_ep import _compat
from jax_ep.backends.interface import UNROUTED, Layout
from jax_ep.layers import closures, cuts, eager
from jax_ep.layers.balance.copies import Copies
from jax_ep.layers.balance.groups import Balance
from jax_ep.layers.loop import Loop
from jax_ep.layers.rounds import add_rounds
from jax_ep.layers.tokens import Tokens
from jax_ep.ops import axes, splits
from jax_ep.ops.all_gather import all_gather
from jax_ep.ops.arguments import as_flag, as_integer
from jax_ep.ops.plan import Plan, choose_capacity, lay_out, plan_one_rank
from jax_ep.ops.splits import Columns, Split

DEFAULT_CAPACITY_FACTOR = 1.25
# Up to here, `low_latency_dispatch` beats the separate calls, and its worst case is small.
_FEW_TOKENS_PER_RANK, _FEW_TOKENS_PER_GROUP = 256, 4096


class Load(NamedTuple):
    """How a layer's work was spread, as `return_load=True` returns it.

    Inside `shard_map` it is the same on all ranks of a group. On global arrays the counts are
    summed over the groups, which costs an all-reduce if there are several.

    Attributes:
        expert_counts: int32 [E]. The entries that were routed to each expert. They are by expert
            even with `slots` or `spare_experts`.
        rank_rows: int32 [R]. The rows that each rank served, without padding. They add up to less
            than the entries only if an expert had no slot.
        rounds: int32 scalar. The rounds that the group took, or the group that needed most.
    """

    expert_counts: Array
    rank_rows: Array
    rounds: Array


@dataclasses.dataclass(frozen=True)
class Layer:
    """The static arguments.

    Attributes:
        serve: `(function, plan, x, weights, params, *, borrowed) -> y`: one round on one rank.
            `borrowed` is None, or has the parameters of the groups after those of `params`.
        serve_borrows: Whether `borrowed` is instead the `Copies`, which `serve` then makes itself.
        function: The caller's part of that, which may close over arrays.
        tokens: None if the arrays are one rank's.
        whole: The layout with room for the worst case. Its experts are those of `balance`.
        capacity: A round's.
        plan_and_dispatch: None, or `(x, ids, layout) -> (rows, plan)`, if there is one round of few
            tokens. `serve` then gets the `rows` too.
    """

    serve: Callable[..., Array]
    serve_borrows: bool
    function: Any
    tokens: Tokens | None
    balance: Balance
    whole: Layout
    capacity: int
    precise_gradients: bool
    return_load: bool
    plan_and_dispatch: Callable[..., tuple[Any, Plan]] | None

    @classmethod
    def make(
        cls,
        serve: Callable[..., Array],
        function: Any,
        ids: Array,
        experts: axes.Axes,
        tokens: Tokens | None,
        *,
        balance: Balance,
        capacity: Any,
        capacity_factor: Any,
        alignment: Any,
        backend: Any,
        precise_gradients: Any,
        return_load: Any,
        plan_and_dispatch: Callable[..., tuple[Any, Plan]] | None = None,
        serve_borrows: bool = False,
    ) -> "Layer":
        """Checks the keywords."""
        top_k, split = ids.shape[-1], tokens.split if tokens else None
        num_tokens = tokens.num_per_rank if tokens else ids.size // top_k
        are_few = plan_and_dispatch is not None and num_tokens <= _FEW_TOKENS_PER_RANK
        if capacity is not None:
            capacity = as_integer("capacity", capacity, least=1)
        elif capacity_factor is None:
            takes_all = are_few and num_tokens * balance.num_ranks <= _FEW_TOKENS_PER_GROUP
            capacity_factor = None if takes_all else DEFAULT_CAPACITY_FACTOR
        entries, num_groups = num_tokens * top_k, balance.num_groups
        whole = lay_out(ids, experts, split, num_groups, alignment, backend, num_entries=entries)
        capacity = choose_capacity(whole, entries, capacity, capacity_factor)
        capacity = min(max(capacity, cuts.least_capacity(whole, top_k)), whole.capacity)
        return cls(
            serve,
            serve_borrows,
            function,
            tokens,
            balance,
            whole,
            capacity,
            as_flag("precise_gradients", precise_gradients),
            as_flag("return_load", return_load),
            plan_and_dispatch if are_few and capacity == whole.capacity else None,
        )

    @property
    def experts(self) -> axes.Axes:
        return self.whole.axis_names

    @property
    def num_given_experts(self) -> int:
        """What the caller's parameters lead with."""
        return self.balance.num_slots // (1 if self.tokens else self.whole.num_ranks)

    def on_all_ranks(
        self,
        tokens: Tokens,
        arrays: tuple[Any, Array, Array | None, Any],
        summed_axes: axes.Axes = (),
        param_specs: Any = None,
        adapt: Callable[[Any], Any] = lambda params: params,
    ) -> tuple[Array, Load | None]:
        """Axes that split neither tokens nor the sum stay the compiler's, for the experts to use.

        Args:
            tokens: How they are dealt.
            arrays: As for `on_one_rank`, but global.
            summed_axes: Those whose devices each compute a term of the result.
            param_specs: How each parameter is split. By default, only over the expert axes.
            adapt: What each device does to its parameters first.
        """
        mesh, split = get_abstract_mesh(), tokens.split
        # Under `vmap`, JAX splits the batch over its `spmd_axis_name`, which must then be manual.
        own = split.tokens + summed_axes
        own += splits.without(tuple(_compat.spmd_axes()), mesh.manual_axes)
        others = splits.without(mesh.axis_names, own + mesh.manual_axes)
        is_partial = axes.count_devices(others) > 1
        manual = own if is_partial else own + others
        columns = Split((), (), splits.without(split.hidden, own)) if is_partial else None
        shared, rebuild = closures.lift(self.function)
        trees = (shared, self.balance), *arrays
        specs = (
            _for_each_leaf(trees[0], ()),
            *_for_each_leaf(arrays[:3], tokens.dims),
            _for_each_leaf(arrays[3], (self.experts,)) if param_specs is None else param_specs,
        )
        result_dims = (summed_axes, *tokens.dims) if summed_axes else tokens.dims
        dtypes = [x.dtype for x in jax.tree.leaves(trees)]

        def on_parts(*parts: Any) -> Any:
            pairs = zip(jax.tree.leaves(parts), dtypes, strict=True)
            leaves = [x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs]
            whole, x, ids, weights, params = jax.tree.unflatten(jax.tree.structure(parts), leaves)
            layer = dataclasses.replace(self, function=rebuild(whole[0]), balance=whole[1])
            y, load = layer.on_one_rank(x, ids, weights, adapt(params), columns)
            groups = splits.without(split.tokens, self.experts)
            return y[None] if summed_axes else y, load and _over_groups(load, groups)

        def run(shared: Any, x: Any, ids: Array, weights: Any, params: Any) -> Any:
            x, weights = jax.tree.map(tokens.pad, (x, weights))
            if is_partial and jax.default_backend() == "cpu":
                shared, params = jax.tree.map(_widen, (shared, params))
            trees = shared, x, tokens.pad(ids, UNROUTED), weights, params
            # The caller wrote no shard_map, so the experts need not declare what varies.
            y, load = splits.shard_map(
                on_parts,
                wants_check=False,
                in_specs=specs,
                out_specs=(splits.spec(*result_dims), splits.spec()),
                axis_names=set(manual if is_partial else ()),
            )(*jax.tree.map(functools.partial(_place, manual), trees, specs))
            return tokens.trim(lax.reduce_sum(y, [0]) if summed_axes else y), load

        with closures.explaining_misses():
            return eager.call(run, self.function, *trees)

    def on_one_rank(
        self, x: Any, ids: Array, weights: Array | None, params: Any, columns: Split | None = None
    ) -> tuple[Array, Load | None]:
        """`columns` has no token axes. It keeps the exchanges from gathering along the others."""
        leading = ids.shape[:-1]
        x, ids, weights = jax.tree.map(functools.partial(_flatten, len(leading)), (x, ids, weights))
        groups, params, borrowed = self.balance.apply(ids, params, self.whole)
        if borrowed and not self.serve_borrows:
            params, borrowed = jax.jit(Copies.borrow, inline=True)(borrowed, params)
        inputs, serve = (x, weights, params, borrowed), self._serve
        if self.plan_and_dispatch and columns is None:
            rows, whole = self.plan_and_dispatch(x, groups, self.whole)
            serve = functools.partial(serve, rows=rows)
        else:
            whole = plan_one_rank(groups, self.whole, columns)
        if self.capacity == self.whole.capacity:
            y, count = serve(whole, inputs), jnp.int32(1)
            counts = all_gather(whole.expert_counts, self.whole) if self.return_load else None
        else:
            rounds = cuts.cut(whole, self.capacity)
            y, count = self._serve_all(rounds, inputs), rounds.count
            counts = rounds.expert_counts if self.return_load else None
        load = None if counts is None else self._describe_load(ids, counts, count)
        return y.reshape(*leading, *y.shape[1:]), load

    def _serve(self, plan: Plan, inputs: Any, **rows: Any) -> Array:
        *arrays, borrowed = inputs
        return self.serve(self.function, plan, *arrays, borrowed=borrowed, **rows)

    def _serve_all(self, rounds: cuts.Cuts, inputs: Any) -> Array:
        # So that gradients are summed over data-parallel groups once, and not in every round.
        varying = _compat.varying_axes(rounds.first.group_sizes)
        inputs = jax.tree.map(functools.partial(axes.vary, varying), inputs)

        def serve(plan: Plan) -> list[Array]:
            return [self._serve(plan, inputs)]

        loop = Loop(rounds.most_rounds, self.experts, self.precise_gradients)
        return add_rounds(serve, rounds.first, rounds.plan, rounds.count, loop)[0]

    def _describe_load(self, ids: Array, counts: Array, num_rounds: Array) -> Load:
        """`counts` has the rows of each rank's groups."""
        routed = self.balance.count_routed(ids, counts, self.whole)
        load = Load(routed, counts.sum(axis=1, dtype=jnp.int32), num_rounds)
        return jax.tree.map(functools.partial(axes.declare_equal, self.experts), load)


def _flatten(num_leading: int, x: Array) -> Array:
    if num_leading == 1:
        return x
    # The exchanges would gather along these Explicit axes anyway.
    x = splits.reshard(x, splits.spec(*[()] * num_leading, *splits.typed_axes(x)[num_leading:]))
    return x.reshape(math.prod(x.shape[:num_leading]), *x.shape[num_leading:])


def _for_each_leaf(tree: Any, dims: Columns) -> Any:
    return jax.tree.map(lambda _: splits.spec(*dims), tree)


def _place(manual: axes.Axes, x: Array, wanted: PartitionSpec) -> Array:
    """Of the `manual` axes, only those in `wanted` may split `x`."""
    dims = [splits.without(names, manual) for names in splits.typed_axes(x)]
    return splits.reshard(x, splits.spec(*splits.axes_of(wanted), *dims[len(wanted) :]))


def _widen(x: Array) -> Array:
    """On CPU, XLA aborts on the sum of a bfloat16 gradient in a `shard_map` over only some axes."""
    return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x


def _over_groups(load: Load, names: axes.Axes) -> Load:
    if not names:
        return load
    counts, rows, rounds = jax.tree.map(functools.partial(axes.vary, frozenset(names)), load)
    return Load(lax.psum(counts, names), lax.psum(rows, names), lax.pmax(rounds, names))
