"""Turns the caller's tokens into a primitive's operands, and its results back into rows."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ep.backends.interface import FP8_GROUP, MAX_ARRAYS, Encoding
from jax_ep.ops.arguments import FLOAT_TYPES, as_array, as_flag, as_matrix, check_rows
from jax_ep.ops.axes import count_devices
from jax_ep.ops.splits import Columns, Split


def choose_encoding(
    wire_dtype: Any = None, fp8: Any = False, power_of_two_scales: Any = False
) -> Encoding:
    fp8 = as_flag("fp8", fp8)
    if as_flag("power_of_two_scales", power_of_two_scales) and not fp8:
        raise ValueError("power_of_two_scales=True needs fp8=True")
    if wire_dtype is None:
        if not fp8:
            return Encoding.EXACT
        return Encoding.POWER_OF_TWO_FP8 if power_of_two_scales else Encoding.FP8
    if fp8:
        raise ValueError(
            "give fp8=True to get rows in FP8, or wire_dtype to get them as x, not both"
        )
    if jnp.dtype(jnp.float8_e4m3fn) != wire_dtype:
        raise ValueError(f"wire_dtype must be None or jnp.float8_e4m3fn; got {wire_dtype!r}")
    return Encoding.THROUGH_FP8


def flatten(x: Any, leading: tuple[int, ...], encoding: Encoding) -> tuple[list[Array], Any]:
    """Checks `x`. Returns its leaves and its structure."""
    named, structure = jax.tree.flatten_with_path(x)
    if encoding.returns_scales and [path for path, _ in named] != [()]:
        raise TypeError(
            f"x must be one array to be quantised; got {type(x).__name__}. Send tokens that "
            "are already quantised, with their scales, through dispatch"
        )
    leaves = []
    for path, leaf in named:
        name = f"x{jax.tree_util.keystr(path)}"
        leaves.append(check_dtype(name, as_array(name, leaf), encoding))
        check_rows(name, leaves[-1], leading, "one row for each row of expert_ids")
    return leaves, structure


def launches(leaves: Sequence[Array], encoding: Encoding) -> list[list[Array]]:
    """The leaves that have columns, as matrices, as many at a time as one operation takes."""
    moving = [as_matrix(leaf) for leaf in leaves if 0 not in leaf.shape[1:]]
    size = MAX_ARRAYS if encoding is Encoding.EXACT else 1
    return [moving[start : start + size] for start in range(0, len(moving), size)]


def unload(
    leaves: Sequence[Array], results: Sequence[Array], encoding: Encoding, capacity: int
) -> list[Any]:
    """Each leaf's rows, or its pair of rows and scales, from the results of all launches."""
    if encoding.returns_scales:
        return [tuple(results)]
    arrived = iter(results)
    shapes = [(capacity, *leaf.shape[1:]) for leaf in leaves]
    return [
        jnp.zeros_like(leaf, shape=shape) if 0 in shape[1:] else next(arrived).reshape(shape)
        for leaf, shape in zip(leaves, shapes, strict=True)
    ]


def sort_by_axes(
    leaves: Sequence[Array], split: Split, encoding: Encoding
) -> list[dict[int, Columns]]:
    """The columns of global leaves, by position. Leaves on the same axes can share a launch."""
    loads: dict[frozenset[Any], dict[int, Columns]] = {}
    for position, leaf in enumerate(leaves):
        columns = split.columns(leaf)
        if encoding is not Encoding.EXACT:
            _check_fp8_groups(leaf, columns)
        loads.setdefault(frozenset(sum(columns, ())), {})[position] = columns
    return list(loads.values())


def _check_fp8_groups(x: Array, columns: Columns) -> None:
    for dim, names in enumerate(columns, 1):
        num_parts = count_devices(names)
        if num_parts > 1 and (run := math.prod(x.shape[dim:]) // num_parts) % FP8_GROUP != 0:
            raise ValueError(
                f"x is split over {names!r} into runs of {run} channels, but {FP8_GROUP} share an "
                f"FP8 scale; make the runs a multiple of {FP8_GROUP}, or do not split the channels"
            )


def check_dtype(name: str, x: Array, encoding: Encoding) -> Array:
    if encoding is not Encoding.EXACT and x.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"{name} must be bfloat16, float16 or float32 to be quantised; got {x.dtype}"
        )
    if encoding.returns_scales and (x.ndim != 2 or x.shape[1] == 0):
        raise ValueError(f"{name} must have shape [tokens, hidden] with hidden >= 1; got {x.shape}")
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{name} holds random keys; send jax.random.key_data({name}) instead")
    is_plain = not jnp.issubdtype(x.dtype, jax.dtypes.extended) and x.dtype != jax.dtypes.float0
    if not is_plain or jax.dtypes.itemsize_bits(x.dtype) not in (8, 16, 32, 64):
        raise TypeError(
            f"{name} must have a dtype of 1 to 8 bytes; got {x.dtype}. Cast it, or pack it in bytes"
        )
    return x
