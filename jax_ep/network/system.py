"""What RDMA and NVLink between hosts need of a host besides the hardware."""

import ctypes
import dataclasses
import re

from jax_ep.network import sysfs
from jax_ep.network.sysfs import Sysfs

_PEER_MEMORY_FILES = (
    "kernel/mm/memory_peers/nv_mem/version",
    "kernel/mm/memory_peers/nvidia-peermem/version",
    "module/nvidia_peermem/version",
)
# AWS's installer puts it where the loader may not look. Once loaded, it is found by its name.
_LIBFABRIC = ("libfabric.so.1", *(f"/opt/amazon/efa/{x}/libfabric.so.1" for x in ("lib", "lib64")))
_CAP_IPC_LOCK, _CAP_SYS_ADMIN = 1 << 14, 1 << 21


@dataclasses.dataclass(frozen=True)
class System:
    """None stands for what is not known, which is taken to be in order.

    Attributes:
        gdrcopy: Whether both its library and its device file are there.
        gpu_doorbells: Whether NVIDIA's driver lets a GPU map a NIC's registers.
        memlock_bytes: How much memory this process may pin. Also None without a limit.
        imex_channel: Whether it may share GPU memory with other hosts of an NVLink fabric.
    """

    libibverbs: bool | None = None
    libfabric: bool | None = None
    gdrcopy: bool | None = None
    peermem: bool | None = None
    dma_buf: bool | None = None
    gpu_doorbells: bool | None = None
    memlock_bytes: int | None = None
    imex_channel: bool | None = None


def inspect(tree: Sysfs, *, dma_buf: bool | None, uses_libfabric: bool) -> System:
    """Only CUDA knows `dma_buf`. Leaves the RDMA libraries loaded: see `hold`."""
    if not tree.is_live:
        return System()
    root = sysfs.SYSTEM_ROOT
    status = re.search(r"CapEff:\s*([0-9a-f]+)", sysfs.read(root / "proc/self/status"))
    capabilities = int(status[1], 16) if status else 0
    limit = re.search(r"Max locked memory +(\d+)", sysfs.read(root / "proc/self/limits"))
    parameters = sysfs.read(root / "proc/driver/nvidia/params")
    is_overridden = bool(re.search(r"PeerMappingOverride=(0x)?0*1\b", parameters, re.IGNORECASE))
    hold("libmlx5.so.1")
    return System(
        libibverbs=hold("libibverbs.so.1"),
        libfabric=any(map(hold, _LIBFABRIC)) if uses_libfabric else None,
        gdrcopy=(root / "dev/gdrdrv").exists() and hold("libgdrapi.so.2"),
        peermem=any(sysfs.read(tree.root / file) for file in _PEER_MEMORY_FILES),
        dma_buf=dma_buf,
        gpu_doorbells=is_overridden or bool(capabilities & _CAP_SYS_ADMIN) if parameters else None,
        memlock_bytes=int(limit[1]) if limit and not capabilities & _CAP_IPC_LOCK else None,
        imex_channel=bool(sysfs.children(root / "dev/nvidia-caps-imex-channels")),
    )


def hold(library: str) -> bool:
    """Loads a library for good, and says whether it could.

    Newer NVSHMEMs close these libraries at exit, while their proxy thread still runs in them. Our
    reference keeps them mapped. Finalising NVSHMEM would do too, but hangs if a peer is dead.
    """
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
