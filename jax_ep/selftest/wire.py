"""Messages between the director, the agents and the workers: a line of JSON each.

None carries a command. The director only chooses each stage's parts, and says where MPS is.
"""

import asyncio
import json
from typing import Any

Message = dict[str, Any]
FIRST_STEP, LAST_STEP = "start-up", "shutdown"
MAX_BYTES = 1 << 20
_BEAT_S = 0.5


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"kind": kind, **fields}).encode() + b"\n"


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._heart: asyncio.Task[None] | None = None

    @property
    def peer(self) -> str:
        return self._writer.get_extra_info("peername")[0]

    def send(self, kind: str, **fields: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(kind, **fields))

    def keep_alive(self) -> None:
        """A host that freezes or is cut off closes no connection, so it must be missed instead."""

        async def beat() -> None:
            while True:
                self.send("beat")
                await asyncio.sleep(_BEAT_S)

        self._heart = asyncio.create_task(beat())

    async def receive(self, silence_s: float | None = None) -> Message:
        """Raises ConnectionError, saying how the other end was lost."""
        while True:
            try:
                line = await asyncio.wait_for(self._reader.readline(), silence_s)
                message = json.loads(line)
                if message["kind"] != "beat":
                    return message
            except TimeoutError:
                raise ConnectionError(f"it was silent for {silence_s or 0:g} s") from None
            except (OSError, ValueError, LookupError, TypeError):
                raise ConnectionError("its connection ended") from None

    def close(self) -> None:
        if self._heart is not None:
            self._heart.cancel()
        self._writer.close()
