"""Reads NCCL's settings, so that a cluster that is set up for NCCL needs none of ours."""

import os
import pathlib
from collections.abc import Sequence

from jax_ep.network import sysfs
from jax_ep.network.nics import Nic
from jax_ep.runtime import environment


def setting(variable: str) -> str:
    """From the environment, or else the user's file, or else the system's. "" if it is not set."""
    if value := environment.users(variable):
        return value
    own = environment.users("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in pathlib.Path(own), sysfs.SYSTEM_ROOT / "etc/nccl.conf":
        for line in sysfs.read(path).splitlines():
            name, _, value = line.partition("=")
            if name.strip() == variable:
                return environment.unquote(value)
    return ""


def allowed_nics(nics: Sequence[Nic], names: str) -> list[Nic]:
    """By NCCL_IB_HCA's rules: ^ excludes, and a name is a prefix unless the list starts with =."""
    excludes, names = names.startswith("^"), names.removeprefix("^")
    is_exact, names = names.startswith("="), names.removeprefix("=")
    entries = [f"{entry.strip()}:".split(":") for entry in names.split(",") if entry.strip()]

    def is_listed(nic: Nic) -> bool:
        return any(
            (nic.device == name if is_exact else nic.device.startswith(name))
            and port in ("", str(nic.port))
            for name, port, *_ in entries
        )

    return [nic for nic in nics if is_listed(nic) != excludes]
