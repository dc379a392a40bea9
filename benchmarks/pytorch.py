"""The PyTorch baselines, where it is installed: grouped and dense products, and the whole layer."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.kernel_time import Work

Tensor = Any
torch: Any = None  # Until `load`, since importing it takes seconds.


def load() -> bool:
    """Whether PyTorch is there, and can multiply groups on JAX's device."""
    global torch
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return False
    return (
        jax.default_backend() == "gpu"
        and torch.cuda.is_available()
        and hasattr(torch, "_grouped_mm")
    )


def products(rows: Array, w: Array, cotangent: Array, sizes: Array) -> dict[str, list[Work]]:
    """The product and its two gradients: grouped, and dense, with all rows by one matrix."""
    *tensors, counts = _from_jax((rows, w, cotangent, sizes))
    used, ends = int(counts.sum()), counts.cumsum(0).int()
    left, matrices, right = tensors[0][:used], tensors[1], tensors[2][:used]
    return {
        "torch._grouped_mm": [
            _work(torch._grouped_mm, *pair, ends) for pair in _factors(left, matrices, right)
        ],
        "dense cuBLAS": [_work(torch.mm, *pair) for pair in _factors(left, matrices[0], right)],
    }


def layer(ids: Array, x: Array, weights: Array, params: dict[str, Array]) -> tuple[Work, Work]:
    """Forward, and both passes with `x` as the cotangent. `to_jax` reads the latter's results."""
    ids, *inputs = _from_jax((ids, x, weights, *_join_gate_and_up(params)))
    compiled = torch.compile(_layer, fullgraph=True, dynamic=False)
    tracked = [tensor.detach().requires_grad_() for tensor in inputs]

    def both_passes() -> list[Tensor]:
        y = compiled(ids, *tracked)
        return [y, *torch.autograd.grad(y, tracked, inputs[0])]

    return _work(compiled, ids, *inputs), _work(both_passes)


def to_jax(results: list[Tensor]) -> Any:
    """`(y, the gradients of (x, weights, params))`."""
    y, x, weights, gate_and_up, down = (jnp.from_dlpack(t.detach().contiguous()) for t in results)
    gate, up = jnp.split(gate_and_up, 2, axis=2)
    return y, (x, weights, {"gate": gate, "up": up, "down": down})


def dense_products(num_rows: int, params: dict[str, Array]) -> tuple[Work, Work]:
    """Nothing but the layer's two products, and its six, as if all rows had one expert."""
    matrices = _from_jax(_join_gate_and_up({key: w[0] for key, w in params.items()}))

    def draw(w: Tensor, width: int) -> Tensor:
        return torch.randn(num_rows, width, dtype=w.dtype, device=w.device)

    def multiply(pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        return [left @ right for left, right in pairs]

    up, down = (_factors(draw(w, w.shape[0]), w, draw(w, w.shape[1])) for w in matrices)
    return _work(multiply, [up[0], down[0]]), _work(multiply, up + down)


@contextlib.contextmanager
def unless_unable() -> Iterator[None]:
    """PyTorch has only the memory that JAX has not taken, and its compiler needs a toolchain."""
    try:
        yield
    except (torch.OutOfMemoryError, torch._dynamo.exc.BackendCompilerFailed) as error:
        print(f"  skipped PyTorch: {str(error).splitlines()[0]}")
    torch.cuda.empty_cache()


def _layer(ids: Tensor, x: Tensor, weights: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
    experts, order = ids.flatten().sort(stable=True)
    numbers = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_and_up, ends).chunk(2, dim=1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down, ends)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=ids.device))
    return (rows[places.view(ids.shape)] * weights[..., None]).sum(1).to(x.dtype)


def _join_gate_and_up(params: dict[str, Array]) -> tuple[Array, Array]:
    """As PyTorch's models store them, so that one product makes both."""
    return jnp.concatenate([params["gate"], params["up"]], axis=-1), params["down"]


def _factors(rows: Tensor, w: Tensor, cotangent: Tensor) -> list[tuple[Tensor, Tensor]]:
    return [(rows, w), (cotangent, w.mT), (rows.T, cotangent)]


def _from_jax(arrays: tuple[Array, ...]) -> list[Tensor]:
    return [torch.from_dlpack(x) for x in jax.block_until_ready(arrays)]


def _work(function: Callable[..., Any], *arguments: Any) -> Work:
    return Work(functools.partial(function, *arguments), lambda _: torch.cuda.synchronize())
