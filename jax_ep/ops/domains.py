"""Which ranks of a group share an NVLink domain, for code that is being traced."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching

from jax_ep import _compat
from jax_ep.backends import cuda
from jax_ep.backends.interface import Layout
from jax_ep.runtime import session
from jax_ep.runtime.native import KernelsUnavailable


def most_ranks(num_ranks: int) -> int:
    """No domain has more of a group. Where none are known, as on a TPU, the group is one."""
    return min(max(map(len, session.nvlink_domains() or [range(num_ranks)])), num_ranks)


def are_several() -> bool:
    return len(session.nvlink_domains() or ()) > 1


def find_neighbours(layout: Layout) -> Array:
    """bool [R, R]: whether two ranks share a domain, in every group of the mesh."""
    shared = jnp.ones((layout.num_ranks,) * 2, bool)
    return _neighbours_p.bind(shared, layout=layout) if are_several() else shared


def _lower(ctx: _compat.LoweringContext, operand: Any, *, layout: Layout) -> Any:
    """Only now are the mesh's devices known."""
    try:
        labels = cuda.label_domains(_compat.lowering_mesh(ctx), layout)
    except KernelsUnavailable:  # The exchanges say why. Any division gives right results.
        labels = np.arange(layout.num_ranks)[None] // most_ranks(layout.num_ranks)
    shared = (labels[:, :, None] == labels[:, None]).all(axis=0)
    return _compat.lower_fun(lambda _: jnp.asarray(shared), False)(ctx, operand)


_neighbours_p = Primitive("jax_ep_neighbours")
_neighbours_p.def_abstract_eval(lambda shared, layout: shared)
batching.defvectorized(_neighbours_p)
_compat.register_lowering(_neighbours_p, _lower, platform=None)
