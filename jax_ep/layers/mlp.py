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
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jax_ep.backends.interface import Encoding, Layout
from jax_ep.layers import entries, overlap
from jax_ep.layers.balance.aside import Step, aside
from jax_ep.layers.balance.copies import Copies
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

    def end_step(self, *trees: Any) -> Any:
        return together(*trees) if self.overlaps else trees

    def lend(self, step: Step, copies: Copies, arrays: Any) -> Any:
        return aside(step, copies, arrays) if self.overlaps else step(copies, arrays)


def serve(
    activation: Activation,
    plan: Plan,
    x: Array,
    weights: Array | None,
    params: Mapping[str, Factor],
    *,
    borrowed: Copies | None = None,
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
        borrowed: The experts of the remaining groups.
        rows: What the forward pass would get by dispatching `x`, which it then does not do. In FP8
            that is the pair from `dispatch_fp8`. The gradient goes to `x`, and not to these.
        wire_dtype: As in `dispatch`.
        compute_dtype: float8_e4m3fn to multiply in FP8. Anything else means the dtype of `x`.
    """
    is_fp8 = _is_fp8(compute_dtype)
    wire_dtype = jnp.float8_e4m3fn if is_fp8 else wire_dtype
    options = _Options(activation, wire_dtype, is_fp8, session.current().config.overlap)
    arrays = plan, x, weights, dict(params), borrowed, lax.stop_gradient(rows)
    # A custom rule must give each gradient its argument's type, so sums over axes stay outside it.
    leaves, structure = jax.tree.flatten(arrays)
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
def _serve(options: _Options, *arrays: Any) -> Array:
    return _forward(False, options, *arrays)[0]


def _forward_and_keep(options: _Options, *primals: Any) -> tuple[Array, Any]:
    y, kept = _forward(True, options, *jax.tree.map(lambda x: x.value, primals))
    # Only the structure of what is kept can hold names.
    trained = {name: () for name, w in primals[3].items() if getattr(w, "perturbed", False)}
    return y, (*kept, trained)


def _forward(
    keep: bool,
    options: _Options,
    plan: Plan,
    x: Array,
    weights: Array | None,
    params: Params,
    copies: Copies | None,
    rows: Any,
) -> tuple[Array, Any]:
    """With overlap, the matrices are cast while the first rows travel.

    Beside a chunk's first product, the chunk before comes home, or else the experts are lent. The
    next chunk arrives beside its second product.
    """
    chunks = overlap.cut(plan, options.overlaps and rows is None)
    coming = [chunk.of(x) for chunk in chunks]
    rows = _send(options, coming.pop(0), chunks[0].plan) if rows is None else rows
    rows, own, coming, lent = options.end_step(rows, _cast(options, params, x), coming, copies)
    borrowed = lent and options.lend(lambda copies, own: copies.borrow(own)[1], lent, own)
    cast = _stack(own, borrowed)

    results, preactivations = [], []
    outputs: Any = None
    for index, chunk in enumerate(chunks):
        bounds = groups.find_bounds(chunk.plan.group_sizes, plan.capacity)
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
        if index > 0:
            results.append(combine(outputs, chunks[index - 1].plan, chunks[index - 1].of(weights)))
        if len(chunks) > 1 and (results or copies):
            results[-1:], activated, coming = together(results[-1:], activated, coming)
        bias = [cast["down_bias"]] if "down_bias" in cast else []
        outputs = fused.project(activated, cast["down"], bias, bounds, dtype=x.dtype)
        if chunk is not chunks[-1]:
            rows = _send(options, coming.pop(0), chunks[index + 1].plan)
            (outputs,), rows = together(together(outputs), rows)  # In FP8, `rows` is two results.

    y = combine(outputs, chunks[-1].plan, chunks[-1].of(weights))
    kept = [overlap.merge(plan, chunks, parts) for parts in zip(*preactivations, strict=True)]
    if results:  # Otherwise XLA would keep the parts, and merge them in the backward pass.
        y, kept = together(y, kept)
        y = lax.concatenate([*results, y], 0)
    kept = [checkpoint_name(array, CHECKPOINT_NAME) for array in kept]
    return y, (plan, x, weights, params, copies, borrowed, kept)


def _send(options: _Options, x: Array, plan: Plan) -> Any:
    if options.is_fp8:
        return dispatch_fp8(x, plan, zero_tail=False)
    return dispatch(x, plan, wire_dtype=options.wire_dtype, zero_tail=False)


def _backward(options: _Options, kept: Any, cotangent: Array) -> tuple[Any, ...]:
    """With overlap, each exchange but the first has products beside it."""
    plan, x, weights, params, copies, borrowed, preactivations, trained = kept
    if isinstance(cotangent, SymbolicZero):
        return (None,) * 6
    bounds, names = groups.find_bounds(plan.group_sizes, plan.capacity), _projections(params)

    sent = fused.quantize(cotangent, block=quantized.ROW_BLOCK) if options.is_fp8 else cotangent
    arrived, row_weights = entries.dispatch_with_weights(sent, weights, plan)
    arrived, own, x = options.end_step(arrived, _cast(options, params, x), x)
    cast = _stack(own, borrowed)
    own_bounds, *spare_bounds = (part.bounds for part in stacks.split([cast["up"]], [], bounds))
    d_preactivations, weighted, dots, in_fp8 = fused.differentiate_down(
        arrived, cast["down"], preactivations, row_weights, bounds, activation=options.activation
    )
    d_outputs = quantized.dequantize(arrived, x.dtype) if options.is_fp8 else arrived
    d_inputs = dict(zip(names, d_preactivations, strict=True))
    terms = {f"{name}_bias": d_inputs[name] for name in names if f"{name}_bias" in params}
    if "down_bias" in params:
        wide = d_outputs.astype(jnp.float32)
        terms["down_bias"] = row_weights[:, None] * wide
        dots += _dot_with_bias(wide, lax.concatenate(cast["down_bias"], 0), bounds)
    d_own, *d_spare = (_total(params, terms, part) for part in (own_bounds, *spare_bounds))
    rows = None
    if not all(isinstance(params[name], Quantized) for name in names):
        # With no barrier, XLA would merge this dispatch with the forward one, and keep the rows.
        if not options.overlaps:
            x, d_inputs = together(x, d_inputs)
        rows = dispatch(x, plan, wire_dtype=options.wire_dtype, zero_tail=False)
    rows, weighted, dots = options.end_step(rows, weighted, dots)

    d_own |= _differentiate_matrices(params, weighted, {"down": d_outputs}, own_bounds)
    for gradients, part in zip(d_spare, spare_bounds, strict=True):
        gradients |= _differentiate_matrices(params, weighted, {"down": d_outputs}, part)
        gradients |= _differentiate_matrices(params, rows, d_inputs, part)
    d_weights = None if weights is None else entries.return_to_entries(dots, plan)
    factors: list[Any] = in_fp8 or [d_inputs[name] for name in names]
    d_spare = [{name: gradients[name] for name in trained} for gradients in d_spare]
    d_own, d_spare, d_weights, factors = options.end_step(d_own, d_spare, d_weights, factors)

    returned = copies and options.lend(Copies.send_home, copies, d_spare)
    d_rows = fused.sum_inputs(factors, [cast[name] for name in names], bounds, dtype=x.dtype)
    d_rows, rows, returned = options.end_step(d_rows, rows, returned)

    d_own |= _differentiate_matrices(params, rows, d_inputs, own_bounds)
    d_x = combine(d_rows, plan)
    d_params = {name: d_own[name] for name in trained}
    if copies:
        d_params = copies.add_returned(d_params, returned)
    d_params = dict.fromkeys(params) | d_params
    # The arguments were gathered, while the exchanges leave columns split along Explicit axes.
    leaves, structure = jax.tree.flatten((None, d_x, d_weights, d_params, None, None))
    return jax.tree.unflatten(structure, axes.gather(leaves))


_serve.defvjp(_forward_and_keep, _backward, symbolic_zeros=True)


def _cast(options: _Options, params: Params, x: Array) -> Params:
    def cast(name: str, array: Factor) -> Factor:
        if isinstance(array, Quantized):
            return array
        if name in MATRICES and options.is_fp8:
            return fused.quantize(array, block=quantized.WEIGHT_BLOCK)
        if name in MATRICES:
            return array.astype(x.dtype)
        # The products take float32 biases, and without a barrier XLA would skip the rounding.
        rounded = array if array.dtype == x.dtype else together(array.astype(x.dtype))[0]
        return rounded.astype(jnp.float32)

    return {name: cast(name, array) for name, array in params.items()}


def _stack(own: Params, borrowed: Params | None) -> _Stacked:
    return {name: [own[name], borrowed[name]] if borrowed else [own[name]] for name in own}


def _projections(params: Params) -> list[str]:
    return [name for name in ("gate", "up") if name in params]


def _biases(params: _Stacked) -> list[list[Array]]:
    """Those of each projection, or none at all."""
    found = [params.get(f"{name}_bias") for name in _projections(params)]
    given = next(filter(None, found), None)
    return [bias or list(map(jnp.zeros_like, given)) for bias in found] if given else []


def _differentiate_matrices(
    params: Params, left: Any, rights: Mapping[str, Array], bounds: Array
) -> Params:
    """For one stack of those that `rights` names. `Quantized` ones get none, and need no `left`."""
    dtypes = {
        name: params[name].dtype for name in rights if not isinstance(params[name], Quantized)
    }
    if not dtypes:
        return {}
    dtype = left.dtype if set(dtypes.values()) == {left.dtype} else np.dtype(np.float32)
    results = fused.each_weights(left, [rights[name] for name in dtypes], bounds, dtype=dtype)
    pairs = zip(dtypes, results, strict=True)
    return {name: x.astype(dtypes[name]) for name, x in pairs}


def _total(params: Params, terms: Mapping[str, Array], bounds: Array) -> Params:
    """The gradients of one stack of the biases that `terms` names."""

    def total(rows: Array) -> Array:
        if rows.size == 0:
            return jnp.zeros_like(rows, shape=(len(bounds) - 1, rows.shape[1]))
        return groups.total(rows, bounds, jnp.float32)

    return {name: total(rows).astype(params[name].dtype) for name, rows in terms.items()}


def _dot_with_bias(rows: Array, bias: Array, bounds: Array) -> Array:
    return (rows * groups.spread(bias, bounds, len(rows)).astype(rows.dtype)).sum(1)
