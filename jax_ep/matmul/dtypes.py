"""The dtypes in which a product is taken, summed and returned."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

_NARROWEST_FIRST = [np.dtype(t) for t in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)]


def holding(*dtypes: DTypeLike) -> np.dtype:
    """The narrowest float of 16 bits or more that has the range and precision of them all."""
    wanted = [jnp.finfo(dtype) for dtype in dtypes]
    return next(
        dtype
        for dtype in _NARROWEST_FIRST
        if all(jnp.finfo(dtype).maxexp >= x.maxexp for x in wanted)
        and all(jnp.finfo(dtype).nmant >= x.nmant for x in wanted)
    )


def of_sums(*dtypes: DTypeLike) -> np.dtype:
    return holding(jnp.float32, *dtypes)


def choose(rows: np.dtype, w: np.dtype, preferred: np.dtype | None) -> tuple[np.dtype, np.dtype]:
    """The dtype to which both factors are cast, and the result's."""
    factors = holding(rows, w)
    # As in `lax.ragged_dot`, this pair stays in 16 bits, unless the caller asks for more.
    is_mixed = {rows.name, w.name} == {"bfloat16", "float16"}
    if is_mixed and (preferred is None or preferred == jnp.bfloat16):
        factors = np.dtype(jnp.bfloat16)
    return factors, factors if preferred is None else preferred


def as_float(name: str, value: Any) -> np.dtype:
    try:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(value))
    except TypeError as error:
        raise TypeError(f"{name} must be a dtype; got {value!r}") from error
    if not jnp.issubdtype(dtype, jnp.floating) or float(jnp.finfo(dtype).min) > 0:
        raise TypeError(f"{name} must be a signed floating-point dtype; got {dtype}")
    return dtype
