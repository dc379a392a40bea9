"""Steps of `initialize` that every process takes, and that may block inside CUDA or NVSHMEM."""

import collections
import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from jax_ep.runtime import rendezvous
from jax_ep.runtime.config import Config
from jax_ep.runtime.errors import CommunicationError

_Result = TypeVar("_Result")

_PATIENCE_S = 2.0  # Between looks at how the other processes have fared.


class StepFailed(CommunicationError):
    """Every process answered, and on some the step ended with an error. None is merely late."""


def on_all_processes(what: str, action: Callable[[], Any], config: Config) -> list[Any]:
    """Returns every process's result, or raises on all of them."""
    step = f"jax_ep.initialize() ({what})"
    outcome = _await_outcome(step, _in_background(action, "NVSHMEM"), config.timeout_s)
    outcomes = rendezvous.all_gather(step, outcome, config.timeout_s)
    for key, kind in ("error", StepFailed), ("timeout", CommunicationError):
        errors = collections.defaultdict(list)
        for process, theirs in enumerate(outcomes):
            if key in theirs:
                errors[theirs[key]].append(process)
        if errors:
            causes = (f"on {rendezvous.name_processes(who)}: {why}" for why, who in errors.items())
            raise kind(f"{what} failed {'; '.join(causes)}")
    return [theirs["result"] for theirs in outcomes]


def within(timeout_s: float, action: Callable[[], _Result], library: str = "NVSHMEM") -> _Result:
    try:
        return _in_background(action, library).result(timeout_s)
    except TimeoutError:
        raise CommunicationError(_overdue(library, timeout_s)) from None


def _await_outcome(
    step: str, future: concurrent.futures.Future[Any], timeout_s: float
) -> dict[str, Any]:
    """Gives up once another process has failed, since NVSHMEM would wait for it for ever."""
    deadline = time.monotonic() + timeout_s
    while concurrent.futures.wait([future], min(_PATIENCE_S, timeout_s)).not_done:
        if any("error" in theirs for theirs in rendezvous.peek(step)):
            return {}
        if time.monotonic() >= deadline:
            return {"timeout": _overdue("NVSHMEM", timeout_s)}
    try:
        return {"result": future.result()}
    except (RuntimeError, ValueError) as error:
        return {"error": str(error)}


def _in_background(
    action: Callable[[], _Result], library: str
) -> concurrent.futures.Future[_Result]:
    """The library has no timeout, so it is called on a thread that can be left behind."""
    future: concurrent.futures.Future[_Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"jax_ep {library}", daemon=True).start()
    return future


def _overdue(library: str, timeout_s: float) -> str:
    return f"{library} did not return within timeout_s={timeout_s:g}"
