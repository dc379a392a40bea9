"""Works out which ranks this process runs, and where it finds the others."""

import dataclasses
import importlib
import importlib.util
import ipaddress
import os
import re
from collections.abc import Sequence

from jax_ep.runtime import quantities

LOCAL, BY_HAND = "local processes", "--coordinator"
LOOPBACK = "127.0.0.1"
MAX_LOCAL_PROCESSES = 64
_CPU_PROCESSES = 2
# Each launcher's variables for the job's size and this task's rank. mpirun comes first, because
# within a Slurm allocation its tasks inherit Slurm's variables from its own daemons.
_VARIABLES = {
    "Open MPI": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    "Slurm": ("SLURM_NTASKS", "SLURM_PROCID"),
    "MPI": ("PMI_SIZE", "PMI_RANK"),
}


@dataclasses.dataclass(frozen=True)
class Place:
    """`ranks` are those that this process runs. The director listens at `host` and `port`."""

    launcher: str
    size: int
    ranks: Sequence[int]
    host: str = LOOPBACK
    port: int = 0

    @property
    def is_private(self) -> bool:
        """Whether to listen on `host` alone. A name may mean another address on other hosts."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def read_address(value: object) -> tuple[str, int]:
    match = re.fullmatch(r"\[?([\w.:%-]+?)\]?:(\d{1,5})", str(value).strip(), re.ASCII)
    if match is None or not 0 < int(match[2]) < 2**16:
        raise ValueError("rank 0's host and a free port, such as node1:29500 or [fd00::1]:29500")
    return match[1], int(match[2])


def find(
    coordinator: tuple[str, int] | None, size: int | None, rank: int | None, num_gpus: int
) -> Place:
    """The arguments are the operator's. Raises ValueError if they do not describe a job."""
    launcher = _find_launcher()
    if rank is not None or (coordinator is not None and launcher is None):
        coordinator = coordinator or _coordinator_in_environment()
        if coordinator is None or size is None or rank is None:
            raise ValueError(
                "outside srun and mpirun, --coordinator, --processes and --process-id go together"
            )
        if rank >= size:
            raise ValueError(f"--process-id must be less than --processes, {size}; got {rank}")
        return Place(BY_HAND, size, [rank], *coordinator)
    if launcher is not None:
        num_tasks = _read_variable(_VARIABLES[launcher][0])
        if size in (None, num_tasks):
            return _place_task(launcher, coordinator or _coordinator_in_environment())
        if num_tasks > 1:
            raise ValueError(
                f"--processes is {size}, but {launcher} started {num_tasks} tasks, each of which "
                "is one rank. Leave it out, and start one task for each GPU"
            )
    size = size or num_gpus or _CPU_PROCESSES
    if size > MAX_LOCAL_PROCESSES:
        raise ValueError(f"--processes must be at most {MAX_LOCAL_PROCESSES} on one host")
    return Place(LOCAL, size, range(size))


def _find_launcher() -> str | None:
    for launcher, names in _VARIABLES.items():
        # A batch script and salloc's shell have Slurm's variables too, but are no step's tasks.
        if launcher == "Slurm" and not _is_in_a_slurm_step():
            continue
        if all(name in os.environ for name in names):
            return launcher
    return None


def _is_in_a_slurm_step() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "0")
    # Slurm numbers its own steps, such as the interactive one, down from 2**32.
    return "SLURM_STEP_NODELIST" in os.environ and step.isdecimal() and int(step) < 2**31


def _read_variable(name: str) -> int:
    return quantities.named(name, quantities.whole_number(0, 2**20), os.environ[name])


def _coordinator_in_environment() -> tuple[str, int] | None:
    name = "JAX_COORDINATOR_ADDRESS"
    return quantities.named(name, read_address, os.environ[name]) if os.environ.get(name) else None


def _place_task(launcher: str, coordinator: tuple[str, int] | None) -> Place:
    if coordinator is not None:
        size, rank = map(_read_variable, _VARIABLES[launcher])
        return Place(launcher, size, [rank], *coordinator)
    # Naming the method keeps JAX from taking one launcher for another, or asking a cloud.
    if launcher == "Slurm":
        address, size, rank = _ask_jax("slurm")
    elif "OMPI_MCA_orte_hnp_uri" in os.environ:
        address, size, rank = _ask_jax("ompi")
    elif importlib.util.find_spec("mpi4py"):
        address, size, rank = _ask_jax("mpi4py")
        # Left until exit, this would wait for ranks that may be lost by then.
        importlib.import_module("mpi4py.MPI").Finalize()
    else:
        raise ValueError(
            "JAX needs mpi4py to find rank 0 under this mpirun, as under any but Open MPI 4 and "
            "earlier. Install mpi4py, or pass --coordinator HOST:PORT with rank 0's host"
        )
    source = f"the address that JAX made of {launcher}'s variables"
    return Place(launcher, size, [rank], *quantities.named(source, read_address, address))


def _ask_jax(method: str) -> tuple[str, int, int]:
    try:
        return detect_cluster(method)
    except (ImportError, KeyError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"JAX's detection of the job by {method!r} failed with {error!r}. "
            "Pass --coordinator HOST:PORT with rank 0's host"
        ) from None


def detect_cluster(method: str) -> tuple[str, int, int]:
    """The coordinator, process count and id that `jax.distributed.initialize` would use."""
    from jax._src.clusters import ClusterEnv

    found: tuple = ClusterEnv.auto_detect_unset_distributed_params(None, None, None, [], method, 60)
    return found[:3]
