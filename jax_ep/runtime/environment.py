"""Tells the variables that the user set from those that we set for NVSHMEM."""

import os
import re
from collections.abc import Mapping

# For each variable that we set: our value, and the user's before it.
_exported: dict[str, tuple[str, str]] = {}


def users(name: str) -> str:
    """The user's value, or ""."""
    value = os.environ.get(name, "")
    ours, theirs = _exported.get(name, (None, ""))
    return unquote(theirs if value == ours else value)


def unquote(value: str) -> str:
    """Docker's --env-file passes on the quotes around a value."""
    return re.sub(r"^(['\"])(.*)\1$", r"\2", value.strip())


def is_on(variable: str) -> bool:
    return reads_as_on(users(variable))


def reads_as_on(value: str) -> bool:
    """To NVSHMEM."""
    return value[:1].lower() not in ("", "0", "n", "f")


def export(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        _exported[name] = value, users(name)
        os.environ[name] = value
