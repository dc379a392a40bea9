"""`moe_mlp`, and two micro-batches by hand, with and without `Config(overlap=True)`.

Ranks on one GPU have no link to wait for. Held to few SMs, exchanges take about as long as on one.
"""

import functools
import pathlib
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_ep
from benchmarks import mlp, models
from benchmarks.timing import in_turns
from benchmarks.workload import report, sharded

NUM_SMS = 16
# For programs that import it. Overlapped calls stay out of command buffers by themselves.
WITHOUT_OUR_CALLS_IN_GRAPHS = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN"}
SETTINGS: dict[str, dict[str, Any]] = {
    f"one after another, on {NUM_SMS} SMs": {"num_sms": NUM_SMS, "overlap": False},
    f"overlapped, on {NUM_SMS} SMs": {"num_sms": NUM_SMS, "overlap": True},
    "one after another, on all SMs": {"num_sms": "all", "overlap": False},
}
MLP_SHAPE, MLP_SMS = mlp.SHAPES[0]._replace(experts=16), 4
MLP_SETTINGS: dict[str, dict[str, Any]] = {
    "on all SMs": {"num_sms": "all", "overlap": False},
    f"on {MLP_SMS} SMs": {"num_sms": MLP_SMS, "overlap": False},
    f"on {MLP_SMS} SMs, overlapped": {"num_sms": MLP_SMS, "overlap": True},
}


def _compile_with_each(settings: Iterable[dict[str, Any]], lower: Callable[[], Any]) -> list[Any]:
    """A compiled program keeps its settings, so the defaults can return afterwards."""
    programs = []
    for fields in settings:
        jax_ep.initialize(jax_ep.Config(**fields))
        programs.append(lower().compile())
    jax_ep.initialize(jax_ep.Config())
    return programs


def _both_passes(ids: Array, *inputs: Any, **options: Any) -> Any:
    y, undo = jax.vjp(functools.partial(mlp.fused, ids, **options), *inputs)
    return undo(y)  # So the passes cannot hide each other's exchanges.


def _lending(ids: Array, *inputs: Any) -> Any:
    """Every token's first choice is expert 0, so its rank lends it."""
    return _both_passes(ids.at[:, 0].set(0), *inputs, spare_experts=1)


def run_mlp() -> None:
    arguments = sharded(MLP_SHAPE.draw)()
    layers: dict[str, Any] = {"forward": mlp.fused, "both": _both_passes, "lending": _lending}
    for label, layer in layers.items():
        lower = functools.partial(sharded(layer).lower, *arguments)
        programs = _compile_with_each(MLP_SETTINGS.values(), lower)
        models.check_agreement(programs[-1](*arguments), programs[0](*arguments), tolerance=0)
        times = in_turns(programs, *arguments, calls=3)
        for name, time in zip(MLP_SETTINGS, times, strict=True):
            report(f"{label}, exchanges {name}, {time / times[0]:.2f} x", time)


def in_halves(params: Any, x: Array, ids: Array, weights: Array) -> Array:
    """One half travels while the other is with its experts. The barriers pair them up."""
    xs, weights_of = jnp.split(x, 2), jnp.split(weights, 2)
    plans = [models.plan(half) for half in jnp.split(ids, 2)]

    def compute(half: int, rows: Array) -> Array:
        return models.swiglu(params, rows, plans[half].group_sizes)

    def combine(half: int, rows: Array) -> Array:
        return jax_ep.combine(rows, plans[half], weights_of[half], zero_tail=False)

    a = jax_ep.dispatch(xs[0], plans[0], zero_tail=False)
    a, b, plans = lax.optimization_barrier((a, xs[1], plans))
    a, b = lax.optimization_barrier((compute(0, a), jax_ep.dispatch(b, plans[1], zero_tail=False)))
    b, a = lax.optimization_barrier((compute(1, b), combine(0, a)))
    return jnp.concatenate([a, combine(1, b)])


def run(model: models.Model) -> None:
    programs = _compile_with_each(SETTINGS.values(), lambda: model.lower(in_halves))
    arguments = model.draw()
    for program in programs[1:]:
        models.check_agreement(program(*arguments), programs[0](*arguments), tolerance=0)
    for name, time in zip(SETTINGS, in_turns(programs, *arguments, calls=3), strict=True):
        report(f"{model.name}, {name}", time)
    for name, program in zip(SETTINGS, programs, strict=True):
        exchanging, hidden = _profile(program, arguments)
        report(f"  in our exchanges, {name}", exchanging)
        report("    of which beside another kernel", hidden)


def _is_exchange(kernel: str) -> bool:
    return "jax_ep::" in kernel and "jax_ep::matmul::" not in kernel


def _profile(program: Any, arguments: Any) -> tuple[float, float]:
    """Microseconds in our exchanges during one call, and the part in which others ran too."""
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            jax.block_until_ready(program(*arguments))
        (path,) = pathlib.Path(directory).rglob("*.xplane.pb")
        gpu = jax.profiler.ProfileData.from_file(str(path)).find_plane_with_name("/device:GPU:0")
        assert gpu is not None
        streams = [line for line in gpu.lines if line.name.startswith("Stream")]
        spans = [(e.start_ns, e.end_ns, _is_exchange(e.name)) for s in streams for e in s.events]
    ours = [(start, end) for start, end, is_ours in spans if is_ours]
    hidden = sum(
        max(0, min(end, other_end) - max(start, other_start))
        for start, end in ours
        for other_start, other_end, is_ours in spans
        if not is_ours
    )
    return sum(end - start for start, end in ours) / 1000, hidden / 1000
