"""Lays the doctor's data out for a terminal."""

import textwrap
from collections.abc import Sequence
from typing import Any

_WIDTH = 100


def show_report(data: dict[str, Any]) -> str:
    verdict = "they fit together" if data["versions_fit"] else "see the warnings"
    sections = {
        f"Versions ({verdict})": _table(
            [(name, version or "none") for name, version in data["versions"].items()]
        ),
        f"Backend: {data['backend']}": _wrap(f"Reason: {data['backend_reason']}."),
        "GPUs": _table(
            [("rank", "name", "PCI", "NIC", "on the same", "GB/s")]
            + [_gpu_row(rank, gpu) for rank, gpu in enumerate(data["gpus"])]
        ),
        "NICs": _nics(data["nics"]),
        f"RDMA bandwidth per GPU: {data['rdma_gbs_per_gpu']:.4g} GB/s": [
            f"About {count} SMs keep up with that." for count in [data["sms_to_keep_up"]] if count
        ],
        "NVLink domains": _domains(data),
        "What RDMA and NVLink between hosts need": _table(
            [(name, _fact(name, value)) for name, value in data["system"].items()]
        ),
        "QPs of local rank 0, in a job of several hosts": _table(
            [(name, _setting(name, value)) for name, value in data["qp_plan"].items()]
        ),
        "NVSHMEM's variables for it": [f"{k}={v}" for k, v in data["nvshmem_env"].items()],
    }
    return _join(sections | _remarks(data))


def show_traffic(data: dict[str, Any]) -> str:
    rows = [
        (
            port["nic"],
            port["port"],
            f"{port['sent_gbits']:.2f}",
            None if port["share_of_sent"] is None else f"{port['share_of_sent']:.0%}",
            f"{port['received_gbits']:.2f}",
        )
        for port in data["traffic"]
    ]
    table = _table([("NIC", "port", "sent Gb/s", "share", "received Gb/s"), *rows])
    return _join({f"Traffic over {data['seconds']:.3g} s": table} | _remarks(data))


def _gpu_row(rank: int, gpu: dict[str, Any]) -> tuple[object, ...]:
    shared = (gpu["nic_distance"] or "").replace("_", " ")
    return rank, gpu["name"], gpu["pci_address"], gpu["nic"], shared, f"{gpu['rdma_gbs']:.4g}"


def _nics(nics: list[dict[str, Any]]) -> list[str]:
    rows = [
        (
            nic["name"],
            nic["state"],
            nic["link_layer"],
            f"{nic['usable_gbits']:g}",
            nic["pci_address"],
            _listed(nic["local_ranks"]),
            nic["bond"] and _bond(nic["bond"]),
        )
        for nic in nics
    ]
    heading = ("port", "state", "link layer", "Gb/s", "PCI", "ranks", "bond")
    return _table([heading, *rows]) if rows else ["None."]


def _bond(bond: dict[str, Any]) -> str:
    traits = " ".join(filter(None, (bond["mode"], bond["hash_policy"], bond["port_selection"])))
    slaves = ", ".join(f"{slave['name']} {slave['state']}".strip() for slave in bond["slaves"])
    return f"{bond['name']} {traits}: {slaves or 'slaves unknown'}"


def _domains(report: dict[str, Any]) -> list[str]:
    if report["nvlink_domains"] is None:
        return ["Not known without NVML."]
    lines = []
    for domain in report["nvlink_domains"]:
        fabric = report["gpus"][domain[0]]["nvlink_fabric"]
        lines.append(f"ranks {_listed(domain)}" + (f", on fabric {fabric}" if fabric else ""))
    return lines


def _fact(name: str, value: int | None) -> object:
    if value is None:
        return "no known limit" if name == "memlock_bytes" else "not checked"
    return ("yes" if value else "no") if isinstance(value, bool) else value


def _setting(name: str, value: Any) -> object:
    if name == "traffic_class":
        return f"{value} (DSCP {value >> 2})"
    if name == "udp_source_ports":
        return _listed(value) or "not set"
    if name in ("ibgda", "lag_affinity_ports"):
        return "on" if value is True else value or "off"
    return "not set" if value is None else value


def _remarks(data: dict[str, Any]) -> dict[str, list[str]]:
    warnings = [
        line
        for warning in data["warnings"]
        for line in _wrap(warning["problem"], "- ") + _wrap(f"Fix: {warning['fix']}", "  ")
    ]
    notes = [line for note in data["notes"] for line in _wrap(note, "- ")]
    return {"Warnings": warnings or ["None."]} | ({"Notes": notes} if notes else {})


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [["-" if cell in (None, "") else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _wrap(text: str, marker: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH - 2,
        initial_indent=marker,
        subsequent_indent=" " * len(marker),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _join(sections: dict[str, list[str]]) -> str:
    return "\n\n".join("\n  ".join([heading, *lines]) for heading, lines in sections.items())
