"""FP8 in plain JAX, with the same bits as xla_ffi/kernels/fp8.cuh, which gives the formulas.

XLA may replace a division by a multiplication or an approximation, and may round twice on the way
to FP8. Both steps are therefore done in integers here.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_ep.backends.interface import FP8_GROUP, count_fp8_groups

# The least that a block's largest magnitude is taken to be.
TOKEN_FLOOR = 1e-4
LOWEST_FLOOR = 448 * 2.0**-126  # Any lower, and the scale would not be a normal float.

_MANTISSA = (1 << 23) - 1
_INFINITY = 0xFF << 23
_NAN = (1 << 31) - 1


def count_blocks(shape: tuple[int, ...], height: int) -> tuple[int, ...]:
    """The shape of the scales, for blocks of `height` x 128."""
    return *shape[:-2], -(-shape[-2] // height), count_fp8_groups(shape[-1])


def quantize(
    x: Array, *, power_of_two: bool, height: int = 1, floor: float = TOKEN_FLOOR
) -> tuple[Array, Array]:
    """[..., T, H] -> float8_e4m3fn like it, and float32 scales for blocks of `height` x 128."""
    *leading, down, across = count_blocks(x.shape, height)
    padded = *leading, down * height, across * FP8_GROUP
    # Without the barrier, XLA could hand us x as it was before being rounded to its own dtype.
    blocks = lax.optimization_barrier(x).astype(jnp.float32)
    blocks = jnp.pad(blocks, [(0, new - old) for old, new in zip(x.shape, padded, strict=True)])
    blocks = blocks.reshape(*leading, down, height, across, FP8_GROUP)

    largest = jnp.maximum((_bits(blocks) & _NAN).max((-3, -1), keepdims=True), _constant(floor))
    is_finite = largest < _INFINITY
    scales = _divide(largest, _constant(448))
    if power_of_two:
        scales = (scales + _MANTISSA) & ~_MANTISSA
    inverses = _floats(_divide(_constant(1), scales))
    codes = jnp.where(is_finite, _encode(blocks * inverses), 0x7F)
    codes = codes.astype(jnp.uint8).reshape(padded)[..., : x.shape[-2], : x.shape[-1]]
    values = lax.bitcast_convert_type(codes, jnp.float8_e4m3fn)
    return values, _floats(jnp.where(is_finite, scales, _NAN)).squeeze((-3, -1))


def scale(values: Array, scales: Array) -> Array:
    """Each value times its block's scale, in float32."""
    return values.astype(jnp.float32) * _spread(scales, values.shape)


def restore(values: Array, scales: Array, dtype: DTypeLike) -> Array:
    """`scale`, with the kernels' bits for a NaN too."""
    integer = jnp.dtype(f"int{jnp.finfo(dtype).bits}")
    bits = lax.bitcast_convert_type(scale(values, scales).astype(dtype), integer)
    is_nan = jnp.isnan(_spread(scales, values.shape))
    return lax.bitcast_convert_type(jnp.where(is_nan, jnp.iinfo(integer).max, bits), dtype)


def _spread(scales: Array, shape: tuple[int, ...]) -> Array:
    for axis in -2, -1:
        if scales.shape[axis] != shape[axis]:
            scales = lax.slice_in_dim(
                jnp.repeat(scales, FP8_GROUP, axis), 0, shape[axis], axis=axis
            )
    return scales


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _floats(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _constant(value: float) -> Array:
    return jnp.asarray(np.float32(value).view(np.int32))


def _divide(dividend: Array, divisor: Array) -> Array:
    """The bits of the correctly rounded quotient of two positive normal floats, given as bits."""
    rest, step = (dividend & _MANTISSA) | 1 << 23, (divisor & _MANTISSA) | 1 << 23
    is_less = (rest < step).astype(jnp.int32)
    rest <<= is_less
    quotient, rest = jnp.ones_like(rest), rest - step
    for _ in range(4):  # Long division, six bits at a time: the mantissa and one to round by.
        digits, rest = lax.div(rest << 6, step), lax.rem(rest << 6, step)
        quotient = quotient << 6 | digits
    # No quotient of two floats lies exactly halfway between two more, so there are no ties.
    exponent = (dividend >> 23) - (divisor >> 23) + 126 - is_less
    return (exponent << 23) + ((quotient + 1) >> 1)


def _encode(x: Array) -> Array:
    """The E4M3 code of a float32 of at most 448, rounded to nearest even."""
    magnitude = _bits(x) & _NAN
    normal = ((magnitude + (1 << 19) - 1 + (magnitude >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = jnp.round(_floats(magnitude) * 2**9).astype(jnp.int32)
    return jnp.where(magnitude < _constant(2**-6), subnormal, normal) | (_bits(x) >> 24 & 0x80)
