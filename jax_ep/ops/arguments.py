"""Checks and conversions that several operations apply to their arguments."""

import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

FLOAT_TYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


def as_array(name: str, value: Any) -> Array:
    if not isinstance(value, jax.Array | np.ndarray) and not hasattr(value, "__array__"):
        raise TypeError(f"{name} must be an array; got {type(value).__name__}")
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        kind = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"{name} must have a dtype that JAX supports; got {kind}") from error
    if not all(isinstance(size, int) for size in array.shape):
        raise TypeError(f"{name} must have a shape known at trace time; got {array.shape}")
    is_on_host = not isinstance(value, jax.Array) and not hasattr(value, "__jax_array__")
    if is_on_host and array.dtype in (np.int32, np.uint32):
        _check_fits(name, np.asarray(value), array.dtype)
    return array


def _check_fits(name: str, integers: np.ndarray, dtype: np.dtype) -> None:
    """Unless x64 is on, JAX keeps only the low half of a 64-bit integer, and says nothing."""
    if integers.dtype == dtype or integers.size == 0:
        return
    for extreme in int(integers.min()), int(integers.max()):
        if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
            raise ValueError(
                f"{name} holds {extreme}, which does not fit the {dtype} that JAX makes of "
                f"{integers.dtype}; turn on jax_enable_x64, or pass smaller values"
            )


def as_integer(name: str, value: Any, *, least: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be a Python int, known at trace time; got {value!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}; got {number}")
    return number


def as_real(name: str, value: Any) -> Any:
    """Returns it as it is, since an int or a Fraction may not fit a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, known at trace time; got {value!r}")
    return value


def as_finite(name: str, value: Any) -> float:
    if not math.isfinite(as_real(name, value)):
        raise ValueError(f"{name} must be finite; got {value}")
    return float(value)


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, known at trace time; got {value!r}")
    return bool(value)


def as_weights(weights: Any, ids_shape: tuple[int, ...]) -> Array:
    weights = as_array("weights", weights)
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        raise TypeError(f"weights must have a floating-point dtype; got {weights.dtype}")
    if weights.shape != ids_shape:
        raise ValueError(
            f"weights must have the shape of expert_ids, {ids_shape}; got {weights.shape}"
        )
    return weights.astype(jnp.float32)


def check_rows(name: str, x: Array, leading: tuple[int, ...], meaning: str) -> None:
    if x.shape[: len(leading)] != leading:
        sizes = ", ".join(map(str, leading))
        raise ValueError(f"{name} must have shape [{sizes}, ...], {meaning}; got {x.shape}")


def as_matrix(x: Array) -> Array:
    return x.reshape(len(x), math.prod(x.shape[1:]))
