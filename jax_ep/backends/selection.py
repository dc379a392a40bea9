"""Picks a backend for each call when it is lowered, since only then is the platform known."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.sharding import Mesh, PartitionSpec, get_abstract_mesh

from jax_ep import _compat
from jax_ep.backends import agreement, cuda, xla
from jax_ep.backends.interface import Layout
from jax_ep.runtime.errors import FallbackWarning
from jax_ep.runtime.native import KernelsUnavailable


def register(primitive: Primitive, operation: str) -> None:
    """Lowers `primitive` to the backends' `operation`."""
    rules = {"cuda": _lower_on_nvidia, None: _lower_elsewhere}
    for platform, rule in rules.items():
        on_one_device = functools.partial(
            _on_one_device, primitive, functools.partial(rule, operation)
        )
        _compat.register_lowering(primitive, on_one_device, platform)


def repeat_along_other_axes(function: Callable[..., Any], *, check_vma: bool) -> Callable[..., Any]:
    """Runs `function` on whole operands, on each device of the axes that are not manual."""
    mesh = get_abstract_mesh()
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=check_vma,
    )


def _on_one_device(
    primitive: Primitive,
    rule: Callable[..., Any],
    ctx: _compat.LoweringContext,
    *operands: Any,
    **params: Any,
) -> Sequence[Any]:
    """The compiler cannot partition an exchange, so it is repeated along any axes left to it."""
    if get_abstract_mesh().are_all_axes_manual:
        return rule(ctx, *operands, **params)
    repeated = repeat_along_other_axes(
        functools.partial(primitive.bind, **params), check_vma=_compat.checks_varying_axes()
    )
    with _compat.keeping_devices(ctx):
        return _compat.lower_fun(repeated)(ctx, *operands)


def _lower_on_nvidia(
    operation: str, ctx: _compat.LoweringContext, *operands: Any, layout: Layout, **flags: Any
) -> Sequence[Any]:
    # With no capacity the rows are empty, and Shardy crashes on such inputs beside a side effect.
    if layout.backend != "xla" and layout.capacity > 0:
        try:
            return cuda.lower(operation, ctx, *operands, layout=layout, **flags)
        except KernelsUnavailable as reason:
            _refuse_if_required(layout, str(reason))
            _warn_once(str(reason))
    return _compat.lower_fun(getattr(xla, operation))(ctx, *operands, layout=layout, **flags)


def _lower_elsewhere(
    operation: str, ctx: _compat.LoweringContext, *operands: Any, layout: Layout, **flags: int
) -> Sequence[Any]:
    platforms = ctx.platforms or ctx.module_context.platforms
    _refuse_if_required(layout, f"this program is for {platforms[0]} and not for an NVIDIA GPU")
    mesh = _compat.lowering_mesh(ctx)
    may_disagree = "cpu" in platforms and layout.capacity > 0

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        checked: Sequence[jax.Array] = arrays
        if may_disagree and isinstance(mesh, Mesh) and mesh.is_multi_process:
            _compat.evade_persistent_cache(ctx)  # It loses the order that these checks rely on.
            site = _compat.next_call_site(ctx)
            checked = agreement.checked(operation, arrays, mesh, layout, flags, site)
        return getattr(xla, operation)(*checked, layout=layout, **flags)

    return _compat.lower_fun(run)(ctx, *operands)


def _refuse_if_required(layout: Layout, reason: str) -> None:
    if layout.backend == "cuda":
        raise RuntimeError(
            f'backend="cuda" cannot use the kernels, because {reason}. '
            'backend="auto" and backend="xla" run anywhere.'
        ) from None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"jax_ep is using its slower xla backend and not its kernels, because {reason}. "
        'Pass backend="xla" if that is what you want.',
        FallbackWarning,
        stacklevel=1,
    )
