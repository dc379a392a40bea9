"""`grouped_matmul` and its two gradients on one GPU, beside PyTorch and cuBLAS if installed."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ep
from benchmarks import kernel_time, pytorch
from benchmarks.kernel_time import Work
from benchmarks.workload import report


class Case(NamedTuple):
    rows: int
    hidden: int
    features: int
    groups: int
    used: int
    even: bool = False

    def draw(self) -> tuple[Array, ...]:
        """Rows, weights, a cotangent, and the sizes that uniform routing gives."""
        rows, hidden, features, groups, used, even = self
        shapes = (rows, hidden), (groups, hidden, features), (rows, features)
        keys = jax.random.split(jax.random.key(0), 3)
        arrays = [jax.random.normal(k, s, jnp.bfloat16) for k, s in zip(keys, shapes, strict=True)]
        sizes = np.random.default_rng(0).multinomial(used, np.full(groups, 1 / groups))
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


PASSES = {
    "forward": jax.jit(forward),
    "rows' gradient": jax.jit(rows_gradient),
    "weights' gradient": jax.jit(weights_gradient),
}


def time_case(case: Case, arrays: tuple[Array, ...]) -> None:
    rows, hidden, features, groups, used, even = case
    kind = "equal" if even else "routed"
    print(
        f"grouped_matmul, {used} of {rows} rows x {hidden} x {features} in {groups} {kind} groups"
    )
    peers = pytorch.products(*arrays) if pytorch.load() else {}
    works = []
    for index, (name, function) in enumerate(PASSES.items()):
        works.append((name, Work(functools.partial(function, *arrays), jax.block_until_ready)))
        works += [(f"  {peer}", passes[index]) for peer, passes in peers.items()]
    times = kernel_time.microseconds([work for _, work in works])
    for (label, _), time in zip(works, times, strict=True):
        report(f"{label}, at {2 * used * hidden * features / time / 1e6:.0f} TFLOP/s", time)


def run() -> None:
    for case in CASES:
        time_case(case, case.draw())
