"""The director's view of the ranks: it takes in their messages, and waits for conditions."""

import asyncio
import collections
import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any

from jax_ep.selftest import wire
from jax_ep.selftest.hosts import Host
from jax_ep.selftest.report import Failure, Report


class Stopped(Exception):
    """The report has a failure."""


@dataclasses.dataclass
class Member:
    """One rank.

    Attributes:
        step: The test or benchmark that its worker is in, or was in last.
        next_step: The one for which it awaits permission, or None while it works.
        location: Where in its code it said that it was, when asked.
    """

    channel: wire.Channel
    hello: wire.Message
    prepared: wire.Message | None = None
    is_running: bool = False
    is_lost: bool = False
    step: str = ""
    next_step: str | None = None
    location: str = ""

    @property
    def is_busy(self) -> bool:
        return self.is_running and self.next_step is None


class Team:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.members: dict[int, Member] = {}
        self.strangers: list[Member] = []  # Tasks whose rank is taken, or is not of this job.
        self.is_stopping = self._has_hung_up = False
        self.signals: collections.Counter[int | None] = collections.Counter()
        self._changed = asyncio.Event()
        self._last_news = time.monotonic()
        self._deadline = time.monotonic() + report.options.timeout_s

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Listens to one task for as long as it lives."""
        channel, silence_s = wire.Channel(reader, writer), self.report.options.silence_s
        try:
            hello = await channel.receive(silence_s)
            rank, host = int(hello["rank"]), Host(**hello["host"])
        except (ConnectionError, LookupError, TypeError, ValueError):
            channel.close()  # Such as a health check of the port.
            return
        if self._has_hung_up:
            channel.close()
            return
        channel.keep_alive()
        member = Member(channel, hello)
        self._changed.set()
        if rank in self.members or not 0 <= rank < self.report.size:
            self.strangers.append(member)
            return
        self.members[rank], self.report.hosts[rank] = member, host
        try:
            while True:
                self._hear(rank, **await channel.receive(silence_s))
        except ConnectionError as error:
            member.is_lost, member.is_running = True, False
            self.fail(f"its task was lost: {error}", rank)

    def _hear(self, rank: int, kind: str, **fields: Any) -> None:
        member, report = self.members[rank], self.report
        self._last_news = time.monotonic()
        self._changed.set()
        match kind:
            case "prepared":
                member.prepared, report.logs[rank] = fields, fields["log"]
            case "connected":
                report.devices[rank] = fields["device"]
                report.domains = report.domains or fields["domains"]
            case "collected":
                report.tallies[-1].num_tests = fields["count"]
            case "waiting":
                member.next_step = fields["step"]
            case "tested":
                report.tallies[-1].record(member.step, **fields)
            case "printed":
                report.benchmarks[member.step].append(fields["line"])
            case "timed":
                report.timed.add(member.step)
            case "located":
                member.location = fields["location"]
            case "failed":
                self.fail(fields["message"], rank)
            case "interrupted":
                self.interrupt(fields["number"], rank)
            case "exited":
                member.is_running, report.tails[rank] = False, fields["tail"]

    def fail(self, message: str, rank: int | None = None) -> None:
        step = "" if rank is None else self.members[rank].step
        if "::" in step and not self.report.failures:  # Other ranks may have passed it.
            self.report.tallies[-1].record(step, "failed", backend="", reason="")
        self.report.failures.append(Failure(message, rank, step))
        self._changed.set()

    def interrupt(self, number: int, rank: int | None = None) -> None:
        self.signals[rank] += 1
        whose = "" if rank is None else f" to rank {rank} on {self.report.hosts[rank].name}"
        self.fail(f"interrupted by {signal.Signals(number).name}{whose}")

    def tell(self, ranks: Iterable[int], kind: str, **fields: Any) -> None:
        for rank in ranks:
            self.members[rank].channel.send(kind, **fields)

    async def dismiss(self, **verdict: Any) -> None:
        """The tasks hang up first: closing on their unread heartbeats could destroy the verdict."""
        self.is_stopping = True
        for member in [*self.members.values(), *self.strangers]:
            member.channel.send("end", **verdict)
        await self.until(lambda: all(member.is_lost for member in self.members.values()), 5)

    def hang_up(self) -> None:
        self._has_hung_up = True
        for member in [*self.members.values(), *self.strangers]:
            member.channel.close()

    async def until(
        self, condition: Callable[[], bool], limit_s: float, *, since_news: bool = False
    ) -> bool:
        """Returns whether it held in time. Until the job is stopping, a failure raises Stopped."""
        began = time.monotonic()
        while True:
            deadline = (max(began, self._last_news) if since_news else began) + limit_s
            if not self.is_stopping:
                deadline = min(deadline, self._deadline)
                self._raise_if_failed()
            if (holds := condition()) or time.monotonic() >= deadline:
                return holds
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), deadline - time.monotonic())

    def _raise_if_failed(self) -> None:
        if time.monotonic() >= self._deadline:
            steps = [member.step for member in self.members.values() if member.is_running]
            where = f" in {steps[0]}" if steps else ""
            self.fail(f"--timeout of {self.report.options.timeout_s:g} s ran out{where}")
        if self.report.failures:
            raise Stopped
