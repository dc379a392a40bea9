"""`moe`: the whole layer around the caller's own experts."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ep.layers.balance.groups import DEFAULT_MAX_IMBALANCE, Balance
from jax_ep.layers.layer import Layer
from jax_ep.layers.tokens import deal
from jax_ep.ops import axes, payload
from jax_ep.ops.arguments import FLOAT_TYPES, as_array, as_flag, as_weights
from jax_ep.ops.combine import combine
from jax_ep.ops.dispatch import dispatch
from jax_ep.ops.plan import Plan, as_ids


def moe(
    x: Any,
    expert_ids: ArrayLike,
    weights: ArrayLike | None,
    expert_fn: Callable[[Any, Any, Array], Array],
    params: Any,
    *,
    num_experts: int,
    axis_name: Hashable | tuple[Hashable, ...],
    capacity: int | None = None,
    capacity_factor: float | None = None,
    alignment: int = 1,
    backend: str = "auto",
    wire_dtype: DTypeLike | None = None,
    zero_tail: bool = True,
    token_axes: Hashable | tuple[Hashable, ...] | PartitionSpec | None = None,
    hidden_axes: Hashable | tuple[Hashable, ...] | None = None,
    return_load: bool = False,
    precise_gradients: bool = True,
    spare_experts: int = 0,
    max_imbalance: float = DEFAULT_MAX_IMBALANCE,
    slots: ArrayLike | None = None,
) -> Any:
    """Returns `y[t] = sum(weights[t, k] * expert(expert_ids[t, k], x[t]) for k in range(K))`.

    It is `plan`, `dispatch`, `expert_fn` and `combine`, and takes their keywords. It never drops a
    token: those that do not fit in the capacity are served in further rounds, as
    docs/training.md#capacity-and-rounds explains. It has derivatives of every order, in forward and
    reverse mode, if `expert_fn` has. Under `vmap`, all members of the batch run as many rounds as
    the one that needs most.

    A token's bits depend only on that token, its routing and the parameters. Other tokens, padding,
    the capacity and, within one NVLink domain, the rank that it comes from do not change them.
    `spare_experts` and `slots` may change the rounding. `expert_fn` must have that property too:
    `grouped_matmul` has it, but an ordinary matmul may be tuned differently for each capacity. If
    the experts' width is split over more than two devices, XLA adds their terms, in an order that
    can depend on the token's position.

    These rules apply to `expert_fn`:

    - It must act on each row alone, because an expert's rows may be spread over several rounds. It
      may change their width and dtype. It should read the capacity from `len(rows)`.
    - It also sees padding and tail rows, which are zeros with zero cotangents. It and its
      derivative must be finite there, so give a norm its epsilon. With `zero_tail=False` the tail
      is unspecified.
    - It may close over arrays that all experts share, and they get gradients. Callbacks in it run
      in every round, and again when a round is recomputed.
    - Inside `shard_map` it may use collectives, such as a `psum` over a tensor axis.
    - On global arrays it runs in a `shard_map` over the token axes. Along other axes its arguments
      are still global, so weights that are split over a tensor axis need no collective of yours,
      though `grouped_matmul` needs that axis to be Explicit.
    - With `spare_experts` it is called a second time, with the borrowed parameters and rows, so it
      must take the number of experts from its arguments. An unused spare slot holds zeros and has
      no rows.

    Args:
        x: An array, or a pytree of them, with the leading dimensions of `expert_ids` and any more.
        expert_ids: Integers [..., K], with one or more leading dimensions. An id outside [0, E)
            routes nowhere.
        weights: Floats [..., K], or None for ones.
        expert_fn: `(params, rows, group_sizes) -> rows`, for one rank's experts, even if the
            arguments of `moe` are global.
        params: A pytree of arrays of any dtype. Each leads with the expert dimension, which is
            E / R inside a `shard_map` over `axis_name`, and otherwise E.
        capacity: Rows per rank and round. It is lowered to the worst case, and raised to hold one
            token from each rank: with P rows of padding at worst, to `P + max(R * K, P / 2)`.
        capacity_factor: Instead of `capacity`, as in `plan`. The default is 1.25.
        token_axes: As in `plan`, or a `PartitionSpec` of the leading dimensions. By default, Auto
            axes are guessed as in docs/training.md#meshes. Global tokens are flattened on each
            device. If they do not divide among the devices they are padded, which may move them.
        return_load: Returns `(y, load)`, with a `Load`.
        precise_gradients: Whether 16-bit gradients carry their rounding error from round to round.
            That takes one more copy of the gradients of `x` and `params`, or two if more than 1024
            rounds are possible. With `False` they are rounded after every round.
        spare_experts: How many experts each rank may borrow, in this call, from busier ranks of its
            NVLink domain. Parameters travel in their own dtype, which must have 1 to 8 bytes.
            `moe`, unlike `moe_mlp`, gathers them along any mesh axis that is left to the compiler.
        max_imbalance: Ranks borrow if the busiest has more than so many times their mean of rows.
        slots: Integers [num_slots], whole on every rank, as from `place_experts`: the expert in
            each slot, or -1. `params` then lead with slots, and E need not be a multiple of R. An
            expert without a slot is a `ValueError`. If `slots` is traced, that expert's entries
            add zero instead.

    Returns:
        The leading dimensions, with the dtype and the other dimensions of `expert_fn`'s result.
    """
    experts, ids = axes.expert_axes(axis_name), as_ids(expert_ids, any_leading=True)
    leaves, structure = payload.flatten(x, ids.shape[:-1], payload.choose_encoding(wire_dtype))
    weights = None if weights is None else as_weights(weights, ids.shape)
    if not callable(expert_fn):
        raise TypeError(
            "expert_fn must be a function of (params, rows, group_sizes); got "
            f"{type(expert_fn).__name__}"
        )
    tokens = deal(experts, [ids, *leaves], token_axes, hidden_axes, bool(jax.tree.leaves(params)))
    balance = Balance.make(experts, num_experts, slots, spare_experts, max_imbalance)
    flags: dict[str, Any] = {"wire_dtype": wire_dtype, "zero_tail": as_flag("zero_tail", zero_tail)}
    layer = Layer.make(
        functools.partial(_serve, num_spare=balance.num_spare, **flags),
        expert_fn,
        ids,
        experts,
        tokens,
        balance=balance,
        capacity=capacity,
        capacity_factor=capacity_factor,
        alignment=alignment,
        backend=backend,
        precise_gradients=precise_gradients,
        return_load=return_load,
    )
    params = _as_params(params, layer.num_given_experts)
    arrays = jax.tree.unflatten(structure, leaves), ids, weights, params
    y, load = layer.on_all_ranks(tokens, arrays) if tokens else layer.on_one_rank(*arrays)
    return (y, load) if return_load else y


def _as_params(params: Any, num_experts: int) -> Any:
    def check(path: Any, leaf: Any) -> Array:
        name = f"params{jax.tree_util.keystr(path)}"
        array = as_array(name, leaf)
        if array.shape[:1] != (num_experts,):
            raise ValueError(
                f"{name} must have shape [{num_experts}, ...], one entry for each expert or slot "
                f"(inside shard_map, for each of this rank's); got {array.shape}. Let expert_fn "
                "close over what all experts share"
            )
        return array

    return jax.tree.map_with_path(check, params)


def _serve(
    expert_fn: Callable[[Any, Any, Array], Array],
    plan: Plan,
    x: Any,
    weights: Array | None,
    params: Any,
    *,
    borrowed: Any,
    num_spare: int,
    wire_dtype: DTypeLike | None,
    zero_tail: bool,
) -> Array:
    rows = dispatch(x, plan, wire_dtype=wire_dtype, zero_tail=zero_tail)
    apply = functools.partial(_apply, expert_fn, plan.capacity)
    if not num_spare:
        return combine(apply(params, rows, plan.group_sizes), plan, weights, zero_tail=zero_tail)

    # Joining the parameters would copy them all. So the rows are divided instead.
    own_sizes, spare_sizes = jnp.split(plan.group_sizes, [len(plan.group_sizes) - num_spare])
    start = own_sizes.sum(dtype=jnp.int32)
    is_own = lax.iota(jnp.int32, plan.capacity) < start
    own_rows = jax.tree.map(lambda x: _choose(is_own, x, jnp.zeros_like(x)), rows)
    others = jax.tree.map(
        lambda x: jnp.roll(_choose(is_own, jnp.zeros_like(x), x), -start, 0), rows
    )
    own, spare = apply(params, own_rows, own_sizes), apply(borrowed, others, spare_sizes)
    results = _choose(is_own, own, jnp.roll(spare, start, 0))
    return combine(results, plan, weights, zero_tail=zero_tail)


def _choose(is_first: Array, first: Array, second: Array) -> Array:
    return jnp.where(is_first.reshape(-1, *[1] * (first.ndim - 1)), first, second)


def _apply(expert_fn: Callable[[Any, Any, Array], Array], num_rows: int, *arguments: Any) -> Array:
    with jax.named_scope("jax_ep_experts"):
        rows = as_array("the result of expert_fn", expert_fn(*arguments))
    if rows.shape[:1] != (num_rows,):
        raise ValueError(
            f"expert_fn must return one row for each of the {num_rows} that it is given; "
            f"got shape {rows.shape}"
        )
    if rows.dtype not in FLOAT_TYPES:
        raise TypeError(f"expert_fn must return bfloat16, float16 or float32; got {rows.dtype}")
    return rows
