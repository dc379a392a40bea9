"""How a process's packets are marked and addressed: traffic class, service level and GID."""

import dataclasses

from jax_ep.network.advice import Finding
from jax_ep.network.gids import best_gid
from jax_ep.network.nics import Nic
from jax_ep.runtime import environment, nccl
from jax_ep.runtime.config import Config, all_names, read_setting

_MOST_ROCE_PRIORITY = 7
_GID_VARIABLES = ("NVSHMEM_IB_ADDR_FAMILY", "NVSHMEM_IB_ADDR_RANGE", "NVSHMEM_IB_ROCE_VERSION_NUM")
_NCCL_VARIABLES = {
    "traffic_class": "NCCL_IB_TC",
    "service_level": "NCCL_IB_SL",
    "gid_index": "NCCL_IB_GID_INDEX",
}


@dataclasses.dataclass(frozen=True)
class Addressing:
    """None leaves a value to NVSHMEM. `notes` say which came from the host or from NCCL."""

    traffic_class: int | None
    service_level: int | None
    gid_index: int | None
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()


def check_fits(config: Config, nic: Nic | None) -> None:
    """Raises ValueError for what NVSHMEM would mask, or fail on without naming the setting."""
    for name in _NCCL_VARIABLES:
        if nic and (expected := _misfit(nic, name, value := getattr(config, name))):
            raise ValueError(f"{all_names(name)} must be {expected}; got {value}")


def decide(config: Config, nic: Nic | None, *, is_named: bool) -> Addressing:
    """`is_named` says whether NVSHMEM is sure to use this NIC, and not only one like it."""
    values = {name: getattr(config, name) for name in _NCCL_VARIABLES}
    if nic is None or nic.is_efa:
        return Addressing(**values)
    notes, findings = [], []
    is_infiniband = nic.link_layer == "InfiniBand"
    if is_infiniband:
        if values["traffic_class"]:
            problem = f"traffic_class is left out, because on InfiniBand, which {nic.name} uses, "
            findings.append(Finding(problem + "it can keep QPs from connecting.", "Unset it."))
        values["traffic_class"] = 0 if environment.users("NVSHMEM_IB_TRAFFIC_CLASS") else None
    elif values["traffic_class"] is None and nic.traffic_class is not None:
        # The driver forces it on NCCL, whatever NCCL_IB_TC says, but IBGDA goes past the driver.
        values["traffic_class"] = nic.traffic_class
        notes.append(f"traffic_class is {nic.traffic_class}, as the host sets it for {nic.name}.")

    has_gid_rule = any(map(environment.users, _GID_VARIABLES))
    applies = {"traffic_class": not is_infiniband, "gid_index": not (is_infiniband or has_gid_rule)}
    for name, variable in _NCCL_VARIABLES.items():
        text = nccl.setting(variable)
        if values[name] is not None or not applies.get(name, True) or text in ("", "-1"):
            continue
        try:
            values[name] = _read_fitting(nic, name, text)
            notes.append(f"{name} is {values[name]}, as {variable} sets it.")
        except ValueError as expected:
            problem = f"{variable}={text} is not followed, because {name} must be {expected}."
            findings.append(Finding(problem, f"Correct it, or set {name}."))
    if is_named and values["gid_index"] is None and not has_gid_rule:
        values["gid_index"] = gid.index if (gid := best_gid(nic.gids)) else None
    return Addressing(**values, notes=tuple(notes), findings=tuple(findings))


def _read_fitting(nic: Nic, name: str, text: str) -> int:
    value = read_setting(name, text)
    if expected := _misfit(nic, name, value):
        raise ValueError(expected)
    return value


def _misfit(nic: Nic, name: str, value: int | None) -> str:
    """What the value must be on this NIC, or "" if it is."""
    if value is None or not nic.is_roce:
        return ""
    if name == "service_level" and value > _MOST_ROCE_PRIORITY:
        return f"from 0 to {_MOST_ROCE_PRIORITY} on RoCE, which {nic.name} uses"
    if name == "gid_index" and nic.gids and all(gid.index != value for gid in nic.gids):
        table = ", ".join(f"{gid.index} ({gid.address}, {gid.kind})" for gid in nic.gids)
        return f"one of {nic.name}'s GIDs: {table}"
    return ""
