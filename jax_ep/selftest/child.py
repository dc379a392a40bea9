"""A worker as its agent sees it: a process to start, listen to and stop."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from typing import IO

from jax_ep.selftest import wire

# -P keeps the current folder, which may have tests of its own, off the path.
WORKER = [sys.executable, "-P", "-m", "jax_ep.selftest.worker"]
_LEAVE_S, _DIE_S = 2.0, 10.0
_TAIL_LINES, _TAIL_BYTES = 20, 16384
# Kills a process group once its own input ends, as it does even if the agent gets SIGKILL.
_UNDERTAKER = ["sh", "-c", 'read _; kill -s KILL -- "-$0" 2>/dev/null']


class Child:
    """Its messages go on to the director, and so does the way it ends."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        channel: wire.Channel,
        log: str,
        director: wire.Channel,
    ) -> None:
        self.process, self.channel, self._log, self._director = process, channel, log, director
        self._has_finished = self._is_stopping = False
        self._tail = ""
        self._undertaker = subprocess.Popen(
            [*_UNDERTAKER, str(process.pid)], stdin=subprocess.PIPE, start_new_session=True
        )
        self._watch = asyncio.create_task(self._await_exit())

    @classmethod
    async def start(
        cls, order: str, environment: dict[str, str], log: IO[bytes], director: wire.Channel
    ) -> "Child":
        ours, theirs = socket.socketpair()
        channel = wire.Channel(*await asyncio.open_connection(sock=ours, limit=wire.MAX_BYTES))
        with theirs:
            # In its own session, so that Ctrl-C reaches only those who can stop it in good order.
            process = await asyncio.create_subprocess_exec(
                *WORKER,
                str(theirs.fileno()),
                order,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return cls(process, channel, log.name, director)

    async def _relay(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                message = await self.channel.receive()
                self._has_finished |= message.get("step") == wire.LAST_STEP
                if message["kind"] in ("failed", "located"):
                    self._tail = self._tail or _read_tail(self._log)  # Before JAX's laments.
                self._director.send(**message)

    async def _await_exit(self) -> None:
        relay = asyncio.create_task(self._relay())
        status = await self.process.wait()
        self._undertaker.communicate()  # For whatever it started.
        await asyncio.wait([relay], timeout=_LEAVE_S)
        self.channel.close()
        if not self._is_stopping and (status != 0 or not self._has_finished):
            self._director.send("failed", message=f"its process {_describe_exit(status)}")
        self._director.send("exited", tail=self._tail or _read_tail(self._log))

    async def stop(self) -> None:
        if self._is_stopping or self._watch.done():
            return
        self._is_stopping = True
        self.channel.send("stop")
        if not (await asyncio.wait([self._watch], timeout=_LEAVE_S))[0]:
            self._kill()
            await asyncio.wait([self._watch], timeout=_DIE_S)

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    hint = ", as when the host runs out of memory" * (-status == signal.SIGKILL)
    return f"was killed by {names.get(-status, f'signal {-status}')}{hint}"


def _read_tail(path: str) -> str:
    try:
        with open(path, "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = log.read(_TAIL_BYTES).decode(errors="replace").splitlines()
    except OSError as error:
        return str(error)
    return "\n".join([line[:200] for line in lines if line.strip()][-_TAIL_LINES:])
