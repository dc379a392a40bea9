"""Reads values as people type them. Each function raises ValueError saying what it expects."""

import itertools
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import TypeVar

from jax_ep.network.sizing import FIRST_UDP_PORT, LAST_UDP_PORT

_Value = TypeVar("_Value")

NO_NIC = "none"

_QUANTITY = re.compile(
    r"\+?(?:0x(?P<hex>[0-9a-f]+)|(?P<decimal>(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?))"
    r"\s*(?P<unit>[a-z]*)",
    re.ASCII,
)

# A bare K, M or G is binary, as it is in NVSHMEM's own variables.
_BYTE_UNITS = dict.fromkeys(["", "b", "byte", "bytes"], 1) | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in {"": 1024, "i": 1024, "ib": 1024, "b": 1000}.items()
}
_TIME_UNITS: dict[str, int | Fraction] = {
    "ms": Fraction(1, 1000),
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600),
}
_MOST_ITEMS = LAST_UDP_PORT + 1 - FIRST_UDP_PORT
_SWITCH_WORDS = {
    **dict.fromkeys(["1", "on", "true", "t", "yes", "y", "enable", "enabled"], True),
    **dict.fromkeys(["0", "off", "false", "f", "no", "n", "disable", "disabled", "none"], False),
}


def named(name: str, read: Callable[[object], _Value], value: object) -> _Value:
    """Calls a reader, and names the setting in its error."""
    try:
        return read(value)
    except ValueError as expected:
        raise ValueError(f"{name} must be {expected}; got {reprlib.repr(value)}") from None


def _read(value: object, units: Mapping[str, int | Fraction]) -> Fraction | None:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    text = re.sub(r"(?<=[0-9a-f])_(?=[0-9a-f])", "", str(value).strip().lower())
    match = _QUANTITY.fullmatch(text)
    if match is None or match["unit"] not in units:
        return None
    number = Fraction(int(match["hex"], 16)) if match["hex"] else Fraction(match["decimal"])
    return number * units[match["unit"]]


def whole_number(least: int, most: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        number = _read(value, {"": 1})
        if number is None or number.denominator != 1 or not least <= number <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(number)

    return read


read_count = whole_number(1, 2**31 - 1)


def read_count_or_all(value: object) -> int | str:
    return "all" if str(value).strip().lower() == "all" else read_count(value)


def read_qp_depth(value: object) -> int:
    depth = _read(value, {"": 1, "k": 1024})
    if depth is None or depth not in [2**power for power in range(7, 16)]:
        raise ValueError("a power of two from 128 to 32768")
    return int(depth)


def read_bytes(value: object) -> int:
    size = _read(value, _BYTE_UNITS)
    if size is None or not 1 <= size <= 2**40:
        raise ValueError("a size from 1 byte to 1TiB, such as 536870912, 512MiB or 0x20000000")
    return int(size)


def read_seconds(value: object) -> float:
    seconds = _read(value, _TIME_UNITS)
    if seconds is None or not Fraction(1, 1000) <= seconds <= 7 * 24 * 3600:
        raise ValueError("a time from 1ms to 168h, such as 600, 2.5s or 10min")
    return float(seconds)


def read_switch(value: object) -> bool:
    if (word := str(value).strip().lower()) not in _SWITCH_WORDS:
        raise ValueError("on or off")
    return _SWITCH_WORDS[word]


def one_of(*words: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(" or ".join(words))
        return word

    return read


def _split_list(value: object, expected: str) -> list[str]:
    """Takes a sequence, or text with commas or spaces between its items."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        value = ",".join(map(str, itertools.islice(value, _MOST_ITEMS + 1)))
    tight = re.sub(r" ?([-:^]|\.\.) ?", r"\1", " ".join(str(value).split()))
    items = [item for item in re.split(r"[ ,;]", tight.strip("[]()")) if item]
    if not 0 < len(items) <= _MOST_ITEMS:
        raise ValueError(expected)
    return items


def read_nic_names(value: object) -> str:
    expected = "names such as mlx5_0, mlx5_0:1 or eth2 with commas between, or ^ and those to avoid"
    names = _split_list(value, expected)
    # NCCL_IB_HCA, from which people copy, marks exact names with =. Ours are always exact.
    prefix = "^" if names[0].startswith("^") else ""
    names = [name.removeprefix(prefix).removeprefix("=") for name in names]
    if not all(re.fullmatch(r"[A-Za-z][\w.-]*(:[1-9]\d{0,2})?", name, re.ASCII) for name in names):
        raise ValueError(expected)
    return prefix + ",".join(names)


def read_nic_names_or_none(value: object) -> str:
    names = read_nic_names(value)
    return NO_NIC if names.lower() in (NO_NIC, "off") else names


def read_udp_ports(value: object) -> str | tuple[int, ...]:
    """Returns "auto", "off" or the ports."""
    expected = (
        f"auto, off, or distinct ports from {FIRST_UDP_PORT} to {LAST_UDP_PORT}, such as "
        "49152-49159 or 50000,50010"
    )
    if isinstance(value, str | int) and str(value).strip().lower() in _SWITCH_WORDS:
        return "auto" if read_switch(value) else "off"
    read_port = whole_number(FIRST_UDP_PORT, LAST_UDP_PORT)
    ports: dict[int, None] = {}
    for item in _split_list(value, expected):
        try:
            ends = [read_port(end) for end in re.split(r"-|\.\.", item, maxsplit=1)]
        except ValueError:
            raise ValueError(expected) from None
        run = range(ends[0], ends[-1] + 1)
        if not run or not ports.keys().isdisjoint(run):
            raise ValueError(expected)
        ports |= dict.fromkeys(run)
    return tuple(ports)
