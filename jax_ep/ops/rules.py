"""What the primitives' differentiation and batching rules have in common."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad


def replace(values: Sequence[Any], positions: Iterable[int], others: Sequence[Any]) -> list[Any]:
    by_position = dict(zip(positions, others, strict=True))
    return [by_position.get(position, x) for position, x in enumerate(values)]


def find_moving(tangents: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))


def jvp_through(
    meaning: Callable[..., Any], primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    """The rule of a primitive that computes `meaning`."""
    moving = find_moving(tangents)
    return jax.jvp(
        lambda *values: meaning(*replace(primals, moving, values), **params),
        [primals[i] for i in moving],
        [tangents[i] for i in moving],
    )


def with_constants_first(closed: Any, *arguments: Any) -> Any:
    """A jaxpr that takes `closed.consts` as arguments. It holds no tracers, so it can be cached."""
    evaluate = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
    return jax.make_jaxpr(evaluate)(list(closed.consts), *arguments).jaxpr


def walk(jaxpr: Any) -> Iterator[Any]:
    """Its equations, and those of the jaxprs in their parameters."""
    for equation in jaxpr.eqns:
        yield equation
        for value in parameters(equation):
            if hasattr(value, "eqns"):
                yield from walk(value)


def parameters(equation: Any) -> Iterator[Any]:
    """Its parameters, with those in tuples one by one."""
    for value in equation.params.values():
        yield from value if isinstance(value, tuple) else [value]
