"""Groups whose matrices lie in several arrays, such as a rank's own experts and borrowed ones."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import Array

from jax_ep.matmul.quantized import Factor, values_of

# One matrix of every group: the first stack has those of the first groups, and so on.
Stacks = Sequence[Factor]
Biases = Sequence[Array]  # Likewise.


class Part(NamedTuple):
    """The operands for the groups of one stack. Its bounds need not start at row 0."""

    matrices: list[Any]
    biases: list[Array]
    bounds: Array


def split(matrices: Sequence[Stacks], biases: Sequence[Biases], bounds: Array) -> Iterator[Part]:
    """`bounds` covers all the groups."""
    end = 0
    for index, stacks in enumerate(zip(*matrices, strict=True)):
        start, end = end, end + len(values_of(stacks[0]))
        yield Part(list(stacks), [bias[index] for bias in biases], bounds[start : end + 1])
