"""Makes one exchange, for XLA's schedule, of a step of lending, which has several in a conditional.

XLA cannot schedule its own collectives inside such a step. So the choice waits for the lowering,
which knows the backend.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jax_ep import _compat
from jax_ep.backends import cuda
from jax_ep.layers.balance.copies import Copies
from jax_ep.matmul.primitives import declare_step
from jax_ep.ops import axes

Step = Callable[[Copies, Any], Any]


def aside(step: Step, copies: Copies, arrays: Any) -> Any:
    """`step(copies, arrays)`, on the communication stream if the kernels serve it."""
    if not (axes.are_all_manual() and jax.tree.leaves(arrays)):
        return step(copies, arrays)
    leaves, structure = jax.tree.flatten((copies, arrays))
    types, tree = jax.tree.flatten(jax.eval_shape(step, copies, arrays))
    results = tuple((x.shape, x.dtype) for x in types)
    return jax.tree.unflatten(tree, _bind(*leaves, step=step, structure=structure, results=results))


def _lower(
    is_gpu: bool, ctx: _compat.LoweringContext, *operands: Any, step: Step, structure: Any, **_: Any
) -> Sequence[Any]:
    def run(*leaves: Array) -> Sequence[Array]:
        copies, arrays = jax.tree.unflatten(structure, leaves)
        if not (is_gpu and cuda.can_serve(ctx, copies.layout)):
            return jax.tree.leaves(step(copies, arrays))
        layout = dataclasses.replace(copies.layout, is_aside=True)
        # If it were traced in there, each of its operations would ask for the stream once more.
        traced = jax.make_jaxpr(step)(dataclasses.replace(copies, layout=layout), arrays)
        results = _compat.on_communication_stream(jaxpr_as_fun(traced))(*leaves)
        return lax.optimization_barrier(results)  # As for any exchange with several results.

    return _compat.lower_fun(run)(ctx, *operands)


_aside_p, _bind = declare_step("aside")
_compat.register_lowering(_aside_p, functools.partial(_lower, True), "cuda")
_compat.register_lowering(_aside_p, functools.partial(_lower, False), None)
