"""Which products the Hopper kernels serve, and the calls to them.

xla_ffi/handlers/matmul_handlers.cc receives the calls, and xla_ffi/matmul has the kernels.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.core import ShapedArray

from jax_ep.matmul import activations, dtypes, stacks
from jax_ep.matmul.product import Product
from jax_ep.matmul.stacks import Stacks
from jax_ep.runtime import build, native

SIDE_MULTIPLE = 8  # Tensor copies need rows that start 16 bytes apart.
TILE_WIDTH = 256  # As in xla_ffi/matmul/matmul.h.
_FLOAT32 = np.dtype(np.float32)


def find_obstacle(product: Product, first: ShapedArray, second: ShapedArray) -> str | None:
    if (gpu := _local_gpu()) is None:
        return "this process has no GPU to fit them to"
    if gpu.compute_capability != "9.0":
        return f"they need a Hopper GPU, and this is an {gpu.device_kind}"
    if any(product.scaled):
        return "they do not take FP8 factors with block scales"
    if (wide := dtypes.of_sums(first.dtype, second.dtype, product.dtype)) != _FLOAT32:
        return f"they sum in float32, and this product needs {wide}"
    common = dtypes.holding(first.dtype, second.dtype)
    if common == _FLOAT32 and jnp.bfloat16 not in (first.dtype, second.dtype):
        if first.dtype != second.dtype:
            return "float16 cannot hold the gradient of the result. Cast rows and w to bfloat16"
        return "the product is in float32. Cast both rows and w to bfloat16 or float16"
    if odd := [size for x in (first, second) for size in x.shape[1:] if size % SIDE_MULTIPLE]:
        return (
            f"w has a side of {min(odd)}. Pad its last two dimensions to multiples of "
            f"{SIDE_MULTIPLE}"
        )
    try:
        _load_kernels(gpu)
    except native.KernelsUnavailable as reason:
        return str(reason)
    return None


def multiply(
    product: Product, first: Array, second: Array, bounds: Array, bias: Array | None = None
) -> Array:
    common = dtypes.holding(first.dtype, second.dtype)
    if common == _FLOAT32:
        return _multiply_in_parts(product, first, second, bounds, bias)
    first, second = first.astype(common), second.astype(common)
    dtype = common if product.dtype == common else _FLOAT32
    types = [ShapeDtypeStruct(product.shape(first, second, bounds), dtype)]
    if product.name == "weights":
        (result,) = _call("weights", [bounds, first, second], types)
    else:
        rows, w = (first, second) if product.name == "outputs" else (second, first)
        operands = [bounds, rows, w] + ([] if bias is None else [bias.astype(_FLOAT32)])
        (result,) = _call(product.name, operands, types, zero_tail=product.zero_tail)
    return result.astype(product.dtype)


def _multiply_in_parts(
    product: Product, first: Array, second: Array, bounds: Array, bias: Array | None
) -> Array:
    """One factor is bfloat16. The other, a wider result's gradient, is taken as a sum of two."""

    def split(x: Array) -> list[Array]:
        if dtypes.holding(x.dtype, jnp.bfloat16) == jnp.bfloat16:
            return [x]
        # A cast there and back would be optimised away.
        high = lax.reduce_precision(x.astype(_FLOAT32), exponent_bits=8, mantissa_bits=7)
        low = jnp.where(jnp.isfinite(high), x - high, 0)
        return [high.astype(jnp.bfloat16), low.astype(jnp.bfloat16)]

    wide = dataclasses.replace(product, dtype=_FLOAT32)
    high, low = ((a, b, bounds) for a in split(first) for b in split(second))
    return (multiply(wide, *high, bias) + multiply(wide, *low)).astype(product.dtype)


def project(
    rows: Array, w: Stacks, biases: Sequence[Array], bounds: Array, *, dtype: np.dtype
) -> Array:
    return _project("outputs", rows, [w], biases, bounds, dtype, 1, zero_tail=False)[0]


def project_up(
    rows: Array,
    matrices: Sequence[Stacks],
    biases: Sequence[Array],
    bounds: Array,
    *,
    activation: str,
    keep: bool,
    dtype: np.dtype,
) -> tuple[Array, list[Array]]:
    count, number = 1 + keep * len(matrices), _number(activation)
    activated, *preactivations = _project(
        "activation", rows, matrices, biases, bounds, dtype, count, activation=number
    )
    return activated, preactivations


