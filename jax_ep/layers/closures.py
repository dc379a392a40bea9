"""Takes arrays out of a Python closure, so that they can enter a `shard_map` as arguments.

JAX does not let a `shard_map` close over an array whose type has Explicit or Manual axes, and
`jax.closure_convert` cannot help, since the function cannot even be traced in there.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array

_Opened = tuple[Sequence[Any], Callable[[Sequence[Any]], Any]]


def lift(function: Any) -> tuple[list[Array], Callable[[Sequence[Array]], Any]]:
    """Returns such arrays, and what makes a copy of `function` with others in their places."""
    found: list[Array] = []

    def collect(x: Array) -> Array:
        found.append(x)
        return x

    def rebuild(arrays: Sequence[Array]) -> Any:
        remaining = iter(arrays)
        return _replace(function, lambda _: next(remaining), ())

    _replace(function, collect, ())
    return found, rebuild


@contextlib.contextmanager
def explaining_misses() -> Iterator[None]:
    """JAX's own errors speak of a `shard_map` that the caller never wrote."""
    try:
        yield
    except (NotImplementedError, ValueError) as error:
        if "Closing over inputs" in str(error) or "should match the aval mesh" in str(error):
            error.add_note(
                "jax_ep runs your function inside a shard_map, and cannot reach arrays in global "
                "variables or in objects that are not pytrees. Bind them with functools.partial."
            )
        raise


def _replace(value: Any, replacement: Callable[[Array], Array], parents: tuple[int, ...]) -> Any:
    """Copies only what holds an array that is replaced."""
    if isinstance(value, Array):
        mesh = jax.typeof(value).sharding.mesh
        return replacement(value) if mesh.explicit_axes or mesh.manual_axes else value
    if id(value) in parents:
        return value
    parts, close = _open(value)
    replaced = [_replace(part, replacement, (*parents, id(value))) for part in parts]
    return value if all(a is b for a, b in zip(parts, replaced, strict=True)) else close(replaced)


def _open(value: Any) -> _Opened:
    """A value's parts, and how to make its like from others."""
    parts: list[Any]
    if isinstance(value, types.FunctionType):
        parts = [value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
        return parts, functools.partial(_copy_function, value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__], lambda parts: types.MethodType(*parts)
    if type(value) is functools.partial:
        parts = [value.func, value.args, value.keywords]
        return parts, lambda parts: functools.partial(parts[0], *parts[1], **parts[2])
    # A variable may not be assigned yet, and a dictionary's keys may have no order.
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(value, types.CellType):
            return [value.cell_contents], lambda parts: types.CellType(*parts)
        leaves, structure = jax.tree.flatten(value)
        return leaves, functools.partial(jax.tree.unflatten, structure)
    return [], lambda _: value


def _copy_function(function: Any, parts: Sequence[Any]) -> Any:
    defaults, keyword_defaults, *cells = parts
    copy = types.FunctionType(function.__code__, function.__globals__, None, defaults, tuple(cells))
    copy.__kwdefaults__ = keyword_defaults
    return functools.update_wrapper(copy, function)
