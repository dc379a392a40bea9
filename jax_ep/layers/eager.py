"""Compiles a layer once, and not on every call, when it is called outside `jit`."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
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
    leaves = jax.tree.leaves(arguments)
    is_transformed = any(isinstance(x, jax.core.Tracer) for x in (*closed.consts, *leaves))
    hidden = list(_find_hidden(closed.jaxpr, is_transformed))
    slot = _slot(key, str(closed.jaxpr), tuple(map(id, hidden)))
    if not slot:
        jaxpr = rules.with_constants_first(closed, *leaves)
        # Keeping what is hidden keeps other objects from getting its ids.
        slot += jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr, ())), hidden
    return jax.tree.unflatten(jax.tree.structure(results), slot[0](*closed.consts, *leaves))


def _find_hidden(jaxpr: Any, is_transformed: bool) -> Iterator[Any]:
    """What its text does not show: inner constants, callbacks, and custom rules that may run."""
    for equation in rules.walk(jaxpr):
        is_idle_rule = equation.primitive.name.startswith("custom_") and not is_transformed
        for value in rules.parameters(equation):
            yield from getattr(value, "consts", ())
            if (callable(value) or hasattr(value, "call_wrapped")) and not is_idle_rule:
                yield value


def _weak_key(owner: Any) -> Any:
    """Weak, since `owner` may hold large arrays. None if it cannot be a key."""
    if isinstance(owner, str):
        return owner
    try:
        key = weakref.WeakMethod(owner) if inspect.ismethod(owner) else weakref.ref(owner)
        hash(key)
    except TypeError:
        return None
    return key


@functools.lru_cache(maxsize=64)
def _slot(key: Any, text: str, hidden_ids: tuple[int, ...]) -> list[Any]:
    return []
