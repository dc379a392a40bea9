"""What lets `moe_mlp` compute while its tokens travel, with `Config(overlap=True)`.

XLA keeps one exchange in flight. So a pass is a series of steps, each with an exchange and some
products that do not need it, and `together` stands between the steps. Several results of one
exchange pass a barrier of their own first. The products beside it then need one too, or else XLA
may wait for the exchange before it starts them.

The forward pass gets such pairs by cutting its tokens into chunks. A row's bits do not depend on
the other rows, but the weights' gradients are sums in the order of the rows. So the backward pass
is not cut, and the preactivations are kept in the order of the whole plan.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

from jax_ep import _compat
from jax_ep.layers import cuts, entries
from jax_ep.ops import axes
from jax_ep.ops.plan import Plan

_MOST_CHUNKS = 4
# Each chunk reads all the matrices again, and leaves a short last tile in every group.
_LEAST_ROWS_PER_EXPERT = 512


class Chunk(NamedTuple):
    """A span of every rank's tokens, with a plan of its own."""

    tokens: slice
    plan: Plan

    def of(self, array: Array | None) -> Any:
        return None if array is None else array[self.tokens]


def cut(plan: Plan, overlaps: bool) -> list[Chunk]:
    """A chunk has the plan's capacity, since any of them may hold all of the rows."""
    (num_ranks, num_tokens, top_k), layout = plan._entry_rows.shape, plan._layout
    usual_rows = min(num_tokens * top_k, plan.capacity) // layout.num_local_experts
    count = min(usual_rows // _LEAST_ROWS_PER_EXPERT, _MOST_CHUNKS)
    if not overlaps or num_ranks == 1 or count < 2:
        return [Chunk(slice(None), plan)]

    def make(start: int, end: int) -> Chunk:
        part = cuts.narrow(plan, jnp.int32(start), jnp.int32(end), plan.capacity)
        owners, rows = part._owners[start:end], part._entry_rows[:, start:end]
        return Chunk(slice(start, end), dataclasses.replace(part, _owners=owners, _entry_rows=rows))

    bounds = [num_tokens * index // count for index in range(count + 1)]
    return list(itertools.starmap(make, itertools.pairwise(bounds)))


def merge(plan: Plan, chunks: Sequence[Chunk], parts: Sequence[Array]) -> Array:
    """From an array of rows for each chunk to one in the order of `plan`."""
    if len(chunks) == 1:
        return parts[0]
    # Padding must be finite, because the backward pass multiplies it by zero.
    make: Any = jnp.zeros_like if plan._layout.alignment > 1 else axes.allocate_like
    whole = make(parts[0])
    for chunk, part in zip(chunks, parts, strict=True):
        rows = entries.place_in_rows(plan._entry_rows[:, chunk.tokens], chunk.plan, -1)
        whole = entries.scatter(whole, rows, part)
    return whole


def together(*trees: Any) -> Any:
    """`lax.optimization_barrier`, except that it keeps nothing alive that is not used after it."""
    leaves, structure = jax.tree.flatten(trees)
    return jax.tree.unflatten(structure, _together_p.bind(*leaves))


def _drop_unused(are_used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    equation = others[-1]  # From jax 0.12 on, the live inputs come before it.
    operands = list(itertools.compress(equation.invars, are_used))
    results = list(itertools.compress(equation.outvars, are_used))
    return are_used, equation.replace(invars=operands, outvars=results) if results else None


_together_p = Primitive("jax_ep_together")
_together_p.multiple_results = True
_together_p.def_abstract_eval(lambda *types: types)
batching.primitive_batchers[_together_p] = lambda xs, dims: (_together_p.bind(*xs), dims)
partial_eval.dce_rules[_together_p] = _drop_unused
_compat.register_eager(_together_p)
mlir.register_lowering(_together_p, mlir.lower_fun(lambda *xs: lax.optimization_barrier(xs)))
