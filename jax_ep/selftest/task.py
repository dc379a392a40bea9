"""This process's share of a job: the agents of its ranks, and with rank 0 the director."""

import asyncio
import contextlib
import dataclasses
import signal
import sys
from collections.abc import Callable, Sequence

from jax_ep.runtime.errors import CommunicationError
from jax_ep.selftest import cluster, wire
from jax_ep.selftest.agent import Agent
from jax_ep.selftest.director import Director
from jax_ep.selftest.hosts import Host
from jax_ep.selftest.options import Options


def run(options: Options, place: cluster.Place, host: Host) -> int:
    """Returns the exit status. Raises CommunicationError if it could not hear the verdict."""
    return asyncio.run(take_part(options, place, host))


async def take_part(options: Options, place: cluster.Place, host: Host) -> int:
    return await (_lead if 0 in place.ranks else _follow)(options, place, host)


def _catch_signals(handle: Callable[[int], None]) -> Sequence[int]:
    """Returns a list that grows as they come."""
    received: list[int] = []

    def record(number: int) -> None:
        received.append(number)
        handle(number)

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # For nohup.
            asyncio.get_running_loop().add_signal_handler(number, record, number)
    return received


async def _lead(options: Options, place: cluster.Place, host: Host) -> int:
    director = Director(options, place)
    signals = _catch_signals(director.team.interrupt)
    try:
        server = await asyncio.start_server(
            director.team.serve,
            place.host if place.is_private else None,
            place.port,
            limit=wire.MAX_BYTES,
            backlog=max(100, place.size),
        )
    except OSError as error:
        raise CommunicationError(
            f"FAILED: rank 0 cannot listen at {place.address} ({error}). Choose another port with "
            "--coordinator or JAX_COORDINATOR_PORT"
        ) from None
    place = dataclasses.replace(place, port=server.sockets[0].getsockname()[1])
    agents = [Agent(options, place, host, rank) for rank in place.ranks]
    running = [asyncio.create_task(agent.run()) for agent in agents]
    try:
        failed = await director.run()
    finally:
        server.close()
        director.team.hang_up()
        for agent, task in zip(agents, running, strict=True):
            if agent.director is None:
                task.cancel()
        await asyncio.wait(running)
    for task in running:
        # The director has reported any agent that it lost.
        with contextlib.suppress(asyncio.CancelledError, CommunicationError):
            task.result()
    return 128 + signals[0] if signals else int(failed)


async def _follow(options: Options, place: cluster.Place, host: Host) -> int:
    agent = Agent(options, place, host, place.ranks[0])
    running = asyncio.create_task(agent.run())

    def interrupt(number: int) -> None:
        if agent.director is None:
            running.cancel()
        else:
            agent.director.send("interrupted", number=number)

    signals = _catch_signals(interrupt)
    await asyncio.wait([running])
    if running.cancelled():
        return 128 + signals[0]
    end = running.result()
    if place.launcher == cluster.BY_HAND:  # A launcher's tasks all write to one terminal.
        print(f"jax_ep: {end['verdict']}. Rank 0 has the summary.", file=sys.stderr)
    return 128 + signals[0] if signals else int(end["failed"])
