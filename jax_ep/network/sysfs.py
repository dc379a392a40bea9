"""Reads sysfs, in which any file may be missing or fail to read."""

import dataclasses
import os
import pathlib
import re

DEFAULT_ROOT = "/sys"
SYSTEM_ROOT = pathlib.Path("/")  # Where the /dev, /etc and /proc of the live tree are.


@dataclasses.dataclass
class Sysfs:
    """A tree, and notes on what its readers had to do without."""

    root: pathlib.Path
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_live(self) -> bool:
        """Whether it describes the machine that NVML and the network drivers do."""
        return os.path.realpath(self.root) == DEFAULT_ROOT

    def interface(self, name: str) -> pathlib.Path:
        return self.root / "class/net" / name


def read(path: pathlib.Path) -> str:
    """The file's text, or ""."""
    try:
        return path.read_text(errors="replace").strip()
    except (OSError, ValueError):
        return ""


def read_boot_id() -> str:
    """What the containers of a host have in common, and hosts of the same name do not. Or ""."""
    return read(pathlib.Path("/proc/sys/kernel/random/boot_id"))


def read_number(path: pathlib.Path) -> float | None:
    """The number that the file starts with. The kernel writes -1 for one that it does not know."""
    match = re.match(r"\d{1,20}(\.\d+)?", read(path), re.ASCII)
    return float(match[0]) if match else None


def read_speed(interface: pathlib.Path) -> float | None:
    """A network interface's Gb/s."""
    mbits = read_number(interface / "speed")
    # Some drivers print their -1 as unsigned.
    return None if mbits is None or mbits == 2**32 - 1 else mbits / 1000


def link_name(path: pathlib.Path) -> str:
    """The name of what a link leads to, or ""."""
    return os.path.basename(os.path.realpath(path)) if os.path.islink(path) else ""


def children(path: pathlib.Path) -> list[pathlib.Path]:
    """A folder's entries, with mlx5_2 before mlx5_10."""
    try:
        return sorted(path.iterdir(), key=lambda child: _natural_order(child.name))
    except OSError:
        return []


def numbered_children(path: pathlib.Path) -> dict[int, pathlib.Path]:
    return {int(child.name): child for child in children(path) if child.name.isdecimal()}


def _natural_order(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def live() -> Sysfs:
    """This host's own tree."""
    return Sysfs(pathlib.Path(DEFAULT_ROOT))
