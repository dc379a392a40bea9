"""How a layer's global tokens, of any leading dimensions, are dealt to the devices."""

import dataclasses
import math
import re
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec, get_abstract_mesh

from jax_ep import _compat
from jax_ep.ops import splits
from jax_ep.ops.axes import Axes, count_devices
from jax_ep.ops.splits import Columns, Split
from jax_ep.runtime.errors import FallbackWarning

# An Auto axis does not show in any type, so only the words of its name tell what it splits.
_TENSOR_WORDS = {"tensor", "model", "tp", "mp", "mlp"}
_MODEL_WORDS = _TENSOR_WORDS | {"stage", "pipeline", "pp"}
_SEQUENCE_WORDS = {"context", "sequence", "seq", "cp", "sp"}
_BATCH_WORDS = {"data", "batch", "dp", "ddp", "fsdp", "hsdp", "replica", "replicas", "replicate"}


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The leading dimensions of a layer's global arrays.

    Attributes:
        shape: Their sizes.
        dims: The mesh axes that split each while the layer runs.
        typed: The Explicit axes that split each in the caller's arrays.
        split: The same axes as `dims`, for tokens in one dimension.
    """

    shape: tuple[int, ...]
    dims: Columns
    typed: Columns
    split: Split

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return _round_up(self.shape, self.dims)

    @property
    def num_per_rank(self) -> int:
        return math.prod(self.padded_shape) // self.split.num_parts

    def pad(self, x: Array, value: int = 0) -> Array:
        """Makes the tokens divide among the devices."""
        if self.shape == self.padded_shape:
            return x
        widths = [(0, new - old) for old, new in zip(self.shape, self.padded_shape, strict=True)]
        widths += [(0, 0)] * (x.ndim - len(widths))
        return jnp.pad(self._reshard_uneven(x), widths, constant_values=x.dtype.type(value))

    def trim(self, y: Array) -> Array:
        if self.shape == self.padded_shape:
            return y
        return self._reshard_uneven(self._reshard_uneven(y)[*map(slice, self.shape)], self.typed)

    def _reshard_uneven(self, x: Array, wanted: Columns | None = None) -> Array:
        """JAX cannot resize a dimension that an Explicit axis splits."""
        dims = list(splits.typed_axes(x))
        for dim, (old, new) in enumerate(zip(self.shape, self.padded_shape, strict=True)):
            if old != new:
                dims[dim] = wanted[dim] if wanted else ()
        return splits.reshard(x, splits.spec(*dims))


def deal(
    experts: Axes, arrays: Sequence[Array], token_axes: Any, hidden_axes: Any, has_params: bool
) -> Tokens | None:
    """`arrays` start with the expert ids. Returns None where they are one rank's already.

    A token's result does not depend on the split, so it is safe to guess where types say nothing.
    """
    shape = arrays[0].shape[:-1]
    typed = splits.typed_axes(splits.most_split(arrays, len(shape)))[: len(shape)]
    known, named = typed, token_axes
    if isinstance(token_axes, PartitionSpec):
        known = _read_spec(token_axes, len(shape))
        named = sum(known, ())
    split = splits.arrange(experts, sum(typed, ()), named, hidden_axes)
    if split is None:
        return None
    tokens = Tokens(shape, _assign(split.tokens, shape, known), typed, split)
    if token_axes is not None:
        return tokens

    guess = _guess_auto_axes(experts, split, has_sequence=len(shape) > 1)
    names = guess + split.tokens
    guessed = Tokens(
        shape, _assign(names, shape, known), typed, Split.of(experts, names, split.hidden)
    )
    if math.prod(guessed.padded_shape) > math.prod(tokens.padded_shape):
        return tokens
    if has_params:
        _warn_of_doubts(guess, names)
    return guessed


def _read_spec(spec: PartitionSpec, num_dims: int) -> Columns:
    dims = tuple(splits.free_axes("token_axes", names) for names in spec)
    if len(dims) > num_dims:
        raise ValueError(
            f"token_axes has {len(dims)} entries, but expert_ids has only {num_dims} dimensions "
            f"before its last; got {spec}"
        )
    return dims + ((),) * (num_dims - len(dims))


def _guess_auto_axes(experts: Axes, split: Split, has_sequence: bool) -> Axes:
    """Those before the expert axes in the mesh, and any for the sequence, but not the model's."""
    mesh = get_abstract_mesh()
    earlier = mesh.axis_names[: min(map(mesh.axis_names.index, experts))]
    return tuple(
        name
        for name in splits.without(mesh.auto_axes, (*experts, *split.hidden, *_compat.spmd_axes()))
        if (name in earlier or (has_sequence and _words(name) & _SEQUENCE_WORDS))
        and not _words(name) & _MODEL_WORDS
    )


def guess_tensor_axes() -> Axes:
    """The Auto axes whose names say that they split the experts' matrices."""
    return tuple(name for name in get_abstract_mesh().auto_axes if _words(name) & _TENSOR_WORDS)


def _warn_of_doubts(guess: Axes, token_axes: Axes) -> None:
    known = _BATCH_WORDS | _SEQUENCE_WORDS
    if doubts := [name for name in guess if count_devices([name]) > 1 and not _words(name) & known]:
        warnings.warn(
            f"jax_ep guesses that the Auto axes {doubts!r} split the tokens, and so gathers "
            f"params along them. If they do, pass token_axes={token_axes!r}. If they split params, "
            "leave them out of token_axes.",
            FallbackWarning,
            stacklevel=1,
        )


def _words(name: Hashable) -> set[str]:
    return set(re.findall("[a-z]+", str(name).lower()))


def _assign(names: Axes, shape: tuple[int, ...], known: Columns) -> Columns:
    """Known axes stay where they are. Each other takes the first dimension that pads least."""
    homes = {name: dim for dim, found in enumerate(known) for name in found if name in names}
    for name in names:
        if _words(name) & _SEQUENCE_WORDS:
            homes.setdefault(name, len(shape) - 1)

    def as_dims(homes: dict[Hashable, int]) -> Columns:
        return tuple(tuple(n for n in names if homes.get(n) == dim) for dim in range(len(shape)))

    for name in splits.without(names, list(homes)):
        sizes = [math.prod(_round_up(shape, as_dims(homes | {name: d}))) for d in range(len(shape))]
        homes[name] = sizes.index(min(sizes))
    return as_dims(homes)


def _round_up(shape: tuple[int, ...], dims: Columns) -> tuple[int, ...]:
    return tuple(n + -n % count_devices(names) for n, names in zip(shape, dims, strict=True))
