"""Times jax_ep through JAX: first several ranks, then one rank beside the floor and plain JAX.

Ranks that outnumber the GPUs share them under a private MPS daemon. `python -m jax_ep selftest`
runs the same parts across hosts.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence

import jax

import jax_ep
from benchmarks import balance, domains, fit, fp8, layer, matmul, mlp, overlap, sms, training
from benchmarks.models import MODELS, Model
from benchmarks.workload import Workload
from jax_ep import launch

# Runs a part on all of the job's ranks, and returns whether it timed anything.
Run = Callable[[argparse.Namespace], bool]


@dataclasses.dataclass(frozen=True)
class Part:
    """One row of `PARTS`.

    Attributes:
        most_ranks: How many of a job's ranks it uses. By default, all.
        needs_peers: Whether it means nothing on one rank.
        needs_one_domain: Whether it must keep to one host, whose ranks are in one NVLink domain.
        is_quick: Whether `selftest --quick` runs it.
    """

    run: Run
    most_ranks: int = sys.maxsize
    needs_peers: bool = False
    needs_one_domain: bool = False
    is_quick: bool = False

    def count_ranks(self, in_all: int, on_one_host: int) -> int:
        return min(self.most_ranks, on_one_host if self.needs_one_domain else in_all)


def attempt(run: Callable[[], None], needed_bytes: int = 0, label: str = "") -> bool:
    """Skips what does not fit in memory."""
    if not (obstacle := fit.lack_of_memory(needed_bytes)):
        try:
            run()
            return True
        except jax.errors.JaxRuntimeError as error:
            # One of several ranks cannot skip alone.
            if "RESOURCE_EXHAUSTED" not in str(error) or jax.process_count() > 1:
                raise
            obstacle = "the GPU ran out of memory"
    fit.say(f"  skipped{f' {label}' * bool(label)}: {obstacle}")
    return False


def with_workload(run: Callable[[Workload], None]) -> Run:
    def run_part(arguments: argparse.Namespace) -> bool:
        shape = {f.name: getattr(arguments, f.name) for f in dataclasses.fields(Workload)}
        work = fit.share_experts(Workload(**shape))
        return attempt(functools.partial(run, work), fit.estimate_workload_bytes(work))

    return run_part


def for_each_model(run: Callable[[Model], None]) -> Run:
    def run_part(arguments: argparse.Namespace) -> bool:
        were_timed = [
            attempt(functools.partial(run, model), fit.estimate_model_bytes(model), model.name)
            for model in map(MODELS.__getitem__, arguments.models)
        ]
        return any(were_timed)

    return run_part


def mlp_part(shapes: Sequence[mlp.Shape]) -> Run:
    def run_part(arguments: argparse.Namespace) -> bool:
        runs = [(functools.partial(mlp.run, s), s.estimate_bytes(), s.name) for s in shapes]
        return any([attempt(*run) for run in runs])

    return run_part


def time_balance(arguments: argparse.Namespace) -> bool:
    return attempt(balance.run, balance.shape_for(jax.device_count()).estimate_bytes())


def time_mlp_overlap(arguments: argparse.Namespace) -> bool:
    return attempt(overlap.run_mlp, overlap.MLP_SHAPE.estimate_bytes())


def time_one_rank(arguments: argparse.Namespace) -> bool:
    return with_workload(lambda work: training.time_one_rank(work, arguments.ranks))(arguments)


PARTS = {
    "training": Part(with_workload(training.time_passes), is_quick=True),
    "sms": Part(with_workload(sms.run), needs_peers=True),
    "domains": Part(with_workload(domains.run), needs_peers=True, needs_one_domain=True),
    "decode": Part(with_workload(fit.run_decode), needs_peers=True),
    "rounds": Part(
        for_each_model(layer.compare_with_the_three_calls), layer.MAX_RANKS, needs_peers=True
    ),
    "mlp-ranks": Part(mlp_part(mlp.ON_SEVERAL_RANKS), most_ranks=8, needs_peers=True),
    "balance": Part(time_balance, most_ranks=8, needs_peers=True),
    "mlp-overlap": Part(time_mlp_overlap, most_ranks=2, needs_peers=True),
    "one-rank": Part(time_one_rank, most_ranks=1),
    "matmul": Part(lambda arguments: attempt(matmul.run), most_ranks=1),
    "mlp": Part(mlp_part(mlp.SHAPES), most_ranks=1),
    "fp8": Part(lambda arguments: any([attempt(*run) for run in fp8.list_runs()]), most_ranks=1),
    "layer": Part(for_each_model(layer.compare_with_plain_jax), most_ranks=1),
    "loop": Part(for_each_model(layer.time_the_idle_loop), most_ranks=1),
    "overlap": Part(for_each_model(overlap.run), most_ranks=1),
}


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="what to time")
    parser.add_argument(
        "--models",
        nargs="+",
        choices=MODELS,
        default=MODELS,
        help="for the parts that time a layer",
    )
    for field in dataclasses.fields(Workload):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    return parser.parse_args(argv)


def find_obstacle(part: Part) -> str:
    if part.needs_peers and jax.device_count() == 1:
        return f"it needs several ranks{' on one host' * part.needs_one_domain}"
    return fit.lack_of_one_domain() if part.needs_one_domain else ""


def run_part(name: str, arguments: argparse.Namespace) -> bool:
    """Returns whether it timed anything. If not, it has printed why."""
    if obstacle := find_obstacle(PARTS[name]):
        fit.say(f"  skipped: {obstacle}")
        return False
    was_timed = PARTS[name].run(arguments)
    jax_ep.check()
    return was_timed


def memory_variables(ranks_per_gpu: int) -> dict[str, str]:
    return {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(0.92 / ranks_per_gpu)}


def count_ranks(name: str, arguments: argparse.Namespace) -> int:
    return PARTS[name].count_ranks(arguments.ranks, arguments.ranks)


def measure(arguments: argparse.Namespace) -> None:
    jax_ep.initialize()
    num_ranks = jax.device_count()
    for name in PARTS:
        if name in arguments.only and count_ranks(name, arguments) == num_ranks:
            fit.say(f"{name}: {num_ranks} rank(s) on {jax.devices()[0].device_kind}")
            run_part(name, arguments)


def main() -> int:
    arguments = parse_arguments()
    if launch.join():
        measure(arguments)
        return 0
    num_gpus = launch.count_gpus()
    if num_gpus == 0:
        sys.exit("The benchmarks need an NVIDIA GPU, and JAX finds none.")
    command = [sys.executable, "-m", "benchmarks", *sys.argv[1:]]
    sizes = {count_ranks(name, arguments) for name in arguments.only}
    for num_ranks in sorted(sizes, reverse=True):
        with launch.mps_if(num_ranks > num_gpus) as mps:
            variables = mps | memory_variables(-(-num_ranks // num_gpus))
            if any(launch.run(command, num_ranks, num_gpus=num_gpus, environment=variables)):
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
