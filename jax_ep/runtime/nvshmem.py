"""Finds the NVSHMEM library, and says which variables it needs."""

import ctypes
import dataclasses
import importlib.util
import os
import pathlib
import re

from jax_ep.runtime import build, environment, native
from jax_ep.runtime.config import as_nvshmem_variables
from jax_ep.runtime.native import KernelsUnavailable
from jax_ep.runtime.nic_choice import HEEDS_NICS
from jax_ep.runtime.rdma_plan import RELAXED_ORDERING, TRANSPORT, RdmaPlan, uses_gpunetio

Version = tuple[int, ...]
OLDEST_VERSION = (3, 4, 5)
HEAP_STEP_BYTES = 32 << 20

# Here the layout of IBGDA's QPs changed. Older device code would send to the wrong peers.
_NEW_QP_LAYOUT = (3, 5)

_NETWORK_LIBRARY = "libjax_ep_network.so"
_HOST_LIBRARY = "libnvshmem_host.so.3"
# Before NVSHMEM 3.8, and from it on.
_MULTI_PORT = ("NVSHMEM_IBGDA_ENABLE_MULTI_PORT", "NVSHMEM_ENABLE_MULTI_PORT")

# We take memory from NVSHMEM and none of its collectives, so these only cost time and memory.
_DEFAULTS = {
    "NVSHMEM_DISABLE_NCCL": "1",
    "NVSHMEM_DISABLE_NVLS": "1",
    "NVSHMEM_CUMEM_GRANULARITY": str(HEAP_STEP_BYTES),
}
_NO_NIC_DEFAULTS = {
    TRANSPORT: "none",
    # That thread spins on a core, and without a NIC serves only calls that we never make.
    "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY": "1",
}


@dataclasses.dataclass(frozen=True)
class Library:
    version: Version
    path: pathlib.Path

    @property
    def ibgda_plugin(self) -> pathlib.Path | None:
        """By the name that NVSHMEM opens, which ends in the version of its plugin interface."""
        paths = self.path.parent.glob("nvshmem_transport_ibgda.so.*")
        return max((x for x in paths if re.search(r"\.so\.\d+$", x.name)), default=None)

    @property
    def ibgda_obstacle(self) -> str:
        """Why our kernels cannot drive this library's QPs, or ""."""
        built = native.extension().built_nvshmem_version()
        if not _read_version(built) < _NEW_QP_LAYOUT <= self.version:
            return ""
        return (
            f"jax_ep was built with NVSHMEM {built}, whose IBGDA does not work with the "
            f"{name_version(self.version)} that is loaded: install NVSHMEM {built}, build jax_ep "
            "with the one that you have, or set ibgda=off"
        )

    def has_ibgda_loaded(self) -> bool:
        """NVSHMEM unloads a plugin that fails to start, but not one that then fails to connect."""
        try:
            ctypes.CDLL(str(self.ibgda_plugin), os.RTLD_NOLOAD)
        except OSError:
            return False
        return True


def load() -> Library:
    """Loads NVSHMEM without starting it, or raises KernelsUnavailable. Needs no GPU."""
    extension = native.extension()
    found = _find()
    if os.path.isabs(found):
        build.check_nvshmem(pathlib.Path(found))
    try:
        version = extension.load_nvshmem(found)
    except RuntimeError as error:
        raise KernelsUnavailable(
            f"NVSHMEM could not be loaded ({error}); "
            f"install the cuda{build.cuda_version()[0]} extra"
        ) from None
    path = pathlib.Path(extension.nvshmem_path())
    if str(path) != found:  # Only now is the loader's choice known. It has not touched CUDA yet.
        build.check_nvshmem(path)
    return Library(_read_version(version), path)


def name_version(version: Version) -> str:
    return ".".join(map(str, version))


def _read_version(text: str) -> Version:
    return tuple(map(int, text.split(".")))


def load_kernels() -> None:
    """Loads those that call NVSHMEM, after `load`. Needs no GPU."""
    extension = native.extension()
    extension.load_network_library(
        str(pathlib.Path(extension.__file__).with_name(_NETWORK_LIBRARY))
    )


def attach_kernels(*, uses_ibgda: bool) -> None:
    """Lets kernels span domains once NVSHMEM has started, or raises KernelsUnavailable."""
    if uses_ibgda and (obstacle := load().ibgda_obstacle):
        raise KernelsUnavailable(obstacle)
    try:
        load_kernels()
        native.extension().attach_network(native.ordinal())
    except RuntimeError as error:
        raise KernelsUnavailable(str(error)) from None


def variables(
    version: Version,
    plan: RdmaPlan | None,
    *,
    is_one_machine: bool = False,
    uses_fabric: bool = False,
) -> dict[str, str]:
    """What NVSHMEM must find in the environment. A job that uses no NIC has no `plan`."""
    defaults = _DEFAULTS | (_NO_NIC_DEFAULTS if plan is None else _rdma_defaults(version, plan))
    if version >= (3, 7):
        defaults["NVSHMEM_CPU_AFFINITY"] = "OFF"  # The process's threads are JAX's to place.
    result = {name: environment.users(name) or value for name, value in defaults.items()}
    result[RELAXED_ORDERING] = str(int(plan is not None and plan.relaxed_ordering))
    if not uses_fabric:  # Otherwise it would need IMEX even within a host.
        result["NVSHMEM_DISABLE_MNNVL"] = "1"
    if plan is not None:
        return result | _rdma_variables(plan)
    # On one machine, the user may want a transport for GPUs without peer access.
    if not is_one_machine:
        result |= {TRANSPORT: "none", "NVSHMEM_IB_ENABLE_IBGDA": "0"}
        if uses_gpunetio():
            result["NVSHMEM_GPUNETIO_ENABLE_GDAKI"] = "0"
    return result


def _rdma_variables(plan: RdmaPlan) -> dict[str, str]:
    result = as_nvshmem_variables(vars(plan.config) | vars(plan))
    if plan.proxy != "ibrc" or TRANSPORT in os.environ:  # NVSHMEM takes an empty one as none.
        result[TRANSPORT] = plan.proxy
    if plan.named_nic:
        result |= {"NVSHMEM_HCA_LIST": plan.named_nic.name, HEEDS_NICS: "1"}
    return result


def _rdma_defaults(version: Version, plan: RdmaPlan) -> dict[str, str]:
    if plan.proxy == "libfabric":
        return {"NVSHMEM_LIBFABRIC_PROVIDER": "efa"} if plan.nic and plan.nic.is_efa else {}
    # Our unit of work is a warp's. The default differs between versions.
    defaults = {"NVSHMEM_IBGDA_RC_MAP_BY": "warp"}
    if environment.users("NVSHMEM_HCA_PE_MAPPING"):
        defaults[HEEDS_NICS] = "1"
    if not any(map(environment.users, _MULTI_PORT)):
        defaults[_MULTI_PORT[version >= (3, 8)]] = "0"
    # Before 3.5, NVSHMEM skips devices with other names, even those in its list.
    if version < (3, 5) and plan.named_nic and "mlx5" not in plan.named_nic.device:
        defaults["NVSHMEM_HCA_PREFIX"] = plan.named_nic.device
    return defaults


def _find() -> str:
    """The copy from pip if there is one, and otherwise whichever the system's loader finds."""
    package = importlib.util.find_spec("nvidia")
    roots = (package and package.submodule_search_locations) or []
    paths = (pathlib.Path(root, "nvshmem", "lib", _HOST_LIBRARY) for root in roots)
    return next((str(path) for path in paths if path.exists()), _HOST_LIBRARY)
