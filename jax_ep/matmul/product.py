"""What an implementation is asked to compute.

There are three products. All are derivatives of one scalar, the sum over groups g and their rows m
of `inputs[m] @ weights[g] @ outputs[m]`. Each takes two of these factors, in that order, and gives
an array like the third, after which it is named.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ep.matmul.quantized import Quantized

FACTORS = ("inputs", "weights", "outputs")


@dataclasses.dataclass(frozen=True)
class Product:
    """Its operands are two factors, the groups' bounds, any scales, and perhaps a bias [G, F].

    Only "outputs" takes a bias. Of a `Quantized` factor, the values stand in the factor's place.

    Group g is rows `bounds[g]` to `bounds[g + 1]`, and the bounds ascend within the rows. No factor
    is empty. Their dtypes can differ, where one is the cotangent of a result of another dtype.

    A row of "inputs" or "outputs" must get the same bits wherever it lies, whatever the other rows
    are and however many, because `moe` promises that of each token.

    Attributes:
        name: One of `FACTORS`.
        dtype: The result's. Sums are taken in at least float32, and then rounded to it.
        zero_tail: Whether the result's rows past the last group must be zeros.
        scaled: For each of the two factors, whether it has float32 scales. Their blocks are
            128 x 128 in the weights, and 1 x 128 in the others.
    """

    name: str
    dtype: np.dtype
    zero_tail: bool
    scaled: tuple[bool, ...] = (False, False)

    def unpack(self, operands: Sequence[Any]) -> list[Any]:
        """The two factors, each with its scales if it has any, the bounds, and any bias."""
        rest = iter(operands[3:])
        pairs = zip(operands[:2], self.scaled, strict=True)
        factors = [Quantized(x, next(rest)) if is_scaled else x for x, is_scaled in pairs]
        return [*factors, operands[2], *rest]

    def shape(self, first: Any, second: Any, bounds: Any) -> tuple[int, ...]:
        if self.name == "inputs":
            return second.shape[0], first.shape[1]
        if self.name == "weights":
            return bounds.shape[0] - 1, first.shape[1], second.shape[1]
        return first.shape[0], second.shape[2]
