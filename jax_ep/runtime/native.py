"""Loads the compiled extension, which only the cuda backend needs."""

import functools
import importlib
from typing import Any

import jax

from jax_ep._version import __version__

MIN_COMPUTE_CAPABILITY = 8


class KernelsUnavailable(Exception):
    """The cuda backend cannot be used. The message completes "..., because"."""


@functools.cache
def extension() -> Any:
    """Imports the extension and registers its FFI targets. Touches no GPU."""
    try:
        module = importlib.import_module("_jax_ep_native")
    except ImportError as error:
        raise KernelsUnavailable(
            f"its compiled extension could not be imported ({error}); run `pip install .` on "
            "Linux, with JAX_EP_CUDA set to 13 or 12 and not to off"
        ) from error
    if module.__version__ != __version__:
        raise KernelsUnavailable(
            f"the compiled extension is version {module.__version__} and the Python code is "
            f"{__version__}; install jax_ep again"
        )
    for name, stages in module.ffi_targets().items():
        jax.ffi.register_ffi_target(name, stages, platform="CUDA")
    return module


def is_nvidia(device: Any) -> bool:
    return "cuda" in device.client.platform_version.lower()


def ordinal() -> int:
    """CUDA's number for this process's GPU."""
    return jax.local_devices()[0].local_hardware_id


def failure() -> str:
    """What the kernels have reported, or ""."""
    return extension().failure() if extension.cache_info().currsize else ""
