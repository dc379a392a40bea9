"""Everything that depends on JAX's private modules or differs between its versions."""

import contextlib
import functools
import traceback
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax
from jax._src import config, core, dispatch, distributed, sharding_impls
from jax._src.clusters import ClusterEnv
from jax._src.interpreters import batching, mlir
from jax.core import ShapedArray
from jax.experimental import compute_on
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import DTypeLike

from jax_ep.runtime import jax_version

LoweringContext = mlir.LoweringRuleContext
lower_fun = mlir.lower_fun


def coordination_client() -> Any:
    """The client that `jax.distributed.initialize` made, or None."""
    return distributed.global_state.client


def coordinator_address() -> str:
    """As `host:port`, or ""."""
    return distributed.global_state.coordinator_address or ""


def detect_cluster(method: str) -> tuple[str, int, int]:
    """The coordinator, process count and id that `jax.distributed.initialize` would use."""
    found: tuple = ClusterEnv.auto_detect_unset_distributed_params(None, None, None, [], method, 60)
    return found[:3]


def varying_axes(value: Any) -> frozenset[Any]:
    return jax.typeof(value).mat.varying


def checks_varying_axes() -> bool:
    """Whether the enclosing `shard_map` has `check_vma` on."""
    return config._check_vma.value


def spmd_axes() -> frozenset[Any]:
    """The `spmd_axis_name` of each enclosing `vmap`."""
    return frozenset(core.get_axis_env().spmd_axis_names)


def axis_effects(names: Sequence[Any]) -> set[Any]:
    """The effects of a collective over these axes.

    CPU processes raise from inside the program, and `jit`'s fast path for later calls would turn
    that into a `ValueError`. It takes no program with an effect, and no `shard_map` ends this one.
    """
    may_raise = distributed.global_state.num_processes > 1 and jax.default_backend() == "cpu"
    return set(map(core.NamedAxisEffect, [*names, *["jax_ep.may_raise"] * may_raise]))


def named_axes(effects: Iterable[Any]) -> set[Any]:
    """The axes that a jaxpr with these effects communicates over, or asks its index along."""
    return {effect.name for effect in effects if isinstance(effect, core.NamedAxisEffect)}


