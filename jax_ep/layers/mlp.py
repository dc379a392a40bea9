"""One rank's round of `moe_mlp`, whose backward pass needs only the preactivations and the plan.

For a row with weight w and activation a, let u be its cotangent times `down` transposed. Then the
gradient of w is <u, a>, that of a is w u, and that of `down` is made of w a and the cotangent. So
the experts' outputs are not kept, and the cotangent travels by a plain dispatch. The rows are not
kept either: the tokens are dispatched again.

In FP8, every product that gives rows has two `Quantized` factors. The matrices' gradients are
products in the dtype of the tokens, of what arrived in FP8.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jax_ep.backends.interface import Encoding, Layout
from jax_ep.layers import entries, overlap
from jax_ep.layers.overlap import together
from jax_ep.matmul import fused, groups, quantized, stacks
from jax_ep.matmul.activations import Activation
from jax_ep.matmul.quantized import Factor, Quantized
from jax_ep.ops import axes, low_latency
from jax_ep.ops.combine import combine
from jax_ep.ops.dispatch import dispatch, dispatch_fp8
from jax_ep.ops.payload import choose_encoding
from jax_ep.ops.plan import Plan
from jax_ep.runtime import session

CHECKPOINT_NAME = "jax_ep_preactivations"
MATRICES = ("gate", "up", "down")
Params = dict[str, Any]  # Arrays, of which the matrices may be `Quantized`.
_Stacked = dict[str, list[Any]]  # Each parameter of the own experts, and then of any borrowed ones.


@dataclasses.dataclass(frozen=True)
class _Options:
    activation: Activation
    wire_dtype: DTypeLike | None
    is_fp8: bool
    overlaps: bool


def serve(
    activation: Activation,
    plan: Plan,
    x: Array,
    weights: Array | None,
    params: Mapping[str, Factor],
    *,
    borrowed: Mapping[str, Factor] | None = None,
    rows: Array | tuple[Array, Array] | None = None,
    wire_dtype: DTypeLike | None = None,
    compute_dtype: DTypeLike | None = None,
) -> Array:
    """Dispatches, applies this rank's experts, and combines. It has first derivatives in reverse.

    The arguments must have been checked.

    Args:
        activation: `params` has a gate if and only if this takes one.
        plan: One rank's.
        x: [T, H].
        weights: float32 [T, K], or None.
        params: Those of the plan's first groups. `Quantized` ones have float32 scales.
        borrowed: With the same keys, those of the remaining groups.
        rows: What the forward pass would get by dispatching `x`, which it then does not do. In FP8
            that is the pair from `dispatch_fp8`. The gradient goes to `x`, and not to these.
        wire_dtype: As in `dispatch`.
        compute_dtype: float8_e4m3fn to multiply in FP8. Anything else means the dtype of `x`.
    """
    is_fp8 = _is_fp8(compute_dtype)
    wire_dtype = jnp.float8_e4m3fn if is_fp8 else wire_dtype
    options = _Options(activation, wire_dtype, is_fp8, session.current().config.overlap)
    sources = [params, borrowed] if borrowed and len(jax.tree.leaves(borrowed)[0]) else [params]
    stacked = {name: [source[name] for source in sources] for name in params}
    # A custom rule must give each gradient its argument's type, so sums over axes stay outside it.
    leaves, structure = jax.tree.flatten((plan, x, weights, stacked, lax.stop_gradient(rows)))
    return _serve(options, *jax.tree.unflatten(structure, axes.align(leaves)))


def plan_and_dispatch(
    x: Array,
    ids: Array,
    layout: Layout,
    *,
    wire_dtype: DTypeLike | None,
    compute_dtype: DTypeLike | None,
) -> tuple[Any, Plan]:
    """The `rows` and the `plan` for `serve`, from one exchange."""
    encoding = Encoding.FP8 if _is_fp8(compute_dtype) else choose_encoding(wire_dtype)
    (rows,), plan = low_latency.on_one_rank(
        ids, [lax.stop_gradient(x)], layout=layout, encoding=encoding, zero_tail=False
    )
    return rows, plan


def _is_fp8(compute_dtype: DTypeLike | None) -> bool:
    return compute_dtype is not None and np.dtype(compute_dtype) == jnp.float8_e4m3fn


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _serve(
    options: _Options, plan: Plan, x: Array, weights: Array | None, params: _Stacked, rows: Any
) -> Array:
    return _forward(options, plan, x, weights, params, rows, keep=False)[0]


def _forward(
    options: _Options,
    plan: Plan,
    x: Array,
    weights: Array | None,
    params: _Stacked,
    rows: Any,
    keep: bool = True,
) -> tuple[Array, Any]:
    """With several chunks, each comes home beside the next one's first product, and the one after
    that arrives beside its second."""
    cast, chunks = _cast(options, params, x), overlap.cut(plan, options.overlaps and rows is None)
    if rows is None:
        rows = _send(options, chunks[0].of(x), chunks[0].plan)
    results, preactivations = [], []
    outputs: Any = None
    for index, chunk in enumerate(chunks):
        bounds = groups.find_bounds(chunk.plan.group_sizes, plan.capacity)
        coming = chunks[index + 1].of(x) if index + 1 < len(chunks) else None
        if index == 0 and options.overlaps:  # The matrices are cast while the first rows travel.
            rows, cast, coming = together(rows, cast, coming)
        activated, kept = fused.project_up(
            Quantized(*rows) if options.is_fp8 else rows,
            [cast[name] for name in _projections(params)],
            _biases(cast),
            bounds,
            activation=options.activation,
            keep=keep,
            dtype=x.dtype,
        )
        preactivations.append(kept)
        if outputs is not None:
            y = combine(outputs, chunks[index - 1].plan, chunks[index - 1].of(weights))
            y, activated, coming = together(y, activated, coming)
            results.append(y)
        bias = [cast["down_bias"]] if "down_bias" in cast else []
        outputs = fused.project(activated, cast["down"], bias, bounds, dtype=x.dtype)
        if coming is not None:
            outputs, rows = together(outputs, _send(options, coming, chunks[index + 1].plan))
    y = combine(outputs, chunks[-1].plan, chunks[-1].of(weights))
    kept = [overlap.merge(plan, chunks, parts) for parts in zip(*preactivations, strict=True)]
    if results:  # Otherwise XLA would keep the parts, and merge them in the backward pass.
        y, kept = together(y, kept)
        y = lax.concatenate([*results, y], 0)
    kept = [checkpoint_name(array, CHECKPOINT_NAME) for array in kept]
    return y, (plan, x, weights, params, kept)


def _send(options: _Options, x: Array, plan: Plan) -> Any:
    if options.is_fp8:
        return dispatch_fp8(x, plan, zero_tail=False)
    return dispatch(x, plan, wire_dtype=options.wire_dtype, zero_tail=False)


def _backward(options: _Options, kept: Any, cotangent: Array) -> tuple[Any, ...]:
    """With overlap, each exchange but the first has products beside it."""
    plan, x, weights, params, preactivations = kept
    cast, bounds = _cast(options, params, x), groups.find_bounds(plan.group_sizes, plan.capacity)
    names = _projections(params)
    end_step = together if options.overlaps else lambda *trees: trees

    sent = fused.quantize(cotangent, block=quantized.ROW_BLOCK) if options.is_fp8 else cotangent
    arrived, row_weights = entries.dispatch_with_weights(sent, weights, plan)
    arrived, cast, x = end_step(arrived, cast, x)
    d_preactivations, weighted, dots, in_fp8 = fused.differentiate_down(
        arrived, cast["down"], preactivations, row_weights, bounds, activation=options.activation
    )
    d_outputs = quantized.dequantize(arrived, x.dtype) if options.is_fp8 else arrived
    gradients: _Stacked = {}
    if "down_bias" in params:
        wide = d_outputs.astype(jnp.float32)
        gradients["down_bias"] = _total(row_weights[:, None] * wide, bounds, params["down_bias"])
        dots += _dot_with_bias(wide, cast["down_bias"], bounds)
    for name, gradient in zip(names, d_preactivations, strict=True):
        if (key := f"{name}_bias") in params:
            gradients[key] = _total(gradient, bounds, params[key])
    rows = None
    if not all(isinstance(stack, Quantized) for name in names for stack in params[name]):
        # With no barrier, XLA would merge this dispatch with the forward one, and keep the rows.
        if not options.overlaps:
            x, d_preactivations = together(x, d_preactivations)
        rows = dispatch(x, plan, wire_dtype=options.wire_dtype, zero_tail=False)
    rows, weighted, dots = end_step(rows, weighted, dots)

    gradients |= _differentiate_matrices(params, weighted, {"down": d_outputs}, bounds)
    d_weights = None if weights is None else entries.return_to_entries(dots, plan)
    gradients, d_weights, factors = end_step(gradients, d_weights, in_fp8 or d_preactivations)
    d_rows = fused.sum_inputs(factors, [cast[name] for name in names], bounds, dtype=x.dtype)
    d_rows, rows = end_step(d_rows, rows)

    rights = dict(zip(names, d_preactivations, strict=True))
    gradients |= _differentiate_matrices(params, rows, rights, bounds)
    d_x = combine(d_rows, plan)
    # The arguments were gathered, while the exchanges leave columns split along Explicit axes.
    leaves, structure = jax.tree.flatten((None, d_x, d_weights, gradients, None))
    return jax.tree.unflatten(structure, axes.gather(leaves))


_serve.defvjp(_forward, _backward)


def _cast(options: _Options, params: _Stacked, x: Array) -> Params:
    """Each matrix stays in its stacks. Biases are small, so each becomes one array."""

    def cast(matrices: Factor) -> Factor:
        if isinstance(matrices, Quantized):
            return matrices
        if options.is_fp8:
            return fused.quantize(matrices, block=quantized.WEIGHT_BLOCK)
        return matrices.astype(x.dtype)

    def join(biases: Sequence[Array]) -> Array:
        joined = lax.concatenate([bias.astype(x.dtype) for bias in biases], 0)
        # The products widen it again, and XLA would skip both casts in some programs.
        return joined if all(bias.dtype == x.dtype for bias in biases) else together(joined)[0]

    return {
        name: list(map(cast, arrays)) if name in MATRICES else join(arrays)
        for name, arrays in params.items()
    }


def _projections(params: Params) -> list[str]:
    return [name for name in ("gate", "up") if name in params]


def _biases(params: Params) -> list[Array]:
    """One for each projection, or none at all."""
    found = [params.get(f"{name}_bias") for name in _projections(params)]
    given = [bias for bias in found if bias is not None]
    return [jnp.zeros_like(given[0]) if bias is None else bias for bias in found] if given else []


def _differentiate_matrices(
    params: _Stacked, left: Any, rights: Mapping[str, Array], bounds: Array
) -> _Stacked:
    """For the matrices that `rights` names. A `Quantized` stack gets None, and needs no `left`."""
    gradients: _Stacked = {name: [] for name in rights}
    for part in stacks.split([params[name] for name in rights], [], bounds):
        pairs = zip(rights, part.matrices, strict=True)
        dtypes = {name: w.dtype for name, w in pairs if not isinstance(w, Quantized)}
        found = {}
        if dtypes:
            dtype = left.dtype if set(dtypes.values()) == {left.dtype} else np.dtype(np.float32)
            cotangents = [rights[name] for name in dtypes]
            results = fused.each_weights(left, cotangents, part.bounds, dtype=dtype)
            found = {name: x.astype(dtypes[name]) for name, x in zip(dtypes, results, strict=True)}
        for name in rights:
            gradients[name].append(found.get(name))
    return gradients


def _total(rows: Array, bounds: Array, biases: Sequence[Array]) -> list[Array]:
    """The gradient of each stack of a bias."""
    if rows.size == 0:
        return list(map(jnp.zeros_like, biases))
    return [
        groups.total(rows, part.bounds, jnp.float32).astype(bias.dtype)
        for bias, part in zip(biases, stacks.split([biases], [], bounds), strict=True)
    ]


def _dot_with_bias(rows: Array, bias: Array, bounds: Array) -> Array:
    return (rows * groups.spread(bias, bounds, len(rows)).astype(rows.dtype)).sum(1)
