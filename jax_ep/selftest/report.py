"""What the director has learnt, and the summary that it prints."""

import collections
import dataclasses
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from jax_ep._version import __version__
from jax_ep.selftest import schedule
from jax_ep.selftest.hosts import Host
from jax_ep.selftest.options import SUITE, Options
from jax_ep.selftest.schedule import name_ranks

_MOST_LINES = 8  # Of hosts, of reasons for skipping, and of further failures.


@dataclasses.dataclass(frozen=True)
class Failure:
    """`rank` is None if it is the whole job's. `step` is the test or benchmark, if any."""

    message: str
    rank: int | None = None
    step: str = ""


@dataclasses.dataclass
class Tally:
    """One stage of the suite. A test counts once, with its worst outcome on any rank."""

    title: str
    num_tests: int = 0
    outcomes: dict[str, str] = dataclasses.field(default_factory=dict)
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    backends: dict[str, str] = dataclasses.field(default_factory=dict)

    def record(self, test: str, outcome: str, backend: str, reason: str) -> None:
        # A group that cannot run a test does not undo another's pass.
        order = ["skipped", "passed", "failed"]
        self.outcomes[test] = max(outcome, self.outcomes.get(test, outcome), key=order.index)
        self.backends[test], self.reasons[test] = backend, reason or self.reasons.get(test, "")

    def having(self, outcome: str) -> list[str]:
        return [test for test, its in self.outcomes.items() if its == outcome]

    def __str__(self) -> str:
        counts = [f"{len(self.having(kind))} {kind}" for kind in ("passed", "failed", "skipped")]
        if left := self.num_tests - len(self.outcomes):
            counts.append(f"{left} not run")
        return f"{self.title}: {', '.join(counts)}"


@dataclasses.dataclass
class Report:
    """`hosts`, `logs`, `tails` and `devices` are by rank. `benchmarks` has each part's lines."""

    options: Options
    launcher: str
    size: int
    hosts: dict[int, Host] = dataclasses.field(default_factory=dict)
    logs: dict[int, str] = dataclasses.field(default_factory=dict)
    tails: dict[int, str] = dataclasses.field(default_factory=dict)
    devices: dict[int, str] = dataclasses.field(default_factory=dict)
    domains: Sequence[Sequence[int]] | None = None
    tallies: list[Tally] = dataclasses.field(default_factory=list)
    benchmarks: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    timed: set[str] = dataclasses.field(default_factory=set)
    failures: list[Failure] = dataclasses.field(default_factory=list)

    @property
    def has_gpus(self) -> bool:
        return any(host.gpus for host in self.hosts.values())

    def count_passes(self) -> collections.Counter[str]:
        """By backend. A test that takes none counts under ""."""
        return collections.Counter(
            tally.backends[test] for tally in self.tallies for test in tally.having("passed")
        )

    def why_no_kernels(self) -> str:
        if self.hosts and not self.has_gpus:
            return "this job has no NVIDIA GPU"
        return "--backend is xla" * (self.options.backend == "xla")

    def verdict(self) -> str:
        if self.failures:
            return "FAILED"
        if self.count_passes()["cuda"] or self.timed:
            return "PASSED"
        return "PASSED, but the CUDA kernels were NOT tested"

    def show(self, elapsed_s: float) -> str:
        sections = {
            "job": [f"{self.size} rank(s), started by {self.launcher}; {elapsed_s:.0f} s"],
            "hosts": _shorten(list(self._show_hosts())),
            "devices": _count(self.devices.values()),
            "backends": self._show_backends(),
            "domains": self._show_domains(),
            "tests": [*map(str, self.tallies), *self._show_skips()],
            "benchmarks": list(self._show_benchmarks()),
            "logs": self._show_logs(),
            "failure": list(self._show_failures()),
        }
        lines = [f"jax_ep {__version__} selftest"]
        for label, section in sections.items():
            lines += [f"{label * (not at):<12}{line}".rstrip() for at, line in enumerate(section)]
        return "\n".join([*lines, f"{'result':<12}{self.verdict()}"])

    def _show_hosts(self) -> Iterator[str]:
        ranks, hosts = sorted(self.hosts), [self.hosts[rank] for rank in sorted(self.hosts)]
        gpus = schedule.assign_gpus(hosts)
        for indices in schedule.by_host(hosts):
            seen = {gpu for index in indices for gpu in hosts[index].gpus}
            used = {gpus[index] for index in indices}
            where = f"on {len(used)} of {len(seen)} GPU(s)" if seen else "on CPU"
            shared = ", shared under MPS" * (0 < len(seen) < len(indices))
            named = name_ranks([ranks[index] for index in indices])
            yield f"{hosts[indices[0]].name}: {named} {where}{shared}"

    def _show_backends(self) -> list[str]:
        passes = self.count_passes()
        lines = [f"{name}: {count} test(s) passed" for name, count in passes.items() if name]
        if self.hosts and not passes["cuda"] and not self.timed:
            reason = self.why_no_kernels() or "no test of them passed"
            lines.append(f"cuda: the kernels were NOT tested, because {reason}")
        return sorted(lines)

    def _show_domains(self) -> list[str]:
        if self.domains is None:
            return ["none: the kernels did not connect several GPUs"] * bool(self.devices)
        is_forced = bool(self.options.ranks_per_domain and self.tallies)
        forced = ", forced by --ranks-per-domain" * is_forced
        lines = _shorten([f"  {name_ranks(domain)}" for domain in self.domains])
        return [f"{len(self.domains)} NVLink domain(s){forced}", *lines]

    def _show_skips(self) -> list[str]:
        reasons = (t.reasons[test] for t in self.tallies for test in t.having("skipped"))
        return _shorten([f"  skipped {line}" for line in _count(reasons)])

    def _show_benchmarks(self) -> Iterator[str]:
        for lines in self.benchmarks.values():
            yield from lines
        if left := [name for name in self.options.parts if name not in {SUITE, *self.benchmarks}]:
            reason = self.why_no_kernels() or "the job stopped"
            yield f"did NOT run, because {reason}: {' '.join(left)}"

    def _show_logs(self) -> list[str]:
        folders = sorted({path.rpartition("/")[0] for path in self.logs.values()})
        return _shorten([f"{folder}/rank-N.log, on each rank's own host" for folder in folders])

    def _show_failures(self) -> Iterator[str]:
        if not self.failures:
            return
        first, *others = self.failures
        if first.rank is not None:
            host = self.hosts[first.rank].name
            yield f"rank {first.rank} on {host}" + f", in {first.step}" * bool(first.step)
        yield from first.message.splitlines()
        if first.rank in self.logs:
            yield f"its log is {host}:{self.logs[first.rank]}"
            yield from textwrap.indent(self.tails.get(first.rank, ""), "  | ").splitlines()
        # Most are only the first one's effect.
        later = collections.defaultdict(set)
        for failure in others:
            if failure.rank not in (None, first.rank):
                later[failure.step, failure.message.partition("\n")[0][:200]].add(failure.rank)
        yield from _shorten(
            [
                f"then {name_ranks(list(ranks))}{f', in {step}' * bool(step)}: {message}"
                for (step, message), ranks in later.items()
            ]
        )


def _count(items: Iterable[str]) -> list[str]:
    return [f"{count} x {item}" for item, count in collections.Counter(items).most_common()]


def _shorten(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_LINES + 1:
        return lines
    return [*lines[:_MOST_LINES], f"  and {len(lines) - _MOST_LINES} more"]
