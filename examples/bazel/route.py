"""Sends each token to its expert's device."""

import jax
import jax.numpy as jnp

import jax_ep

EP = jax.P("ep")


@jax.jit
@jax.shard_map(in_specs=EP, out_specs=EP)
def route(tokens: jax.Array, expert_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With one expert a device, returns the rows of each and how many are in use."""
    plan = jax_ep.plan(expert_ids, num_experts=jax.device_count(), axis_name="ep")
    return jax_ep.dispatch(tokens, plan), plan.group_sizes


def deal(tokens_per_device: int) -> list[list[int]]:
    """Deals numbered tokens to the experts in turn, and returns what each has received."""
    size = jax.device_count()
    with jax.set_mesh(jax.make_mesh((size,), ("ep",))):
        numbers = jax.device_put(jnp.arange(size * tokens_per_device)[:, None], EP)
        rows, counts = jax.device_get(route(numbers, numbers % size))
    return [own[:count].tolist() for own, count in zip(rows.reshape(size, -1), counts, strict=True)]


def start() -> None:
    jax.config.update("jax_num_cpu_devices", 4)  # For a machine without GPUs.
    jax_ep.initialize()


if __name__ == "__main__":
    start()
    for expert, tokens in enumerate(deal(3)):
        print(f"expert {expert} received tokens {tokens}")
