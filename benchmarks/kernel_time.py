"""Times calls by their kernels, so that frameworks compare without the cost of their launches."""

import pathlib
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

PAUSE_S = 0.1  # Before each run, because a GPU that stays busy slows down.
UNTIMED_CALLS, TIMED_CALLS = 5, 20


class Work(NamedTuple):
    start: Callable[[], Any]
    wait: Callable[[Any], Any]  # For what `start` returned.


def microseconds(works: Sequence[Work]) -> list[float]:
    """For each, the total time of one call's kernels. JAX's profiler sees PyTorch's too."""
    for work in works:
        work.wait(work.start())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            by_host = [_run(work) for work in works]
        runs = _read_runs(next(pathlib.Path(folder).rglob("*.xplane.pb")))
    num_calls = UNTIMED_CALLS + TIMED_CALLS
    if len(runs) != len(works) or any(len(run) % num_calls for run in runs):
        print("  The profiler did not see every kernel, so these times include the launches.")
        return by_host
    return [run.reshape(num_calls, -1)[UNTIMED_CALLS:].sum(1).mean() / 1e3 for run in runs]


def _run(work: Work) -> float:
    time.sleep(PAUSE_S)
    start = time.perf_counter()
    for _ in range(UNTIMED_CALLS + TIMED_CALLS - 1):
        work.start()
    work.wait(work.start())
    return (time.perf_counter() - start) / (UNTIMED_CALLS + TIMED_CALLS) * 1e6


def _read_runs(path: pathlib.Path) -> list[np.ndarray]:
    """The kernels' durations in ns, cut at the pauses."""
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    lines = [line for plane in planes if "GPU" in plane.name for line in plane.lines]
    events = [event for line in lines if "Stream" in line.name for event in line.events]
    if not events:
        return []
    starts, durations = np.array(sorted((x.start_ns, x.duration_ns) for x in events)).T
    return np.split(durations, 1 + np.flatnonzero(np.diff(starts) > PAUSE_S * 1e9))
