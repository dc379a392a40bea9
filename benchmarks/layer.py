"""The whole layer, forward and backward: against plain JAX, and against the three calls."""

import functools
from typing import Any

from benchmarks import models, plain_layer
from benchmarks.models import BFLOAT16_ERROR, Model
from benchmarks.timing import in_turns, microseconds
from benchmarks.workload import report, sharded

MAX_RANKS = 4  # More of DeepSeek-V3's do not fit on one H100.
CAPACITY_FACTOR = 1.25


def compare_with_plain_jax(model: Model) -> None:
    """On one device, where plain JAX needs no collectives."""
    ours = model.lower(models.dropless).compile()
    plain = model.lower(functools.partial(plain_layer.layer, models.swiglu)).compile()
    params, x, *uniform = model.draw()
    cases = {"uniform": (params, x, *uniform), "real": (params, x, *models.real_routing(x))}
    for name, arguments in cases.items():
        models.check_agreement(ours(*arguments), plain(*arguments), BFLOAT16_ERROR)
        our_time, plain_time = in_turns([ours, plain], *arguments, calls=3)
        report(f"{model.name}, {name} routing: moe", our_time)
        report("  sort, gathers and grouped_matmul", plain_time)


def time_the_idle_loop(model: Model) -> None:
    """What `moe` pays to be ready for further rounds, on a GPU that no other rank competes for.

    A lone rank may need them only if its capacity is below the worst case, so some choices go
    nowhere. With seven of eight left it is ready for one more round, as a group of 2 ranks is by
    default. With one left it is ready for six, like a group of 8.
    """
    params, x, ids, weights = model.draw()
    for num_choices, capacity_factor in (7, 7.5 / 8), (1, 1.25 / 8):
        programs = _compile_both(model, capacity_factor)
        label = f"{model.name}, {num_choices} of 8 choices"
        _time_in_turns(label, programs, params, x, ids.at[:, num_choices:].set(-1), weights)


def compare_with_the_three_calls(model: Model) -> None:
    """On several ranks, which must also agree on the rounds."""
    programs = _compile_both(model, CAPACITY_FACTOR)
    imprecise = functools.partial(models.dropless, precise_gradients=False)
    others = [model.lower(layer).compile() for layer in (imprecise, models.by_hand)]
    names = "the three calls", "moe", "moe, imprecise", "worst-case capacity"
    for name, program in zip(names, programs + others, strict=True):
        num_bytes = program.memory_analysis().temp_size_in_bytes
        report(f"{model.name}, temporary memory per rank: {name}", num_bytes / 1e6, "MB")

    params, x, ids, weights = model.draw()
    _time_in_turns(model.name, programs, params, x, ids, weights)
    skewed = params, x, sharded(lambda ids: ids * 0)(ids), weights
    report("  moe, every token on one expert", microseconds(programs[1], *skewed, calls=1, runs=2))


def _compile_both(model: Model, capacity_factor: float) -> list[Any]:
    return [
        model.lower(functools.partial(layer, capacity_factor=capacity_factor)).compile()
        for layer in (models.by_hand, models.dropless)
    ]


def _time_in_turns(label: str, programs: list[Any], *arguments: Any) -> None:
    models.check_agreement(programs[1](*arguments)[0], programs[0](*arguments)[0], tolerance=0)
    by_hand, dropless = in_turns(programs, *arguments, calls=3, runs=21)
    report(f"{label}: the three calls", by_hand)
    report(f"  moe, {dropless / by_hand - 1:+.1%}", dropless)