def aval_like(aval: ShapedArray, shape: Sequence[int], dtype: DTypeLike) -> ShapedArray:
    """An array type that varies over the same mesh axes as `aval`."""
    sharding = aval.sharding.update(spec=PartitionSpec())
    return aval.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def zero_tangent(value: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def register_lowering(primitive: Primitive, rule: Callable[..., Any], platform: str | None) -> None:
    """Registers a rule that runs for each call, and may depend on the mesh's devices."""

    def lower(*args: Any, **params: Any) -> Any:
        jax_version.warn_once_if_untested()
        return rule(*args, **params)

    dispatch.prim_requires_devices_during_lowering.add(primitive)
    mlir.register_lowering(primitive, lower, platform, cacheable=False)


def register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule(batch_axes, operands, batch_dims, **params)`.

    `batch_axes` are the Explicit mesh axes over which the batch is sharded, or None.
    """
    batching.fancy_primitive_batchers[primitive] = lambda batch, *args, **params: rule(
        batch.explicit_mesh_axis, *args, **params
    )


def lowering_mesh(ctx: LoweringContext) -> Mesh | AbstractMesh:
    """The mesh of the `shard_map` that is being lowered."""
    axis_context: Any = ctx.module_context.axis_context
    return axis_context.mesh


def keeping_devices(ctx: LoweringContext) -> contextlib.AbstractContextManager[None]:
    """Lets a `shard_map` that a rule lowers see the devices of the enclosing one."""
    mesh = lowering_mesh(ctx)
    if isinstance(mesh, Mesh):
        return sharding_impls._internal_use_concrete_mesh(mesh)
    return contextlib.nullcontext()


def keeps_ragged_dot() -> bool:
    """Whether JAX leaves `ragged_dot` to XLA, rather than expand it into a dense product."""
    return config.jax_ragged_dot_use_ragged_dot_instruction.value


def on_communication_stream(function: Callable[..., Any]) -> Any:
    """XLA then schedules it as it does its own collectives. Such functions cannot nest."""
    if jax.__version_info__ < (0, 11, 1):
        raise ValueError(
            f"overlap (JAX_EP_OVERLAP) needs jax 0.11.1 or later, and this is {jax.__version__}"
        )
    region: Any = compute_on.compute_on
    return region(
        function, compute_type="gpu_stream:collective", out_memory_spaces=jax.memory.Space.Device
    )


def lower_on_communication_stream(
    rule: Callable[..., Any], ctx: LoweringContext, *operands: Any, num_small: int
) -> Sequence[Any]:
    """The first `num_small` results may be unused, and cost nothing to keep.

    Annotating the custom call itself is not enough: XLA may fuse it with a slice of an operand, and
    leave it on the main stream.
    """
    call = functools.partial(_emit_p.bind, rule=rule, types=tuple(ctx.avals_out))
    results = lower_fun(on_communication_stream(call))(ctx, *operands)
    # XLA would pick each of several results on that stream too, behind the next exchange. If a
    # barrier takes them all, and all are used, it picks them after that instead.
    if len(results) > 1:
        results = list(stablehlo.OptimizationBarrierOp(results).results)
    if num_small:
        _emit_idle_call(results[:num_small])
    # In jax 0.11 the latency-hiding scheduler skips a computation with no collective and no hint.
    hint: dict[str, ir.Attribute] = {"scheduler_hint": ir.StringAttr.get("force_delay")}
    _emit_idle_call([]).attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(hint)
    return results


def _emit_idle_call(operands: Sequence[Any]) -> Any:
    nothing = ir.RankedTensorType.get([1], ir.IntegerType.get_signless(8))
    return stablehlo.CustomCallOp(
        [nothing], operands, "AllocateBuffer", has_side_effect=ir.BoolAttr.get(True)
    )


# Carries a lowering rule through a transformation that needs a function to trace.
_emit_p = Primitive("jax_ep_emit")
_emit_p.multiple_results = True
_emit_p.def_abstract_eval(lambda *operands, rule, types: types)
mlir.register_lowering(
    _emit_p, lambda ctx, *operands, rule, types: rule(ctx, *operands), cacheable=False
)


def next_call_site(ctx: LoweringContext) -> int:
    """Numbers the calls of one program, in the same way on every process.

    JAX lowers a function that it meets twice only once, which would give two calls one number. So
    the program's first call replaces its caches, in each context that is now being lowered.
    """
    module = ctx.module_context
    if not isinstance(module.lowering_cache, _CacheWithoutCalls):
        sites: list[None] = []
        frames = traceback.walk_stack(None)
        found = [f.f_locals.get("ctx") for f, _ in frames if f.f_globals is vars(mlir)]
        contexts = [module, *(c for c in found if isinstance(c, mlir.ModuleContext))]
        for name in "lowering_cache", "cached_primitive_lowerings":
            old = getattr(module, name)
            new = _CacheWithoutCalls(old, sites)
            for context in contexts:
                if getattr(context, name) is old:
                    setattr(context, name, new)
    sites = cast(_CacheWithoutCalls, module.lowering_cache).sites
    sites.append(None)
    return len(sites) - 1


class _CacheWithoutCalls(dict[Any, Any]):
    """Keeps a lowering only if no call was numbered between its look-up and its insertion."""

    def __init__(self, entries: dict[Any, Any], sites: list[None]) -> None:
        super().__init__(entries)
        self.sites = sites
        self._num_sites_at_miss: dict[Any, int] = {}

    def __missing__(self, key: Any) -> Any:
        self._num_sites_at_miss[key] = len(self.sites)
        raise KeyError(key)

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._num_sites_at_miss.pop(key, None) == len(self.sites):
            super().__setitem__(key, value)


def evade_persistent_cache(ctx: LoweringContext) -> None:
    """Gives the program a key that is in no cache.

    The mark does not reach XLA, which must get the very same program on all processes.
    """
    if config.compilation_cache_dir.value:
        mark = ir.StringAttr.get(uuid.uuid4().hex)
        ctx.module_context.module.operation.attributes["jax_ep.unique"] = mark


def register_eager(primitive: Primitive) -> None:
    """Lets the primitive run outside `jit`, through its lowering."""
    primitive.def_impl(lambda *args, **params: dispatch.apply_primitive(primitive, *args, **params))