def _project(
    name: str,
    rows: Array,
    matrices: Sequence[Stacks],
    biases: Sequence[Array],
    bounds: Array,
    dtype: np.dtype,
    num_results: int,
    **attributes: Any,
) -> list[Array]:
    parts = list(stacks.split(matrices, [bias.astype(_FLOAT32) for bias in biases], bounds))
    like = ShapeDtypeStruct((len(rows), parts[0].matrices[0].shape[2]), dtype)
    calls = [[part.bounds, rows, *part.matrices, *part.biases] for part in parts]
    return _call_in_turns(name, calls, [like] * num_results, **attributes)


def differentiate_down(
    cotangent: Array,
    down: Stacks,
    preactivations: Sequence[Array],
    row_weights: Array,
    bounds: Array,
    *,
    activation: str,
) -> tuple[list[Array], Array, Array]:
    num_rows, width = preactivations[0].shape
    like = ShapeDtypeStruct((num_rows, width), cotangent.dtype)
    per_tile = ShapeDtypeStruct((-(-width // TILE_WIDTH), num_rows), _FLOAT32)
    types = [like, per_tile, *[like] * len(preactivations)]
    # The gradients replace the preactivations row by row, so a later stack still finds its own.
    gradients, others = list(preactivations), list[Array]()
    for part in stacks.split([down], [], bounds):
        places = [*range(2, len(types)), *range(len(others))]
        weighted, dots, *gradients = _call(
            "activation_grad",
            [part.bounds, cotangent, *part.matrices, row_weights, *gradients, *others],
            types,
            aliases=dict(enumerate(places, 4)),
            activation=_number(activation),
        )
        others = [weighted, dots]
    return gradients, weighted, dots.sum(0)


def sum_inputs(
    cotangents: Sequence[Array], matrices: Sequence[Stacks], bounds: Array, *, dtype: np.dtype
) -> Array:
    parts = list(stacks.split(matrices, [], bounds))
    like = ShapeDtypeStruct((len(cotangents[0]), parts[0].matrices[0].shape[1]), dtype)
    calls = [
        [part.bounds, *itertools.chain(*zip(cotangents, part.matrices, strict=True))]
        for part in parts
    ]
    return _call_in_turns("inputs", calls, [like], zero_tail=False)[0]


def each_weights(
    rows: Array, cotangents: Sequence[Array], bounds: Array, *, dtype: np.dtype
) -> list[Array]:
    like = ShapeDtypeStruct((len(bounds) - 1, rows.shape[1], cotangents[0].shape[1]), dtype)
    return _call("weights", [bounds, rows, *cotangents], [like] * len(cotangents))


# fused.py says what they compute.
FUSED: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (project, project_up, differentiate_down, sum_inputs, each_weights)
}


def _call_in_turns(
    name: str,
    calls: Sequence[Sequence[Array]],
    types: Sequence[ShapeDtypeStruct],
    **attributes: Any,
) -> list[Array]:
    """A launch writes only its groups' rows, so each can write into the results of the last."""
    results: list[Array] = []
    for operands in calls:
        aliases = {len(operands) + i: i for i in range(len(results))}
        results = _call(name, [*operands, *results], types, aliases, **attributes)
    return results


def _call(
    name: str,
    operands: Sequence[Array],
    types: Sequence[ShapeDtypeStruct],
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> list[Array]:
    """`aliases` maps an operand to the result that may take its place."""
    counter = ShapeDtypeStruct((1,), np.uint32)
    call = jax.ffi.ffi_call(
        f"jax_ep_grouped_{name}",
        [counter, *types],
        input_output_aliases={operand: 1 + result for operand, result in (aliases or {}).items()},
    )
    return list(call(*operands, **attributes))[1:]


def _number(activation: str) -> np.int64:
    return np.int64(list(activations.NAMED).index(activation))


def _load_kernels(gpu: Any) -> None:
    native.extension()
    build.check_device(gpu)


def _local_gpu() -> Any:
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
