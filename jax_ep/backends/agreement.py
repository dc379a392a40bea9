"""Checks that CPU processes are present and agree, before the xla backend exchanges any data.

XLA's CPU collectives hang, abort or mix up rows otherwise. So before each operation the ranks
compare notes through JAX's coordination service, as the kernels do through their flags.
"""

import collections
import functools
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jax_ep import _compat
from jax_ep.backends.interface import NUM_TABLES, Layout, group_devices, plans
from jax_ep.backends.xla import on_bits
from jax_ep.runtime import session
from jax_ep.runtime.errors import CommunicationError

# How many operations each (group, rank) of this process has begun.
_epochs: collections.Counter[tuple[str, int]] = collections.Counter()


def checked(
    operation: str,
    operands: Sequence[Array],
    mesh: Mesh,
    layout: Layout,
    flags: dict[str, int],
    call_site: int,
) -> list[Array]:
    """Returns `operands`, such that nothing can send them before all ranks have agreed."""
    first_sent = 0 if plans(operation) else NUM_TABLES
    arrays = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in operands[first_sent:])
    note = (
        f"{operation} of {arrays} with num_experts={layout.num_experts}, "
        f"capacity={layout.capacity}, alignment={layout.alignment}, "
        f"entries={list(operands[0].shape)}, "
        f"encoding={int(flags.get('encoding', 0))}, as call {call_site} of its program"
    )
    compare = functools.partial(_compare, note, mesh.devices.ravel(), group_devices(mesh, layout))
    position = lax.axis_index(mesh.axis_names)

    def ask() -> Array:
        answer = jax.pure_callback(compare, jax.ShapeDtypeStruct((), jnp.bool_), position)
        return answer & (position >= 0)  # For the same varying axes as the other branch.

    # No square is 2, so the collective never runs. It makes XLA keep the callback in order with all
    # other collectives, without which two ranks could each block in a different one.
    agreed = lax.cond(
        position * position != 2, ask, lambda: lax.psum(position, layout.axis_names) > position
    )
    return [
        on_bits(lambda bits: jnp.where(agreed, bits, jnp.zeros_like(bits)), x) for x in operands
    ]


def _compare(note: str, devices: np.ndarray, groups: np.ndarray, position: Array) -> np.bool_:
    session.check(wait=False)
    ((index, rank),) = np.argwhere(groups == devices[int(np.asarray(position))]).tolist()
    members = groups[index]
    group = "-".join(str(device.id) for device in members)
    _epochs[group, rank] += 1
    epoch = _epochs[group, rank]
    client = _compat.coordination_client()

    def key(epoch: int, rank: int) -> str:
        return f"jax_ep/operation/{group}/{epoch}/{rank}"

    def name(rank: int) -> str:
        return f"rank {rank} (process {members[rank].process_index})"

    client.key_value_set(key(epoch, rank), note)
    if epoch > 2:  # Every peer has read it, or we could not have finished the last operation.
        client.key_value_delete(key(epoch - 2, rank))
    timeout_s = session.current().config.timeout_s
    deadline = time.monotonic() + timeout_s
    for peer in range(len(members)):
        try:
            wait_ms = max(round(1000 * (deadline - time.monotonic())), 1000)
            theirs = client.blocking_key_value_get(key(epoch, peer), wait_ms)
        except jax.errors.JaxRuntimeError:
            message = (
                f"{name(rank)} had no answer from {name(peer)} within timeout_s={timeout_s:g}."
            )
            # A peer that turns up late must not go ahead alone.
            client.key_value_set(
                key(epoch, rank), f"nothing, since {message}", allow_overwrite=True
            )
        else:
            if theirs == note:
                continue
            message = (
                f"{name(rank)} ran {note}, but {name(peer)} ran {theirs.rstrip('.')}. "
                "All ranks must run the same operations in the same order."
            )
        session.record_failure(message)
        raise CommunicationError(message)
    return np.True_
