"""What the extension was compiled for, and whether JAX's plugin, NVSHMEM and the GPU fit that."""

import pathlib
import re
from typing import Any

from jax_ep.network.advice import Finding
from jax_ep.runtime import fatbin, native
from jax_ep.runtime.native import MIN_COMPUTE_CAPABILITY, KernelsUnavailable

CUDA_MAJOR_VERSIONS = (13, 12)  # The default comes first.


class Mismatch(KernelsUnavailable):
    """Something is installed that does not fit this build."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. {fix}")
        self.finding = Finding(f"{problem}.", fix)


def cuda_version() -> tuple[int, int]:
    number = native.extension().cuda_version
    return number // 1000, number % 1000 // 10


def architectures() -> list[str]:
    """In CMake's notation. Empty if the build did not record them."""
    return getattr(native.extension(), "architectures", "").split()


def install_command(cuda: int) -> str:
    return f'JAX_EP_CUDA={cuda} pip install ".[cuda{cuda}]"'


def replace_nvshmem_command() -> str:
    """Uninstalling either wheel removes the other's files too."""
    wheels = " ".join(f"nvidia-nvshmem-cu{cuda}" for cuda in sorted(CUDA_MAJOR_VERSIONS))
    wanted = f"nvidia-nvshmem-cu{cuda_version()[0]}=={native.extension().built_nvshmem_version()}"
    return f"pip uninstall -y {wheels} && pip install {wanted}"


def replace_plugin_command(unwanted: int) -> str:
    return (
        f"pip uninstall -y jax-cuda{unwanted}-plugin jax-cuda{unwanted}-pjrt && "
        f'pip install "jax[cuda{cuda_version()[0]}]"'
    )


def check_device(device: Any) -> None:
    """Raises KernelsUnavailable unless the kernels suit JAX's `device`. Calls nothing in CUDA."""
    # Devices that only stand in for a GPU, to lower a program for one, name no CUDA.
    if plugin := re.search(r"\bcuda (\d{5})\b", device.client.platform_version.lower()):
        check_plugin(int(plugin[1]) // 1000)
    if capability := re.fullmatch(r"(\d+)\.(\d)", str(getattr(device, "compute_capability", ""))):
        if int(capability[1]) < MIN_COMPUTE_CAPABILITY:
            raise KernelsUnavailable(
                f"they need compute capability {MIN_COMPUTE_CAPABILITY}.0, and "
                f"{device.device_kind} has {capability[0]}"
            )
        check_gpu(device.device_kind, (int(capability[1]), int(capability[2])))


def check_plugin(cuda: int) -> None:
    built = cuda_version()[0]
    if cuda == built:
        return
    fix = f"To change JAX's, run: {replace_plugin_command(cuda)}"
    if cuda in CUDA_MAJOR_VERSIONS:
        fix = f"To change jax_ep's, run in its clone: {install_command(cuda)}. {fix}"
    raise Mismatch(f"jax_ep was built for CUDA {built}, but JAX's plugin is for CUDA {cuda}", fix)


def check_nvshmem(path: pathlib.Path) -> None:
    """Judges by the file, because the wheels for CUDA 12 and 13 install to the same path."""
    built, cuda = cuda_version()[0], fatbin.cuda_major_version(path)
    if cuda not in (None, built):
        raise Mismatch(
            f"jax_ep was built for CUDA {built}, but the NVSHMEM at {path} is for CUDA {cuda}",
            f"Run: {replace_nvshmem_command()}",
        )


def check_gpu(name: str, capability: tuple[int, int]) -> None:
    """A GPU that is too old for any build is not this build's fault, and passes."""
    built = architectures()
    if capability[0] < MIN_COMPUTE_CAPABILITY or not built:
        return
    if not any(_may_run(architecture, capability) for architecture in built):
        major, minor = capability
        raise Mismatch(
            f"jax_ep was built for the architectures {';'.join(built)}, but {name} has compute "
            f"capability {major}.{minor}",
            f"Run in jax_ep's clone: {install_command(cuda_version()[0])} "
            f"-C cmake.define.CMAKE_CUDA_ARCHITECTURES={major}{minor}-real",
        )


def _may_run(architecture: str, capability: tuple[int, int]) -> bool:
    parts = re.fullmatch(r"(\d+)(\d)([af]?)(-real|-virtual)?", architecture)
    if parts is None:  # Such as "native", which leaves the verdict to CUDA.
        return True
    target = int(parts[1]), int(parts[2])
    if parts[3] == "a":
        return capability == target
    # Only plain PTX carries over to later generations.
    is_portable = not parts[3] and parts[4] != "-real"
    return capability >= target and (is_portable or capability[0] == target[0])
