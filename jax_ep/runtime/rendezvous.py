"""Exchanges small messages between all processes, through JAX's coordination service."""

import json
import time
from collections.abc import Iterable
from typing import Any

import jax

from jax_ep import _compat
from jax_ep.runtime.errors import CommunicationError

# Processes make the same calls in the same order, so they number their rounds alike.
_next_round = 0


def name_processes(processes: Iterable[int]) -> str:
    return ", ".join(f"process {process}" for process in processes)


def post(step: str, message: Any) -> str:
    """Sends this process's message without waiting for the others'. Returns the round's key."""
    global _next_round
    client = _compat.coordination_client()
    if client is None:
        raise RuntimeError(f"{step} needs jax.distributed.initialize() to have been called")
    directory, _next_round = _directory(_next_round), _next_round + 1
    try:
        client.key_value_set(f"{directory}{jax.process_index()}", json.dumps([step, message]))
    except jax.errors.JaxRuntimeError as error:
        raise _lost_coordinator(step) from error
    return directory


def all_gather(step: str, message: Any, timeout_s: float) -> list[Any]:
    """Returns every process's message, or raises naming those that sent none in time."""
    directory = post(step, message)
    deadline = time.monotonic() + timeout_s
    pause_s = 0.001
    while len(received := _read(step, directory)) < jax.process_count():
        if time.monotonic() > deadline:
            missing = sorted(set(range(jax.process_count())) - set(received))
            raise CommunicationError(
                f"{step} failed on process {jax.process_index()}: no answer from "
                f"{name_processes(missing)} within timeout_s={timeout_s:g}. "
                "Every process must make this call."
            )
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.25)
    return [received[process] for process in sorted(received)]


def reserve_directory() -> str:
    """A round for keys of the caller's own."""
    global _next_round
    _next_round += 1
    return _directory(_next_round - 1)


def peek(step: str) -> list[Any]:
    """What others have already sent in the round that this process has yet to join."""
    return list(_read(step, _directory(_next_round)).values())


def _directory(round_number: int) -> str:
    return f"jax_ep/{round_number}/"


def _read(step: str, directory: str) -> dict[int, Any]:
    try:
        entries = _compat.coordination_client().key_value_dir_get(directory)
    except jax.errors.JaxRuntimeError as error:
        raise _lost_coordinator(step) from error
    received = {}
    for key, text in entries:
        process = int(key.rpartition("/")[2])
        its_step, received[process] = json.loads(text)
        if its_step != step:
            raise CommunicationError(
                f"process {jax.process_index()} is in {step}, but process {process} is in "
                f"{its_step}. All processes must make the same calls in the same order."
            )
    return received


def _lost_coordinator(step: str) -> CommunicationError:
    return CommunicationError(f"{step} failed: no answer from JAX's coordinator on process 0.")
