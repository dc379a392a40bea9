"""A worker's line to its agent. A worker does not outlive it."""

import contextlib
import faulthandler
import json
import os
import pathlib
import socket
import sys
import threading
import traceback
from typing import Any, NoReturn

from jax_ep.selftest import kit, wire

_MOST_CHARACTERS, _MOST_LINES = 2000, 12


class Line:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._sending, self._permits = threading.Lock(), threading.Semaphore(0)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        with self._sending:
            self._socket.sendall(wire.encode(kind, **fields))

    def wait_for(self, step: str) -> None:
        """Returns once every rank is ready for `step`. After any failure, it never does."""
        self.send("waiting", step=step)
        self._permits.acquire()

    def fail(self, message: str) -> None:
        lines = [line for line in message[:_MOST_CHARACTERS].splitlines() if line.strip()]
        self.send("failed", message="\n".join(lines[:_MOST_LINES]))

    def give_up(self, message: str) -> NoReturn:
        """Stays until told to leave: if JAX's coordinator left, it would abort all the others."""
        self.fail(message)
        self.send("waiting", step="a stop")
        while True:
            self._permits.acquire()

    def _listen(self) -> None:
        with contextlib.suppress(OSError), self._socket.makefile("rb") as lines:
            for line in lines:
                kind = json.loads(line)["kind"]
                if kind == "stop":
                    break
                if kind == "go":
                    self._permits.release()
                elif kind == "locate":
                    faulthandler.dump_traceback()
                    self.send("located", location=_locate_main_thread())
        os._exit(1)  # JAX's own way out waits for all other processes.


def _locate_main_thread() -> str:
    """Its innermost call, and the line of a test or benchmark that led there."""
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    folders = tuple(str(kit.root() / name) for name in ("tests", "benchmarks"))
    ours = [frame for frame in stack[:-1] if frame.filename.startswith(folders)]
    return ", from ".join(
        f"{frame.name} at {pathlib.Path(frame.filename).name}:{frame.lineno}"
        for frame in [stack[-1], *ours[-1:]]
    )
