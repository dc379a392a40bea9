"""`moe_mlp`'s time and memory, beside `moe` on `grouped_matmul`, and PyTorch if installed."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_ep
from benchmarks import pytorch
from benchmarks.kernel_time import TIMED_CALLS, UNTIMED_CALLS, Work
from benchmarks.models import BFLOAT16_ERROR, TOP_K, check_agreement
from benchmarks.workload import report, sharded

PAUSE_S = 0.15  # Before each run, because a GPU that stays busy slows down.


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


def fused(ids: Array, x: Array, weights: Array, params: dict[str, Array], **options: Any) -> Array:
    return jax_ep.moe_mlp(x, ids, weights, params, **_where(params), **options)


def unfused(ids: Array, x: Array, weights: Array, params: dict[str, Array]) -> Array:
    def experts(params: dict[str, Array], rows: Array, sizes: Array) -> Array:
        matmul = functools.partial(jax_ep.grouped_matmul, group_sizes=sizes, zero_tail=False)
        inner = jax.nn.silu(matmul(rows, params["gate"])) * matmul(rows, params["up"])
        return matmul(inner, params["down"])

    return jax_ep.moe(x, ids, weights, experts, params, zero_tail=False, **_where(params))


def _where(params: dict[str, Array]) -> dict[str, Any]:
    num_experts = len(jax.tree.leaves(params)[0]) * jax.device_count()
    return {"num_experts": num_experts, "axis_name": "ep", "backend": "cuda"}


def both_passes(layer: Callable[..., Array], ids: Array, x: Array, *others: Any) -> Any:
    y, undo = jax.vjp(functools.partial(layer, ids), x, *others)
    return y, undo(x)


def _count_kept_bytes(layer: Callable[..., Array], ids: Array, *inputs: Any) -> int:
    """On one rank: the residuals, other than the arguments themselves."""

    def residuals(ids: Array, *inputs: Any) -> list[Array]:
        kept = jax.tree.leaves(jax.vjp(functools.partial(layer, ids), *inputs)[1])
        return [x.ravel() for x in kept if not any(x is y for y in jax.tree.leaves(inputs))]

    kept = jax.eval_shape(sharded(residuals), ids, *inputs)
    return sum(x.size * x.dtype.itemsize for x in kept) // jax.device_count()


def time_after_pauses(work: Work) -> float:
    def repeat(num_calls: int) -> float:
        start = time.perf_counter()
        for _ in range(num_calls - 1):
            work.start()
        work.wait(work.start())
        return (time.perf_counter() - start) / num_calls * 1e6

    def run() -> float:
        time.sleep(PAUSE_S)
        repeat(UNTIMED_CALLS)
        return repeat(TIMED_CALLS)

    return statistics.median(run() for _ in range(3))


def _report_times(label: str, forward: Work, both: Work) -> None:
    report(f"{label}: forward", time_after_pauses(forward))
    report("  forward and backward", time_after_pauses(both))


def _time_layer(label: str, layer: Callable[..., Array], arguments: tuple[Any, ...]) -> Any:
    """Returns the results of the forward pass, and of both."""
    both = sharded(functools.partial(both_passes, layer)).lower(*arguments).compile()
    calls = [functools.partial(program, *arguments) for program in (sharded(layer), both)]
    results = jax.block_until_ready([call() for call in calls])
    _report_times(label, *(Work(call, jax.block_until_ready) for call in calls))
    report("  kept for the backward pass", _count_kept_bytes(layer, *arguments) / 1e6, "MB")
    report("  temporary memory", both.memory_analysis().temp_size_in_bytes / 1e6, "MB")
    return results


def _time_pytorch(name: str, arguments: tuple[Any, ...], wanted: Any) -> None:
    forward, both = pytorch.layer(*arguments)
    check_agreement(pytorch.to_jax(both.start()), wanted, BFLOAT16_ERROR)
    forward.wait(forward.start())  # It compiles.
    _report_times(f"{name}, compiled PyTorch", forward, both)
    ids, _, _, params = arguments
    _report_times(f"{name}, dense cuBLAS products", *pytorch.dense_products(ids.size, params))


def run(shape: Shape) -> None:
    arguments = sharded(shape.draw)()
    ours = _time_layer(f"{shape.name}, moe_mlp", fused, arguments)
    check_agreement(ours, _time_layer(f"{shape.name}, moe", unfused, arguments), BFLOAT16_ERROR)
    if jax.device_count() == 1 and pytorch.load():
        with pytorch.unless_unable():
            _time_pytorch(shape.name, arguments, ours[1])
