"""What the examples' command lines share: the choice of devices, and printing once per job."""

import argparse
import sys
from collections.abc import Sequence

import jax

import jax_ep
from jax_ep import launch


def make_parser(
    module: str, description: str | None, process_counts: Sequence[int] = (1, 2, 4, 8)
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m {module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--processes",
        type=int,
        choices=process_counts,
        metavar="N",
        help="run as this many processes, of one device each: %(choices)s",
    )
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer; got {text!r}")
    return int(text)


def connect(module: str, num_processes: int | None) -> None:
    """Starts JAX and jax_ep. A launcher exits here, after its job."""
    if not launch.join():
        if num_processes is not None:
            command = [sys.executable, "-m", module, *sys.argv[1:]]
            sys.exit(int(any(launch.run(command, num_processes, num_gpus=launch.count_gpus()))))
        jax.config.update("jax_num_cpu_devices", 8)
    jax_ep.initialize()


def start(module: str, num_processes: int | None) -> None:
    """Connects, and sets a mesh of all devices, with the axis "ep"."""
    connect(module, num_processes)
    jax.set_mesh(jax.make_mesh((jax.device_count(),), ("ep",)))


def say(text: str, *, end: str = "\n", aside: bool = False) -> None:
    if jax.process_index() == 0:
        print(text, end=end, file=sys.stderr if aside else sys.stdout, flush=True)


def describe_devices() -> str:
    kind = jax.devices()[0].device_kind
    return f"{jax.device_count()} x {kind} in {jax.process_count()} process(es)"
