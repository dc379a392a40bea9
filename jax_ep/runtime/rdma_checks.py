"""Why NVSHMEM's transport between hosts could not start or would be slow, and what to do then."""

from collections.abc import Iterator, Sequence

from jax_ep.network import routes, system
from jax_ep.network.advice import Finding
from jax_ep.network.sysfs import Sysfs
from jax_ep.network.system import System
from jax_ep.runtime import environment, native, quantities
from jax_ep.runtime.native import KernelsUnavailable
from jax_ep.runtime.rdma_plan import PeerNic, RdmaPlan, uses_gpunetio

_LEAST_MEMLOCK_BYTES = 256 << 20
# From here on, NVSHMEM's libfabric transport can use several devices for one GPU.
_NEW_LIBFABRIC = (3, 6, 5)


def inspect_system(tree: Sysfs, plan: RdmaPlan, ordinal: int) -> System:
    try:
        dma_buf = native.extension().supports_dma_buf(ordinal) if tree.is_live else None
    except (KernelsUnavailable, RuntimeError):
        dma_buf = None
    if environment.is_on("NVSHMEM_IB_DISABLE_DMABUF"):
        dma_buf = False
    return system.inspect(tree, dma_buf=dma_buf, uses_libfabric=plan.proxy == "libfabric")


def obstacles(
    plan: RdmaPlan, peers: Sequence[PeerNic], host: System, version: tuple[int, ...]
) -> Iterator[Finding]:
    """With any of these, NVSHMEM would fail to start for the whole job."""
    if len(layers := {other.link_layer for other in peers if other.link_layer}) > 1:
        yield Finding(
            f"Processes use NICs that cannot reach each other: {' and '.join(sorted(layers))}.",
            "Name the NICs of one network in `nic`.",
        )
    if plan.config.nic == quantities.NO_NIC:
        yield Finding("nic is none, so no NIC is used.", "Unset it to span NVLink domains.")
    elif plan.proxy == "libfabric":
        yield from _on_libfabric(plan, host, version)
    elif plan.proxy == "ucx":
        return  # The user's own choice, which needs nothing that we can check.
    elif plan.nic is None:
        problem = (
            "This host has no active RDMA NIC, which groups that span hosts need unless NVLink "
            "joins them."
        )
        yield Finding(
            " ".join([problem, *plan.notes]),
            "If it has one, load its driver, and give a container /dev/infiniband and /sys.",
        )
    elif plan.proxy == "none" and not plan.ibgda and not uses_gpunetio():
        yield Finding(
            "IBGDA is off, and NVSHMEM_REMOTE_TRANSPORT names no other transport.", "Unset it."
        )
    else:
        yield from _on_verbs(host)


def _on_verbs(host: System) -> Iterator[Finding]:
    if host.libibverbs is False:
        yield Finding("libibverbs.so.1 could not be loaded.", "Install rdma-core.")
    if host.dma_buf is False and host.peermem is False:
        yield Finding(
            "NICs cannot reach GPU memory, with neither dma-buf nor nvidia_peermem.",
            "As root: modprobe nvidia_peermem. Or install NVIDIA's open kernel driver.",
        )


def _on_libfabric(plan: RdmaPlan, host: System, version: tuple[int, ...]) -> Iterator[Finding]:
    if host.libfabric is False:
        yield Finding(
            "libfabric.so.1 could not be loaded.",
            "Install it, on AWS with the EFA installer, and add its folder to LD_LIBRARY_PATH.",
        )
    if plan.nic and plan.nic.is_efa and host.gdrcopy is False and version < _NEW_LIBFABRIC:
        yield Finding(
            "NVSHMEM needs GDRCopy on EFA, but libgdrapi.so.2 or /dev/gdrdrv is missing.",
            "Install GDRCopy, load gdrdrv, and give a container /dev/gdrdrv.",
        )


def on_rails(peers: Sequence[PeerNic], process: int) -> Iterator[Finding]:
    """Every NIC must reach every other, which rails that are not joined do not allow."""
    own = peers[process]
    for peer, other in enumerate(peers):
        if cause := _gap(own, other):
            yield Finding(
                f"{own.nic} cannot reach {other.nic} of process {peer}: {cause}. NVSHMEM connects "
                "every two processes, also on different rails.",
                "Join the rails, or name the NICs of one rail in `nic`. With `nic` set, this is "
                "only a warning.",
            )
            return


def _gap(own: PeerNic, other: PeerNic) -> str:
    if own.subnet and other.subnet and own.subnet != other.subnet:
        return f"they are on different InfiniBand subnets ({own.subnet}; {other.subnet})"
    # The kernel resolves a host's own addresses without a route.
    is_known = own.interface and own.address and other.address and own.host != other.host
    if is_known and routes.lacks_route(own.interface, own.address, other.address):
        return f"{own.interface} has no route from {own.address} to {other.address}"
    return ""


def slowdowns(plan: RdmaPlan, host: System, version: tuple[int, ...]) -> Iterator[Finding]:
    """What may not stop NVSHMEM, but is worth mending."""
    if plan.nic is None:
        return
    if host.memlock_bytes is not None and host.memlock_bytes < _LEAST_MEMLOCK_BYTES:
        yield Finding(
            f"This process may lock only {host.memlock_bytes >> 10} KiB of memory, which the NIC's "
            "queues may exceed.",
            "Run `ulimit -l unlimited`, or give a container --ulimit memlock=-1 or IPC_LOCK.",
        )
    accepts_cpu = environment.users("NVSHMEM_IBGDA_NIC_HANDLER").lower().startswith("cpu")
    if plan.ibgda and host.gpu_doorbells is False and not accepts_cpu:
        handler = "cpu" if host.gdrcopy else "cpu_host_memory"
        yield Finding(
            "NVIDIA's driver does not let the GPU ring the NIC's doorbell, so IBGDA has a CPU "
            "thread do that, which is slower.",
            'Load the module nvidia with NVreg_RegistryDwords="PeerMappingOverride=1;", or set '
            f"NVSHMEM_IBGDA_NIC_HANDLER={handler} to accept it.",
        )
    if plan.nic.is_efa and version < _NEW_LIBFABRIC:
        yield Finding(
            "On EFA, this NVSHMEM uses one device for each GPU, and waits for each put to finish "
            "before it sends the next.",
            "Install NVSHMEM 3.6.5 or later.",
        )
