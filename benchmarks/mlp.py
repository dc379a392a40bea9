"""`moe_mlp` beside `moe` with the same experts made of `grouped_matmul`: time and memory."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_ep
from benchmarks.models import TOP_K, check_agreement
from benchmarks.timing import microseconds
from benchmarks.workload import report, sharded

PAUSE_S = 0.15  # Before each run, because a GPU that stays busy slows down.
BFLOAT16_ERROR = 0.01


class Shape(NamedTuple):
    """Per rank."""

    name: str
    tokens: int
    experts: int
    hidden: int
    width: int

    def estimate_bytes(self) -> int:
        """Six times the parameters, and eight buffers of rows."""
        return 2 * self.hidden * (18 * self.experts * self.width + 8 * self.tokens * TOP_K)

    def draw(self) -> tuple[Array, Array, Array, dict[str, Array]]:
        keys = iter(jax.random.split(jax.random.key(lax.axis_index("ep")), 5))

        def normal(*shape: int) -> Array:
            return jax.random.normal(next(keys), shape, jnp.bfloat16)

        sides = {"gate": (self.hidden, self.width), "down": (self.width, self.hidden)}
        sides["up"] = sides["gate"]
        params = {key: normal(self.experts, *s) * s[0] ** -0.5 for key, s in sides.items()}
        scores = jax.random.uniform(next(keys), (self.tokens, self.experts * jax.device_count()))
        weights, expert_ids = lax.top_k(scores, TOP_K)
        return expert_ids, normal(self.tokens, self.hidden), weights / TOP_K, params


SHAPES = [
    Shape("DeepSeek-V3", 4096, 32, 7168, 2048),
    Shape("Qwen3", 4096, 16, 2048, 768),
    Shape("Qwen3-128", 16384, 128, 2048, 768),
]
ON_SEVERAL_RANKS = SHAPES[1:2]  # The others would not fit 8 times on one GPU.


def fused(ids: Array, x: Array, weights: Array, params: dict[str, Array]) -> Array:
    return jax_ep.moe_mlp(x, ids, weights, params, **_where(params))


def unfused(ids: Array, x: Array, weights: Array, params: dict[str, Array]) -> Array:
    def experts(params: dict[str, Array], rows: Array, sizes: Array) -> Array:
        matmul = functools.partial(jax_ep.grouped_matmul, group_sizes=sizes, zero_tail=False)
        inner = jax.nn.silu(matmul(rows, params["gate"])) * matmul(rows, params["up"])
        return matmul(inner, params["down"])

    return jax_ep.moe(x, ids, weights, experts, params, zero_tail=False, **_where(params))


def _where(params: dict[str, Array]) -> dict[str, Any]:
    num_experts = len(params["up"]) * jax.device_count()
    return {"num_experts": num_experts, "axis_name": "ep", "backend": "cuda"}


def _both_passes(layer: Callable[..., Array], ids: Array, x: Array, *others: Any) -> Any:
    y, undo = jax.vjp(functools.partial(layer, ids), x, *others)
    return y, undo(x)


def _count_kept_bytes(layer: Callable[..., Array], ids: Array, *inputs: Any) -> int:
    """On one rank: the residuals, other than the arguments themselves."""

    def residuals(ids: Array, *inputs: Any) -> list[Array]:
        kept = jax.tree.leaves(jax.vjp(functools.partial(layer, ids), *inputs)[1])
        return [x.ravel() for x in kept if not any(x is y for y in jax.tree.leaves(inputs))]

    kept = jax.eval_shape(sharded(residuals), ids, *inputs)
    return sum(x.size * x.dtype.itemsize for x in kept) // jax.device_count()


def _time_after_pauses(program: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    def run() -> float:
        time.sleep(PAUSE_S)
        for _ in range(4):  # `microseconds` makes a fifth before it starts the clock.
            program(*arguments)
        return microseconds(program, *arguments, calls=20, runs=1)

    return statistics.median(run() for _ in range(3))


def run(shape: Shape) -> None:
    arguments, results = sharded(shape.draw)(), []
    for name, layer in {"moe_mlp": fused, "moe": unfused}.items():
        forward = sharded(layer)
        both = sharded(functools.partial(_both_passes, layer)).lower(*arguments).compile()
        results.append(jax.block_until_ready((forward(*arguments), both(*arguments))))
        report(f"{shape.name}, {name}: forward", _time_after_pauses(forward, arguments))
        report("  forward and backward", _time_after_pauses(both, arguments))
        report("  kept for the backward pass", _count_kept_bytes(layer, *arguments) / 1e6, "MB")
        report("  temporary memory", both.memory_analysis().temp_size_in_bytes / 1e6, "MB")
    check_agreement(results[0], results[1], BFLOAT16_ERROR)
