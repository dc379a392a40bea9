"""What the operator asked for."""

import dataclasses
import importlib.util
import pathlib
from collections.abc import Sequence
from typing import Any

from jax_ep._version import __version__
from jax_ep.selftest import kit

SUITE, BENCHMARKS = "suite", "benchmarks"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """As on the command line, except that `parts` names each benchmark."""

    parts: Sequence[str] = (SUITE,)
    models: Sequence[str] = ()
    keywords: str = ""
    is_quick: bool = False
    backend: str | None = None
    ranks_per_domain: int | None = None
    timeout_s: float = float("inf")
    hang_timeout_s: float = 600.0
    start_timeout_s: float = 300.0
    log_directory: pathlib.Path | None = None

    @property
    def silence_s(self) -> float:
        """After this long without a heartbeat, a task counts as lost."""
        return min(30.0, max(5.0, self.hang_timeout_s))

    def shared(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        return {
            "jax_ep's version": __version__,
            "--only": list(self.parts),
            "--models": list(self.models),
            "-k": self.keywords,
            "--quick": self.is_quick,
            "--backend": self.backend,
            "--ranks-per-domain": self.ranks_per_domain,
            "--hang-timeout": self.hang_timeout_s,
        }


def choose_parts(names: Sequence[str] | None, is_quick: bool) -> list[str]:
    table = kit.benchmarks().PARTS
    if names is None:
        names = [SUITE, *(name for name, part in table.items() if part.is_quick or not is_quick)]
    _check("--only", names, [SUITE, BENCHMARKS, *table])
    if SUITE in names and not all(map(importlib.util.find_spec, ["pytest", "hypothesis"])):
        raise ValueError("the suite needs pytest and hypothesis; install them with pip")
    return [SUITE] * (SUITE in names) + [name for name in table if {name, BENCHMARKS} & set(names)]


def choose_models(names: Sequence[str] | None) -> list[str]:
    known = list(kit.benchmarks().MODELS)
    _check("--models", names or [], known)
    return list(names or known)


def _check(option: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{option} takes {', '.join(known)}; got {name!r}")
