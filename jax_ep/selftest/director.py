"""Leads the ranks through the stages, one test at a time, and stops them all at a failure.

No rank starts a test until all have finished the one before. So a failure usually finds the others
between tests, where they can leave without harm to other clients of an MPS daemon.
"""

import collections
import contextlib
import pathlib
import secrets
import sys
import time
from collections.abc import Callable, Sequence

from jax_ep.selftest import cluster, kit, schedule
from jax_ep.selftest.hosts import Host
from jax_ep.selftest.options import SUITE, Options
from jax_ep.selftest.report import Report, Tally
from jax_ep.selftest.schedule import Stage, name_ranks
from jax_ep.selftest.team import Member, Stopped, Team
from jax_ep.selftest.wire import FIRST_STEP, LAST_STEP

# For the others to finish their test after a failure, without and with MPS.
_SETTLE_S, _SETTLE_MPS_S = 2.0, 30.0
_ANSWER_S, _STOP_S = 3.0, 15.0


class Director:
    def __init__(self, options: Options, place: cluster.Place) -> None:
        self.options, self.place = options, place
        self.report = Report(options, place.launcher, place.size)
        self.team = Team(self.report)
        self._name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        self._uses_mps = self._has_hung = False

    @property
    def _hosts(self) -> list[Host]:
        return [self.report.hosts[rank] for rank in range(self.place.size)]

    async def run(self) -> bool:
        """Returns whether the job failed."""
        began = time.monotonic()
        try:
            await self._gather()
            for stage in self._choose_stages():
                await self._run(stage)
            self._check_that_something_ran()
        except Stopped:
            await self._stop()
        # A launcher may kill this task as soon as another exits, so the summary comes first.
        self._publish(self.report.show(time.monotonic() - began))
        failed = bool(self.report.failures)
        await self.team.dismiss(verdict=self.report.verdict(), failed=failed)
        return failed

    def _refuse(self, message: str, rank: int | None = None) -> Stopped:
        self.team.fail(message, rank)
        return Stopped()

    async def _gather(self) -> None:
        team, size, limit_s = self.team, self.place.size, self.options.start_timeout_s
        await team.until(lambda: len(team.members) + len(team.strangers) >= size, limit_s)
        for member in team.strangers:
            who = f"{member.hello['host']['name']} says that it is rank {member.hello['rank']}"
            raise self._refuse(f"a task on {who}. Each rank below {size} must be started once")
        if missing := [rank for rank in range(size) if rank not in team.members]:
            raise self._refuse(
                f"{name_ranks(missing)} did not connect to {self.place.address} within "
                f"--start-timeout, {limit_s:g} s. That must be an address of rank 0's host, "
                f"{self.report.hosts[0].name}, which every host reaches; --coordinator sets it"
            )
        for rank, member in sorted(team.members.items()):
            for name, ours in team.members[0].hello["shared"].items():
                if (theirs := member.hello["shared"].get(name)) != ours:
                    raise self._refuse(f"{name} is {theirs!r} here, but {ours!r} on rank 0", rank)
        self._check_gpus()

    def _check_gpus(self) -> None:
        """A cluster that has GPUs must not pass without them."""
        for rank, host in enumerate(self._hosts):
            if host.obstacle and (self.options.backend != "xla" or self.report.has_gpus):
                raise self._refuse(
                    f"this host has NVIDIA GPUs, but {host.obstacle}. Give the task its GPU, or "
                    "pass --backend xla to test on CPU",
                    rank,
                )
            if not host.gpus and self.report.has_gpus:
                raise self._refuse("it has no NVIDIA GPU, but other ranks have", rank)
        if self.options.backend == "cuda" and not self.report.has_gpus:
            raise self._refuse("--backend cuda needs NVIDIA GPUs, and this job has none")

    def _choose_stages(self) -> list[Stage]:
        stages = list(schedule.suite_stages(self._hosts, self.options))
        if not self.report.why_no_kernels():
            table = kit.benchmarks().PARTS
            parts = {name: table[name] for name in self.options.parts if name != SUITE}
            stages += schedule.benchmark_stages(self._hosts, parts)
        return stages

    def _check_that_something_ran(self) -> None:
        if SUITE in self.options.parts and not self.report.count_passes():
            were_skipped = any(tally.outcomes for tally in self.report.tallies)
            reason = "all were skipped" if were_skipped else "none matches -k"
            raise self._refuse(f"no test ran, because {reason}")
        if SUITE not in self.options.parts and not self.report.timed:
            raise self._refuse("no benchmark ran, and no test was asked for")

    async def _run(self, stage: Stage) -> None:
        if SUITE not in stage.parts and SUITE in self.options.parts:
            self._check_that_something_ran()
        _say(stage.title)
        await self._start(stage)
        if SUITE in stage.parts:
            self.report.tallies.append(Tally(stage.title))
        members = [self.team.members[rank] for rank in stage.ranks]
        await self._await(stage, lambda member: not member.is_busy)
        while self._begin_next_step(stage) != LAST_STEP:
            await self._await(stage, lambda member: not member.is_busy)
        await self._await(stage, lambda member: not member.is_running)
        for member in members:
            member.step = ""

    async def _start(self, stage: Stage) -> None:
        hosts, members = self._hosts, self.team.members
        owners = schedule.choose_mps_owners(hosts, stage.ranks)
        self._uses_mps = bool(owners)
        for rank, member in members.items():
            member.prepared = None
            member.channel.send("prepare", run=self._name, owns_mps=owners.get(rank) == rank)
        limit_s = self.options.start_timeout_s
        if not await self.team.until(lambda: all(m.prepared for m in members.values()), limit_s):
            late = min(rank for rank, member in members.items() if not member.prepared)
            raise self._refuse("it could not open its log or start MPS in time", late)

        prepared = {rank: member.prepared or {} for rank, member in members.items()}
        gpus, sharers = schedule.assign_gpus(hosts), schedule.count_sharers(hosts, stage.ranks)
        most_sharers = max(schedule.count_sharers(hosts, list(members)).values())
        for group in stage.groups:
            is_beside_us = hosts[group[0]].key == hosts[0].key
            per_host = schedule.by_host([hosts[rank] for rank in group])
            for rank in group:
                members[rank].is_running, members[rank].step = True, FIRST_STEP
                members[rank].channel.send(
                    "start",
                    title=stage.title,
                    parts=stage.parts,
                    is_quick=stage.is_quick,
                    group=group,
                    host=None if is_beside_us else members[group[0]].channel.peer,
                    port=prepared[group[0]]["port"],
                    ranks_per_host=list(map(len, per_host)),
                    gpu=hosts[rank].gpus.index(gpus[rank]) if gpus[rank] else None,
                    sharers=sharers[rank],
                    most_sharers=most_sharers,
                    mps=prepared[owners[rank]]["mps"] if rank in owners else {},
                )

    def _begin_next_step(self, stage: Stage) -> str:
        members = self.team.members
        first, *_ = stage.ranks
        step = members[first].next_step or ""
        for rank in stage.ranks:
            if members[rank].next_step != step:
                theirs = members[rank].next_step
                raise self._refuse(f"it is at {theirs}, but rank {first} is at {step}", rank)
        if step in stage.parts:
            self.report.benchmarks[step] = [f"{step} on {name_ranks(stage.ranks)}"]
        file = step.partition("::")[0]
        if step != LAST_STEP and file != members[first].step.partition("::")[0]:
            _say(f"  {file}")
        for rank in stage.ranks:
            members[rank].step, members[rank].next_step = step, None
        self.team.tell(stage.ranks, "go")
        return step

    async def _await(self, stage: Stage, is_done: Callable[[Member], bool]) -> None:
        members = {rank: self.team.members[rank] for rank in stage.ranks}
        option, limit_s = "--hang-timeout", self.options.hang_timeout_s
        if members[stage.ranks[0]].step == FIRST_STEP:
            option, limit_s = "--start-timeout", self.options.start_timeout_s
        if await self.team.until(
            lambda: all(map(is_done, members.values())), limit_s, since_news=True
        ):
            return
        self._has_hung = self.team.is_stopping = True
        late = [rank for rank, member in members.items() if not is_done(member)]
        locations = await self._locate(late)
        lines = [f"{name_ranks(ranks)}: {location}" for location, ranks in locations]
        headline = f"it hangs: nothing happened within {option}, {limit_s:g} s"
        raise self._refuse("\n".join([headline, *lines[:8]]), locations[0][1][0])

    async def _locate(self, ranks: Sequence[int]) -> list[tuple[str, list[int]]]:
        """Where they are, with the likely cause first: no answer, or else the odd one out."""
        members = self.team.members
        self.team.tell(ranks, "locate")
        await self.team.until(lambda: all(members[rank].location for rank in ranks), _ANSWER_S)
        found = collections.defaultdict(list)
        for rank in ranks:
            found[members[rank].location].append(rank)
        ordered = sorted(found.items(), key=lambda item: (bool(item[0]), len(item[1])))
        return [(location or "frozen, and does not say where", who) for location, who in ordered]

    async def _stop(self) -> None:
        team, members = self.team, self.team.members.values()
        team.is_stopping = True

        def has_settled() -> bool:
            # After a signal or a lost task, a launcher leaves little time for the summary. Only
            # MPS is worth the risk, and then only until the next signal.
            alarms = max(team.signals.values(), default=0) + any(m.is_lost for m in members)
            is_urgent = alarms > self._uses_mps
            return is_urgent or not any(member.is_busy for member in members)

        if not self._has_hung:
            await team.until(has_settled, _SETTLE_MPS_S if self._uses_mps else _SETTLE_S)
        team.tell(team.members, "stop")
        if not await team.until(lambda: not any(m.is_running for m in members), _STOP_S):
            for rank, member in team.members.items():
                if member.is_running:
                    team.fail("its process outlived SIGKILL; check the GPU's driver", rank)

    def _publish(self, summary: str) -> None:
        if 0 in self.report.logs:
            with contextlib.suppress(OSError):
                pathlib.Path(self.report.logs[0]).with_name("summary.txt").write_text(
                    summary + "\n"
                )
        with contextlib.suppress(OSError):
            print(summary, flush=True)


def _say(progress: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may be gone, and the ranks must still stop.
        print(f"jax_ep: {progress}", file=sys.stderr, flush=True)
