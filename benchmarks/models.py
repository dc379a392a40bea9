"""The expert layers of two real models, as much of them as one rank holds."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ep
from benchmarks.workload import over_ranks, sharded

TOKENS, TOP_K, LOCAL_EXPERTS = 4096, 8, 32
BFLOAT16_ERROR = 0.01
REAL_ROUTING = pathlib.Path(__file__).parents[1] / "tests/data/granite_routing.npz"
_MATMUL = functools.partial(jax_ep.grouped_matmul, zero_tail=False)

# (params, tokens, expert ids, weights) -> tokens
Layer = Callable[[Any, Array, Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    hidden: int
    expert_hidden: int

    def draw(self) -> tuple[Any, Array, Array, Array]:
        """A layer's arguments, with uniform routing."""
        return sharded(self._draw_one_rank)()

    def lower(self, layer: Layer) -> Any:
        """The forward and the backward pass, for which the tokens are also the cotangent."""

        def step(params: Any, x: Array, ids: Array, weights: Array) -> Any:
            y, undo = jax.vjp(lambda params, x, w: layer(params, x, ids, w), params, x, weights)
            return y, undo(x)

        types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=over_ranks()),
            jax.eval_shape(sharded(self._draw_one_rank)),
        )
        return sharded(step).lower(*types)

    def _draw_one_rank(self) -> tuple[Any, Array, Array, Array]:
        keys = jax.random.split(jax.random.key(lax.axis_index("ep")), 4)
        shapes = (self.hidden, 2 * self.expert_hidden), (self.expert_hidden, self.hidden)
        params = [
            jax.random.normal(key, (LOCAL_EXPERTS, *shape), jnp.bfloat16) * shape[0] ** -0.5
            for key, shape in zip(keys[:2], shapes, strict=True)
        ]
        x = jax.random.normal(keys[2], (TOKENS, self.hidden), jnp.bfloat16)
        scores = jax.random.uniform(keys[3], (TOKENS, count_experts()))
        weights, expert_ids = lax.top_k(scores, TOP_K)
        return params, x, expert_ids, weights / TOP_K


MODELS = {
    "deepseek": Model("DeepSeek-V3", hidden=7168, expert_hidden=2048),
    "qwen": Model("Qwen3-30B-A3B", hidden=2048, expert_hidden=768),
}


def count_experts() -> int:
    return LOCAL_EXPERTS * jax.device_count()


def real_routing(x: Array) -> tuple[Array, Array]:
    """For one rank's `x`: the ids and weights of the middle layer of a model with 32 experts."""
    with np.load(REAL_ROUTING) as data:
        ids, weights = (data[name][1].reshape(-1, TOP_K) for name in ("expert_ids", "weights"))
    routing = ids[: len(x)].astype(np.int32), weights[: len(x)].astype(np.float32)
    return jax.device_put(routing, x.sharding)


def swiglu(params: Any, rows: Array, sizes: Array, matmul: Callable[..., Array] = _MATMUL) -> Array:
    gate, up = jnp.split(matmul(rows, params[0], sizes), 2, axis=1)
    return matmul(jax.nn.silu(gate) * up, params[1], sizes)


def plan(ids: Array, **options: Any) -> jax_ep.Plan:
    return jax_ep.plan(ids, num_experts=count_experts(), axis_name="ep", backend="cuda", **options)


def by_hand(params: Any, x: Array, ids: Array, weights: Array, **options: Any) -> Array:
    """The three calls, which drop what does not fit."""
    routes = plan(ids, **options)
    rows = swiglu(params, jax_ep.dispatch(x, routes, zero_tail=False), routes.group_sizes)
    return jax_ep.combine(rows, routes, weights, zero_tail=False)


def dropless(params: Any, x: Array, ids: Array, weights: Array, **options: Any) -> Array:
    where: dict[str, Any] = {"num_experts": count_experts(), "axis_name": "ep", "backend": "cuda"}
    return jax_ep.moe(x, ids, weights, swiglu, params, zero_tail=False, **where, **options)


def check_agreement(results: Any, wanted: Any, tolerance: float) -> None:
    """Each array's error, relative to its norm."""
    for ours, theirs in zip(jax.tree.leaves(results), jax.tree.leaves(wanted), strict=True):
        error = float(_relative_error(ours.addressable_data(0), theirs.addressable_data(0)))
        if not error <= tolerance:
            raise AssertionError(f"results of shape {ours.shape} differ by {error:.2g}")


@jax.jit
def _relative_error(ours: Array, theirs: Array) -> Array:
    theirs = theirs.astype(jnp.float32)
    return jnp.sqrt(jnp.square(ours - theirs).sum() / jnp.square(theirs).sum())
