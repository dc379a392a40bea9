"""Greedy decoding through mixture-of-experts layers, with the whole loop in one program.

    python -m examples.decode                  # 8 CPU devices, or one GPU
    python -m examples.decode --processes 2

The model is random. Its logits are checked against the same model with all experts on one device.
"""

import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from examples import jobs

VOCABULARY, HIDDEN, LAYERS, TOP_K, LOCAL_EXPERTS = 24, 256, 2, 2, 2
SEQUENCES_PER_RANK, MAX_LENGTH, END = 2, 16, 0

Model = dict[str, Array]
Experts = Callable[[Array, Array, Array, Array], Array]


def sharded_experts(x: Array, ids: Array, weights: Array, local_matrices: Array) -> Array:
    in_fp8, plan = jax_ep.low_latency_dispatch(
        x, ids, num_experts=LOCAL_EXPERTS * lax.axis_size("ep"), axis_name="ep", fp8=True
    )
    rows = jnp.tanh(jax_ep.grouped_matmul(in_fp8, local_matrices, plan.group_sizes))
    return jax_ep.low_latency_combine(rows, plan, weights)


def dense_experts(x: Array, ids: Array, weights: Array, local_matrices: Array) -> Array:
    matrices = lax.all_gather(local_matrices, "ep", tiled=True)
    outputs = jnp.tanh(jnp.einsum("th,tkhf->tkf", x, matrices[ids]))
    return jnp.einsum("tk,tkf->tf", jnp.where(ids >= 0, weights, 0), outputs)


def logits_after(model: Model, tokens: Array, experts: Experts) -> Array:
    x = model["embedding"][tokens]
    for layer in range(LAYERS):
        ids, weights = jax_ep.route(model["routers"][layer][tokens], TOP_K)
        ids = jnp.where(tokens[:, None] == END, -1, ids)  # A finished sequence costs no traffic.
        x = x + experts(x, ids, weights, model["experts"][:, layer])
    return x @ model["head"]


def generate(model: Model, prompts: Array) -> tuple[Array, Array]:
    """Returns the tokens, and for each sequence the largest error in its logits."""

    def step(tokens: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        logits = logits_after(model, tokens, sharded_experts)
        error = jnp.abs(logits - logits_after(model, tokens, dense_experts)).max(axis=1)
        following = jnp.where(tokens == END, END, logits.argmax(axis=1))
        return following, (following, error)

    # Every rank takes every step, finished or not, because its experts still serve the others.
    _, (tokens, errors) = lax.scan(step, prompts, length=MAX_LENGTH)
    return tokens.T, errors.max(axis=0)


def run() -> bool:
    mesh = Mesh(np.array(jax.devices()), ("ep",))
    random = np.random.default_rng(2)
    num_experts = LOCAL_EXPERTS * mesh.size

    def place(array: np.ndarray, spec: P) -> Array:
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    arrays = {
        "embedding": random.standard_normal((VOCABULARY, HIDDEN)),
        "routers": random.standard_normal((LAYERS, VOCABULARY, num_experts)),
        "experts": random.standard_normal((num_experts, LAYERS, HIDDEN, HIDDEN)) / HIDDEN**0.5,
        "head": random.standard_normal((HIDDEN, VOCABULARY)) / HIDDEN**0.5,
    }
    specs = dict.fromkeys(arrays, P()) | {"experts": P("ep")}
    prompts = place(random.integers(1, VOCABULARY, SEQUENCES_PER_RANK * mesh.size), P("ep"))
    sharded = jax.shard_map(generate, mesh=mesh, in_specs=(specs, P("ep")), out_specs=P("ep"))
    tokens, errors = jax.jit(sharded)(jax.tree.map(place, arrays, specs), prompts)
    jax_ep.check()

    for shard in tokens.addressable_shards:
        for sequence in np.asarray(shard.data):
            print(" ".join(f"{token:2}" for token in sequence if token != END))
    error = max(float(np.max(shard.data)) for shard in errors.addressable_shards)
    print(f"largest error in a logit, against dense layers without FP8: {error:.3f}")
    return error < 0.2


def main() -> int:
    parser = jobs.make_parser("examples.decode", __doc__, process_counts=range(1, 17))
    jobs.connect("examples.decode", parser.parse_args().processes)
    return 0 if run() else 1


if __name__ == "__main__":
    sys.exit(main())
