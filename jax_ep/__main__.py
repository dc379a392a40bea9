"""The command line: `python -m jax_ep demo`, `doctor` and `selftest`."""

import argparse
import functools
import json
import os
import pathlib
import sys
from collections.abc import Callable
from typing import NoReturn

import jax

from jax_ep import CommunicationError, Config, __version__, demo, launch
from jax_ep.doctor import report, text, watch
from jax_ep.network import sysfs
from jax_ep.runtime import quantities, rdma
from jax_ep.selftest import cluster, hosts, options, task

MAX_PROCESSES = cluster.MAX_LOCAL_PROCESSES


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jax_ep: {message}\n")


def _typed(read: Callable[[object], object]) -> Callable[[str], object]:
    def convert(typed: str) -> object:
        try:
            return read(typed)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"must be {expected}; got {typed!r}") from None

    return convert


def _read_folder(typed: object) -> pathlib.Path:
    if not os.path.isdir(path := os.path.expanduser(str(typed))):
        raise ValueError("a folder")
    return pathlib.Path(path)


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="python -m jax_ep", description="Expert parallelism for JAX.")
    parser.add_argument("--version", action="version", version=f"jax_ep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser("demo", help="train a small MoE layer", description=demo.__doc__)
    command.add_argument(
        "--processes",
        type=_typed(quantities.whole_number(1, MAX_PROCESSES)),
        metavar="N",
        help="start N local processes with one device each (default: one per GPU, or with no GPU "
        "a single process with 8 CPU devices)",
    )
    command.add_argument(
        "--steps",
        type=_typed(quantities.whole_number(1, 10**6)),
        default=50,
        help="default: %(default)s",
    )

    command = commands.add_parser(
        "doctor",
        help="report on this host's software, GPUs and NICs",
        description="Reports what initialize() would do on this host, and what is wrong with it.",
    )
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument(
        "--sysfs-root",
        type=_typed(_read_folder),
        default=pathlib.Path(sysfs.DEFAULT_ROOT),
        metavar="DIR",
        help="default: %(default)s",
    )
    command.add_argument(
        "--num-local-gpus",
        type=_typed(rdma.read_num_local_gpus),
        metavar="N",
        help="how many GPUs share the NICs (default: all of this host's)",
    )
    command.add_argument(
        "--watch",
        type=_typed(quantities.read_seconds),
        metavar="SECONDS",
        help="instead, measure the traffic on each bond slave and NIC for this long",
    )

    command = commands.add_parser(
        "selftest",
        help="run the distributed tests and the benchmarks, on this host or across a cluster",
        description="Runs the distributed tests and then the benchmarks, with one process for each "
        "GPU. Start it once for this host, or as every task of srun or mpirun.",
    )
    _add_work_options(command.add_argument_group("what to run").add_argument)
    _add_job_options(command.add_argument_group("where, and for how long").add_argument)
    return parser


def _add_work_options(add: Callable[..., object]) -> None:
    add(
        "--only",
        nargs="+",
        metavar="PART",
        help="suite, benchmarks, or the names of benchmarks such as training (default: all)",
    )
    add("--quick", action="store_true", help="a few tests of every operation, and one benchmark")
    add("-k", default="", metavar="EXPRESSION", help="choose tests by name, as in pytest")
    add(
        "--backend",
        choices=["cuda", "xla"],
        help="test this one alone (default: both on GPUs, and otherwise xla)",
    )
    add(
        "--ranks-per-domain",
        type=_typed(quantities.read_count),
        metavar="N",
        help="force NVLink domains of this size on the tests",
    )
    add("--models", nargs="+", metavar="MODEL", help="for the benchmarks of a layer (default: all)")


def _add_job_options(add: Callable[..., object]) -> None:
    seconds = {"type": _typed(quantities.read_seconds), "metavar": "TIME"}
    add(
        "--processes",
        type=_typed(quantities.whole_number(1, 2**20)),
        metavar="N",
        help="the number of ranks, all on this host unless --coordinator is given (default: one "
        "for each task of srun or mpirun, or else for each GPU, or else 2 on CPU)",
    )
    add(
        "--coordinator",
        type=_typed(cluster.read_address),
        metavar="HOST:PORT",
        help="where rank 0 listens (default: as JAX detects it)",
    )
    add(
        "--process-id",
        type=_typed(quantities.whole_number(0, 2**20)),
        metavar="RANK",
        help="this task's rank, if neither srun nor mpirun started it",
    )
    add(
        "--log-dir",
        type=lambda typed: pathlib.Path(os.path.expanduser(typed)),
        metavar="DIR",
        help="where each host keeps its ranks' logs (default: a new temporary folder)",
    )
    defaults = options.Options()
    add("--timeout", **seconds, default=defaults.timeout_s, help="for the whole run, such as 30min")
    add(
        "--hang-timeout",
        **seconds,
        default=defaults.hang_timeout_s,
        help="for one test, or one figure of a benchmark (default: %(default)g s)",
    )
    add(
        "--start-timeout",
        **seconds,
        default=defaults.start_timeout_s,
        help="for all ranks to start and connect (default: %(default)g s)",
    )


def _plan_selftest(arguments: argparse.Namespace) -> Callable[[], int]:
    """Raises ValueError, before anything starts, if the arguments do not fit together."""
    chosen = options.Options(
        parts=options.choose_parts(arguments.only, arguments.quick),
        models=options.choose_models(arguments.models),
        keywords=arguments.k,
        is_quick=arguments.quick,
        backend=arguments.backend,
        ranks_per_domain=arguments.ranks_per_domain,
        timeout_s=arguments.timeout,
        hang_timeout_s=arguments.hang_timeout,
        start_timeout_s=arguments.start_timeout,
        log_directory=arguments.log_dir,
    )
    host = hosts.describe()
    given = arguments.coordinator, arguments.processes, arguments.process_id
    place = cluster.find(*given, num_gpus=len(host.gpus))
    if (chosen.ranks_per_domain or 0) > place.size:
        raise ValueError(f"--ranks-per-domain must be at most the number of ranks, {place.size}")
    return functools.partial(task.run, chosen, place, host)


def _run_demo(num_processes: int | None, num_steps: int) -> int:
    if not launch.join():
        num_gpus = launch.count_gpus()
        if num_processes is not None or num_gpus > 1:
            command = [sys.executable, "-m", "jax_ep", "demo", f"--steps={num_steps}"]
            statuses = launch.run(command, num_processes or num_gpus, num_gpus=num_gpus)
            if any(statuses):
                print(f"jax_ep: the processes ended with statuses {statuses}", file=sys.stderr)
            return int(any(statuses))
        jax.config.update("jax_num_cpu_devices", 8)
    return 0 if demo.run(num_steps) else 1


def _run_doctor(arguments: argparse.Namespace) -> str:
    tree = sysfs.Sysfs(arguments.sysfs_root)
    if arguments.watch is None:
        data, show = report.gather(tree, arguments.num_local_gpus), text.show_report
    else:
        data, show = watch.measure(tree, arguments.watch), text.show_traffic
    return json.dumps(data, indent=2) if arguments.json else show(data)


def main(argv: list[str] | None = None) -> int:
    parser = _make_parser()
    arguments = parser.parse_args(argv)
    try:
        try:
            if arguments.command == "doctor":
                print(_run_doctor(arguments))
                return 0
            Config()
            if arguments.command == "selftest":
                run = _plan_selftest(arguments)
            else:
                run = functools.partial(_run_demo, arguments.processes, arguments.steps)
        except ValueError as error:
            parser.error(str(error))
        return run()
    except CommunicationError as error:
        parser.exit(1, f"jax_ep: {error}\n")
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
