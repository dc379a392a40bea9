"""What is installed, whether it fits together, and which backend follows from it."""

import dataclasses
import functools
import importlib.metadata
import platform
import subprocess
from collections.abc import Iterator, Sequence

from jax_ep import __version__, launch
from jax_ep.network.advice import Finding
from jax_ep.network.gpus import Driver, Gpu
from jax_ep.runtime import build, native, nvshmem, peer_access
from jax_ep.runtime.build import CUDA_MAJOR_VERSIONS, Mismatch
from jax_ep.runtime.native import MIN_COMPUTE_CAPABILITY, KernelsUnavailable


@dataclasses.dataclass(frozen=True)
class Software:
    """The obstacles say why the extension or NVSHMEM did not load, and are otherwise "".

    Attributes:
        cuda: The major version that the extension was built for, or None without one.
        plugins: The version of each of JAX's plugins, by its major version of CUDA.
    """

    versions: dict[str, str | None]
    cuda: int | None
    plugins: dict[int, str]
    library: nvshmem.Library | None
    extension_obstacle: str
    nvshmem_obstacle: str
    nvshmem_mismatch: Mismatch | None
    driver: Driver | None

    @property
    def install_advice(self) -> str:
        """For the CUDA that JAX has, or else that we have, or else the newest that can run."""
        newest = self.driver.cuda_major_version if self.driver else max(CUDA_MAJOR_VERSIONS)
        usable = [cuda for cuda in CUDA_MAJOR_VERSIONS if cuda <= newest] or CUDA_MAJOR_VERSIONS
        cuda = max(usable, key=lambda cuda: (cuda in self.plugins, cuda == self.cuda))
        return f"From a clone of jax_ep, run: {build.install_command(cuda)}"


def inspect(driver: Driver | None) -> Software:
    built, library, mismatch, extension_obstacle, nvshmem_obstacle = None, None, None, "", ""
    try:
        native.extension()
    except KernelsUnavailable as error:
        extension_obstacle = str(error)
    else:
        built = build.cuda_version()
        try:
            library = nvshmem.load()
        except KernelsUnavailable as error:
            nvshmem_obstacle = str(error)
            mismatch = error if isinstance(error, Mismatch) else None
    plugins = {cuda: _installed(f"jax-cuda{cuda}-plugin") for cuda in CUDA_MAJOR_VERSIONS}
    versions = {
        "python": platform.python_version(),
        "jax_ep": __version__,
        "extension": __version__ if built else None,
        "extension_cuda": f"{built[0]}.{built[1]}" if built else None,
        "architectures": (";".join(build.architectures()) if built else "") or None,
        **{name: _installed(name) for name in ("jax", "jaxlib")},
        **{f"jax-cuda{cuda}-plugin": version for cuda, version in plugins.items()},
        "nvshmem": nvshmem.name_version(library.version) if library else None,
        "driver": driver.version if driver else None,
    }
    return Software(
        versions=versions,
        cuda=built[0] if built else None,
        plugins={cuda: version for cuda, version in plugins.items() if version},
        library=library,
        extension_obstacle=extension_obstacle,
        nvshmem_obstacle=nvshmem_obstacle,
        nvshmem_mismatch=mismatch,
        driver=driver,
    )


def misfits(software: Software, gpus: Sequence[Gpu], uses_ibgda: bool) -> Iterator[Finding]:
    """What is missing matters only on a host with GPUs."""
    jaxlib, install = software.versions["jaxlib"], software.install_advice
    for cuda, version in software.plugins.items():
        if version != jaxlib:
            yield Finding(f"jax-cuda{cuda}-plugin is {version}, but jaxlib is {jaxlib}.", install)
    yield from (mismatch.finding for mismatch in _mismatches(software, gpus))
    if software.nvshmem_mismatch:
        yield software.nvshmem_mismatch.finding
    yield from _duplicates(software)
    if driver_obstacle := _driver_obstacle(software):
        yield Finding(f"The kernels cannot run, because {driver_obstacle}.", _driver_fix(software))
    if not gpus:
        return
    if not software.plugins:
        yield Finding("This host has NVIDIA GPUs, but JAX has no CUDA plugin.", install)
    if software.extension_obstacle:
        yield Finding(f"jax_ep has no kernels, because {software.extension_obstacle}.", install)
    if software.library and (obstacle := software.library.ibgda_obstacle) and uses_ibgda:
        yield Finding(f"The kernels cannot span hosts, because {obstacle}.", install)
    if software.nvshmem_obstacle and not software.nvshmem_mismatch:
        yield Finding(f"Processes cannot be connected: {software.nvshmem_obstacle}.", install)


