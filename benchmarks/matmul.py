"""`grouped_matmul` and its two gradients on one GPU, beside PyTorch and cuBLAS if installed."""

import functools
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ep
from benchmarks.workload import report

STEPS = 10
PAUSE_S = 0.1


class Case(NamedTuple):
    rows: int
    hidden: int
    features: int
    groups: int
    used: int
    even: bool = False

    def draw(self) -> tuple[Array, ...]:
        """Rows, weights, a cotangent, and for each step the sizes that uniform routing gives."""
        rows, hidden, features, groups, used, even = self
        shapes = (rows, hidden), (groups, hidden, features), (rows, features)
        keys = jax.random.split(jax.random.key(0), 3)
        arrays = [jax.random.normal(k, s, jnp.bfloat16) for k, s in zip(keys, shapes, strict=True)]
        sizes = np.random.default_rng(0).multinomial(used, np.full(groups, 1 / groups), STEPS)
        if even:
            sizes[:] = used // groups
        return *arrays, jnp.asarray(sizes, jnp.int32)


CASES = [
    Case(32768, 7168, 2048, 32, used=32768, even=True),
    Case(32768, 7168, 2048, 32, used=32768),
    Case(32768, 7168, 2048, 32, used=4096),
    Case(32768, 2048, 768, 16, used=32768),
    Case(32768, 768, 2048, 16, used=32768),
    Case(32768, 2048, 768, 128, used=32768),
    Case(1024, 7168, 2048, 32, used=1024),
    Case(256, 2048, 768, 16, used=256),
]


def forward(rows: Array, w: Array, cotangent: Array, sizes: Array) -> Array:
    return jax_ep.grouped_matmul(rows, w, sizes)


def rows_gradient(rows: Array, w: Array, cotangent: Array, sizes: Array) -> Array:
    return jax.vjp(lambda rows: jax_ep.grouped_matmul(rows, w, sizes), rows)[1](cotangent)[0]


def weights_gradient(rows: Array, w: Array, cotangent: Array, sizes: Array) -> Array:
    return jax.vjp(lambda w: jax_ep.grouped_matmul(rows, w, sizes), w)[1](cotangent)[0]


def looped(function: Callable[..., Array]) -> Callable[..., Array]:
    """Takes all steps in one program, because a call from Python can outlast a small product."""

    def steps(rows: Array, w: Array, cotangent: Array, sizes: Array) -> Array:
        def step(index: Array, _: Array) -> Array:
            return function(rows, w, cotangent, sizes[index])

        return lax.fori_loop(1, STEPS, step, function(rows, w, cotangent, sizes[0]))

    return jax.jit(steps)


PASSES = {
    "forward": looped(forward),
    "rows' gradient": looped(rows_gradient),
    "weights' gradient": looped(weights_gradient),
}


def load_torch() -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return None
    return torch if torch.cuda.is_available() and hasattr(torch, "_grouped_mm") else None


def torch_passes(torch: Any, case: Case, arrays: tuple[Array, ...]) -> dict[str, list[Callable]]:
    """`PASSES` with PyTorch's grouped product, and with a dense one of all rows by one matrix."""
    rows, w, cotangent, sizes = map(torch.from_dlpack, arrays)
    ends = list(sizes.cumsum(1, dtype=torch.int32))
    rows, cotangent = rows[: case.used], cotangent[: case.used]

    def steps(multiply: Callable, left: Any, right: Any) -> None:
        for offsets in ends:
            multiply(left, right, offsets)

    def dense(left: Any, right: Any, offsets: Any) -> Any:
        return left @ (right[0] if right.ndim == 3 else right)

    factors = (rows, w), (cotangent, w.mT), (rows.T, cotangent)
    return {
        name: [functools.partial(steps, multiply, *pair) for pair in factors]
        for name, multiply in {
            "torch._grouped_mm": torch._grouped_mm,
            "dense cuBLAS": dense,
        }.items()
    }


def after_a_pause(steps: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The time of a step in µs. Each run follows a pause, because a GPU that stays busy slows."""

    def run() -> float:
        time.sleep(PAUSE_S)
        wait(steps())
        start = time.perf_counter()
        steps()
        wait(steps())
        return (time.perf_counter() - start) / (2 * STEPS) * 1e6

    return statistics.median(run() for _ in range(3))


def time_case(case: Case, arrays: tuple[Array, ...]) -> None:
    rows, hidden, features, groups, used, even = case
    kind = "equal" if even else "routed"
    print(
        f"grouped_matmul, {used} of {rows} rows x {hidden} x {features} in {groups} {kind} groups"
    )
    torch: Any = load_torch() if jax.default_backend() == "gpu" else None
    peers = torch_passes(torch, case, jax.block_until_ready(arrays)) if torch else {}
    for index, (name, function) in enumerate(PASSES.items()):
        times = {name: after_a_pause(functools.partial(function, *arrays), jax.block_until_ready)}
        for peer, passes in peers.items():
            times[f"  {peer}"] = after_a_pause(passes[index], lambda _: torch.cuda.synchronize())
        for label, spent in times.items():
            report(f"{label}, at {2 * used * hidden * features / spent / 1e6:.0f} TFLOP/s", spent)


def run() -> None:
    for case in CASES:
        time_case(case, case.draw())
