"""Gives each GPU of a host a NIC, within the limits that the settings put on the choice."""

import dataclasses
import re
from collections.abc import Sequence

from jax_ep.network import assignment
from jax_ep.network.nics import Nic
from jax_ep.network.pci import Place
from jax_ep.runtime import environment, nccl, quantities
from jax_ep.runtime.config import Config, all_names

HEEDS_NICS = "NVSHMEM_ENABLE_NIC_PE_MAPPING"  # From 3.8, a list of NICs is ignored without it.

_NIC_VARIABLES = ("NVSHMEM_HCA_LIST", "NVSHMEM_HCA_PE_MAPPING")


@dataclasses.dataclass(frozen=True)
class Choice:
    """`picks` has each GPU's NIC. `notes` say what shaped the choice, and what it leaves idle."""

    picks: list[Nic | None]
    notes: tuple[str, ...]


def choose(config: Config, nics: Sequence[Nic], gpus: Sequence[Place]) -> Choice:
    """Raises ValueError if our settings or NVSHMEM's leave no NIC."""
    source, names = (all_names("nic"), config.nic) if config.nic else _users_list()
    notes: list[str] = []
    if names == quantities.NO_NIC:
        pool = []
    elif names:
        pool = _named(nics, gpus, source, names)
    else:
        pool = assignment.compute_network(_allowed_by_nccl(nics, notes), gpus)
    picks = assignment.assign(gpus, pool)
    if idle := assignment.left_idle(gpus, pool, picks):
        notes.append(
            f"Each GPU uses one port, which leaves {', '.join(nic.name for nic in idle)} idle."
        )
    return Choice(picks, tuple(notes))


def user_maps_nics() -> bool:
    """Whether the user has NVSHMEM hand the NICs out. A plain list only limits our choice."""
    variable = _users_list()[0]
    return variable == "NVSHMEM_HCA_PE_MAPPING" or (
        bool(variable) and environment.is_on(HEEDS_NICS)
    )


def _named(nics: Sequence[Nic], gpus: Sequence[Place], source: str, names: str) -> list[Nic]:
    excludes = names.startswith("^")
    if not nics:
        return [] if excludes else list(map(_on_trust, names.split(",")))
    allowed = [nic for nic in assignment.select(nics, names, source) if nic.is_active]
    if not allowed and (not excludes or any(nic.is_active for nic in nics)):
        raise ValueError(f"{source} is {names!r}, which leaves no port that is active")
    return assignment.compute_network(allowed, gpus) if excludes else allowed


def _allowed_by_nccl(nics: Sequence[Nic], notes: list[str]) -> list[Nic]:
    """NCCL reaches EFA through a plugin, which heeds neither variable."""
    efa = [nic for nic in nics if nic.is_efa]
    others = [nic for nic in nics if not nic.is_efa]
    if others and nccl.setting("NCCL_IB_DISABLE") == "1":
        notes.append("NCCL_IB_DISABLE=1 rules out InfiniBand and RoCE, unless `nic` names a NIC.")
        return efa
    if others and (names := nccl.setting("NCCL_IB_HCA")):
        notes.append(f"NCCL_IB_HCA={names} limits the choice of NICs, unless `nic` names some.")
        return efa + nccl.allowed_nics(others, names)
    return list(nics)


def _users_list() -> tuple[str, str]:
    """The variable through which the user limits NVSHMEM's NICs, and the names in it."""
    for variable in _NIC_VARIABLES:
        if text := environment.users(variable):
            without_counts = re.sub(r"(:\d+):\d+", r"\1", text)
            return variable, quantities.named(variable, quantities.read_nic_names, without_counts)
    return "", ""


def _on_trust(name: str) -> Nic:
    """Where sysfs shows no NIC, as in some containers, a name is taken as it is."""
    device, _, port = name.partition(":")
    return Nic(device, int(port or 1), state="")
