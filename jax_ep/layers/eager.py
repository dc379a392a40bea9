"""Compiles a layer once, and not on every call, when it is called outside `jit`."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep.ops import rules


def call(function: Callable[..., Any], owner: Any, *arguments: Any) -> Any:
    """`jit(function)(*arguments)`, for a `function` that is made anew around the caller's `owner`.

    It is traced on every call, so that it sees what `owner` closes over as that is now. A program
    is used again only for the same `owner` and the same jaxpr.
    """
    is_in_jit = isinstance(jnp.zeros(()), jax.core.Tracer)
    if is_in_jit or (key := _weak_key(owner)) is None:
        return jax.jit(function, inline=True)(*arguments)
    closed, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    leaves, slot = jax.tree.leaves(arguments), _slot(key, str(closed.jaxpr))
    if not slot:
        jaxpr = rules.with_constants_first(closed, *leaves)
        slot.append(jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr, ())))
    return jax.tree.unflatten(jax.tree.structure(results), slot[0](*closed.consts, *leaves))


def _weak_key(owner: Any) -> Any:
    """Weak, since `owner` may hold large arrays. None if it cannot be a key."""
    try:
        key = weakref.WeakMethod(owner) if inspect.ismethod(owner) else weakref.ref(owner)
        hash(key)
    except TypeError:
        return None
    return key


@functools.lru_cache(maxsize=64)
def _slot(key: Any, text: str) -> list[Callable[..., Any]]:
    return []
