"""Trains a small mixture-of-experts layer, and compares it with the same layer on one device."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep

HIDDEN, WIDTH, TOP_K, TOKENS_PER_RANK = 32, 64, 2, 64
LEARNING_RATE = 0.25
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}  # The layer's results are around 1.

Params = dict[str, Array]
EXPERTS = ("up", "down")
SPECS = {"router": P(), "up": P("ep"), "down": P("ep")}


def choose_dtype() -> str:
    """Of the experts' arithmetic in training. A GPU's kernels take only 16 bits."""
    return "bfloat16" if jax.default_backend() == "gpu" else "float32"


def route(params: Params, x: Array) -> tuple[Array, Array]:
    return jax_ep.route(x @ params["router"], TOP_K)


def layer(params: Params, x: Array, dtype: str) -> tuple[Array, jax_ep.Load]:
    """One rank's part: its own tokens, and its own experts' parameters."""
    expert_ids, weights = route(params, x)
    y, load = jax_ep.moe_mlp(
        x.astype(dtype),
        expert_ids,
        weights,
        {name: params[name] for name in EXPERTS},
        num_experts=params["router"].shape[1],
        axis_name="ep",
        activation="gelu",
        return_load=True,
    )
    return y.astype(x.dtype), load


def dense_layer(params: Params, x: Array) -> Array:
    """Runs every expert on every token, and then picks."""
    expert_ids, weights = route(params, x)
    inner = jax.nn.gelu(jnp.einsum("th,ehw->tew", x, params["up"]))
    outputs = jnp.einsum("tew,ewh->teh", inner, params["down"])
    return jnp.einsum("tk,tkh->th", weights, jnp.take_along_axis(outputs, expert_ids[..., None], 1))


def train_step(params: Params, x: Array, target: Array) -> tuple[Params, Array]:
    def loss_of(params: Params) -> Array:
        y, _ = layer(params, x, choose_dtype())
        return lax.pmean(jnp.mean(jnp.sum((y - target) ** 2, axis=1)), "ep")

    loss, gradients = jax.value_and_grad(loss_of)(params)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients), loss


def evaluate(dtype: str, params: Params, x: Array) -> tuple[Array, Array]:
    """Returns the rows that each rank received, and the largest difference from `dense_layer`."""
    y, load = layer(params, x, dtype)
    whole = params | {name: lax.all_gather(params[name], "ep", tiled=True) for name in EXPERTS}
    error = jnp.max(jnp.abs(y - dense_layer(whole, x)))
    is_own = jnp.arange(lax.axis_size("ep")) == lax.axis_index("ep")
    return load.rank_rows, lax.psum(is_own * error, "ep").max()


def make_problem(mesh: Mesh, num_experts: int) -> tuple[Params, Array, Array]:
    """Every process draws the same numbers, and keeps its part."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32) * shape[-2] ** -0.5

    def place(array: np.ndarray, spec: P) -> Array:
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    params = {
        "router": normal(HIDDEN, num_experts),
        "up": normal(num_experts, HIDDEN, WIDTH),
        "down": normal(num_experts, WIDTH, HIDDEN),
    }
    x = random.standard_normal((mesh.size * TOKENS_PER_RANK, HIDDEN), np.float32)
    target = np.tanh(x @ normal(HIDDEN, HIDDEN))
    return jax.tree.map(place, params, SPECS), place(x, P("ep")), place(target, P("ep"))


def say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def sharded(mesh: Mesh, function: Callable[..., Any], num_arrays: int, out_specs: Any) -> Any:
    in_specs = (SPECS, *[P("ep")] * num_arrays)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))


def compare(mesh: Mesh, params: Params, x: Array) -> bool:
    """In float32, which shows the smallest mistake, and in the dtype of the training."""
    errors = {}
    for dtype in dict.fromkeys([choose_dtype(), "float32"]):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*grouped_matmul.*float32", jax_ep.FallbackWarning)
            program = sharded(mesh, functools.partial(evaluate, dtype), 1, P())
            load, errors[dtype] = jax.block_until_ready(program(params, x))
    jax_ep.check()
    say(f"rows per rank: {' '.join(map(str, load.tolist()))}")
    agrees = {dtype: float(error) <= TOLERANCES[dtype] for dtype, error in errors.items()}
    for dtype, error in errors.items():
        kind = "against a dense layer" if dtype == "float32" else f"in {dtype}"
        say(f"largest error {kind}: {float(error):.1e} ({'ok' if agrees[dtype] else 'TOO LARGE'})")
    return all(agrees.values())


def run(num_steps: int) -> bool:
    """Trains on all of JAX's devices. Returns whether the result agrees with the dense layer."""
    jax.config.update("jax_default_matmul_precision", "highest")
    jax_ep.initialize()  # Only a job of several processes needs this.
    mesh = Mesh(np.array(jax.devices()), ("ep",))
    num_experts = mesh.size * -(-16 // mesh.size)
    params, x, target = make_problem(mesh, num_experts)

    say(
        f"{num_experts} experts, top-{TOP_K}, {TOKENS_PER_RANK} tokens per rank, on {mesh.size} x "
        f"{jax.devices()[0].device_kind} in {jax.process_count()} process(es)"
    )
    program = sharded(mesh, train_step, 2, (SPECS, P())).lower(params, x, target)
    has_exchanges = re.search("custom_call @jax_ep_(?!grouped_)", program.as_text())
    say(f"backend: {'cuda' if has_exchanges else 'xla'}")
    step = program.compile()
    for index in range(1, num_steps + 1):
        params, loss = jax.block_until_ready(step(params, x, target))
        if index in (1, num_steps) or index % max(num_steps // 10, 1) == 0:
            say(f"step {index:4}  loss {float(loss):8.4f}")
    return compare(mesh, params, x)