def _mismatches(software: Software, gpus: Sequence[Gpu]) -> Iterator[Mismatch]:
    """Those that leave no kernels even to one process."""
    if software.cuda is None:
        return
    checks = [
        functools.partial(build.check_gpu, gpu.name, gpu.compute_capability)
        for gpu in gpus
        if gpu.compute_capability
    ]
    if software.plugins and software.cuda not in software.plugins:
        checks.insert(0, functools.partial(build.check_plugin, *software.plugins))
    for check in checks:
        try:
            check()
        except Mismatch as mismatch:
            yield mismatch


def _duplicates(software: Software) -> Iterator[Finding]:
    if software.cuda is None:
        return
    if len(software.plugins) > 1:
        unwanted = next(cuda for cuda in software.plugins if cuda != software.cuda)
        yield Finding(
            f"JAX has plugins for both CUDA 12 and 13, and may use either, but jax_ep was built "
            f"for CUDA {software.cuda}.",
            f"Run: {build.replace_plugin_command(unwanted)}",
        )
    has_both = all(_installed(f"nvidia-nvshmem-cu{cuda}") for cuda in CUDA_MAJOR_VERSIONS)
    if has_both and not software.nvshmem_mismatch:
        yield Finding(
            "NVSHMEM's wheels for both CUDA 12 and 13 are installed, and overwrite each other.",
            f"Run: {build.replace_nvshmem_command()}",
        )


def backend(software: Software, gpus: Sequence[Gpu]) -> tuple[str, str]:
    """What `backend="auto"` would pick, and why."""
    if not software.plugins:
        return "xla", "JAX has no CUDA plugin"
    try:
        num_gpus = launch.count_gpus()
    except subprocess.CalledProcessError:
        return "none", "JAX failed to list its devices, with the error that it printed"
    obstacles = (
        "" if num_gpus else "JAX finds no NVIDIA GPU",
        software.extension_obstacle,
        _driver_obstacle(software),
        *map(str, _mismatches(software, gpus)),
        *(
            f"the kernels need compute capability {MIN_COMPUTE_CAPABILITY}.0, "
            f"which {gpu.name} lacks"
            for gpu in gpus
            if gpu.compute_capability and gpu.compute_capability[0] < MIN_COMPUTE_CAPABILITY
        ),
    )
    if obstacle := next(filter(None, obstacles), ""):
        return "xla", obstacle
    several_processes = (
        f"A job of several processes gets the xla backend, because {software.nvshmem_obstacle}"
        if software.nvshmem_obstacle
        else "A job of several processes needs one for each GPU"
    )
    sentences = f"JAX finds {num_gpus} NVIDIA GPU(s)", _on_one_process(num_gpus), several_processes
    return "cuda", ". ".join(filter(None, sentences))


def _on_one_process(num_gpus: int) -> str:
    if num_gpus == 1:
        return ""
    try:
        reaches = peer_access.survey(native.extension(), range(num_gpus))
    except KernelsUnavailable as error:
        return f"One process that drives several gets the xla backend, because {error}"
    if pair := peer_access.find_unmapped(range(num_gpus), reaches):
        return (
            f"GPUs {pair[0]} and {pair[1]} have no peer access, so in one process an expert group "
            "with both gets the xla backend"
        )
    return "All have peer access, so one process can drive them"


def _driver_obstacle(software: Software) -> str:
    driver = software.driver
    if driver is None or software.cuda is None or driver.cuda_major_version >= software.cuda:
        return ""
    return (
        f"driver {driver.version} supports CUDA {driver.cuda_major_version}, and they need "
        f"{software.cuda}"
    )


def _driver_fix(software: Software) -> str:
    if software.driver and software.driver.cuda_major_version in CUDA_MAJOR_VERSIONS:
        return f"Upgrade the driver, or use its CUDA. {software.install_advice}"
    return "Upgrade the driver."


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
