"""Looks after one rank: its log, its worker, and an MPS daemon if it keeps one."""

import asyncio
import contextlib
import dataclasses
import json
import os
import pathlib
import subprocess
import tempfile
import time
from typing import IO, Any

from jax_ep import launch
from jax_ep.runtime.config import Config
from jax_ep.runtime.errors import CommunicationError
from jax_ep.selftest import cluster, kit, wire
from jax_ep.selftest.child import Child
from jax_ep.selftest.hosts import Host
from jax_ep.selftest.options import SUITE, Options

_DOMAIN_SIZE = "RANKS_PER_NVLINK_DOMAIN"  # How both variables for that setting end.
_MPS_VARIABLES = "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY", "CUDA_VISIBLE_DEVICES"


class Agent:
    def __init__(self, options: Options, place: cluster.Place, host: Host, rank: int) -> None:
        self.options, self.place, self.host, self.rank = options, place, host, rank
        self.director: wire.Channel | None = None
        self._log: IO[bytes] | None = None
        self._worker: Child | None = None
        self._mps = contextlib.ExitStack()

    async def run(self) -> wire.Message:
        """Returns the director's verdict, or raises CommunicationError without one."""
        self.director = director = await self._connect()
        shared = self.options.shared() | {"the number of ranks": self.place.size}
        director.send("hello", rank=self.rank, host=dataclasses.asdict(self.host), shared=shared)
        director.keep_alive()
        try:
            while (message := await director.receive(self.options.silence_s))["kind"] != "end":
                try:
                    await self._obey(director, **message)
                except (OSError, RuntimeError, subprocess.SubprocessError) as error:
                    director.send("failed", message=f"it could not start: {error}")
                    if message["kind"] == "start":
                        director.send("exited", tail="")
            return message
        except ConnectionError as error:
            log = f". Its log is {self._log.name}" if self._log else ""
            raise CommunicationError(
                f"FAILED: rank {self.rank} on {self.host.name} stops, because it lost rank 0's "
                f"task at {self.place.address}: {error}{log}"
            ) from None
        finally:
            director.close()
            await self._clean_up()

    async def _connect(self) -> wire.Channel:
        place, limit_s, reason = self.place, self.options.start_timeout_s, "no answer"
        deadline = time.monotonic() + limit_s
        while (left_s := deadline - time.monotonic()) > 0:
            try:
                opening = asyncio.open_connection(place.host, place.port, limit=wire.MAX_BYTES)
                return wire.Channel(*await asyncio.wait_for(opening, left_s))
            except OSError as error:
                reason = str(error) or reason
                await asyncio.sleep(0.2)
        raise CommunicationError(
            f"FAILED: rank {self.rank} on {self.host.name} did not reach rank 0 at {place.address} "
            f"within --start-timeout, {limit_s:g} s ({reason}). --coordinator sets that address"
        )

    async def _obey(self, director: wire.Channel, kind: str, **fields: Any) -> None:
        if kind == "prepare":
            log = self._open_log(fields["run"])
            await asyncio.to_thread(self._mps.close)
            daemon = launch.mps_if(fields["owns_mps"])
            mps = await asyncio.to_thread(self._mps.enter_context, daemon)
            director.send("prepared", log=log.name, port=launch.find_port(), mps=mps)
        elif kind == "start":
            log = self._open_log("")
            log.write(f"=== rank {self.rank} on {self.host.name}: {fields['title']}\n".encode())
            order = json.dumps(self._write_order(fields))
            self._worker = await Child.start(order, self._environment(fields, log), log, director)
        elif self._worker is not None and kind == "stop":
            await self._worker.stop()
        elif self._worker is not None:
            self._worker.channel.send(kind)

    def _open_log(self, run: str) -> IO[bytes]:
        if self._log is None:
            default = pathlib.Path(tempfile.gettempdir(), f"jax_ep-selftest-{run}")
            folder = (self.options.log_directory or default).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f"rank-{self.rank}.log"
            path.write_bytes(b"")
            self._log = open(str(path), "ab", buffering=0)  # noqa: SIM115
        return self._log

    def _write_order(self, stage: wire.Message) -> wire.Message:
        """All that the worker needs to know."""
        address = cluster.join_address(stage["host"] or self.place.host, stage["port"])
        listen = address if self.place.is_private else f"[::]:{stage['port']}"
        options = dataclasses.asdict(self.options) | {"log_directory": None}
        options |= {"parts": stage["parts"], "is_quick": stage["is_quick"]}
        if self._choose_domain_size(stage) is None:
            options["ranks_per_domain"] = None
        job = {name: stage[name] for name in ("group", "gpu", "most_sharers")}
        return {"options": options, "rank": self.rank, "address": address, "listen": listen, **job}

    def _environment(self, stage: wire.Message, log: IO[bytes]) -> dict[str, str]:
        # Kernels that give up by themselves name the rank that they wait for, and need no killing.
        defaults = {"JAX_EP_TIMEOUT_S": f"{max(60.0, self.options.hang_timeout_s / 2):g}"}
        variables = launch.device_variables(
            self.rank,
            has_gpu=stage["gpu"] is not None,
            is_shared=stage["sharers"] > 1 or bool(stage["mps"]),
            is_on_one_host=len(stage["ranks_per_host"]) == 1,
        )
        if SUITE in stage["parts"]:
            defaults["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
            # Otherwise it writes to the current folder.
            variables["HYPOTHESIS_STORAGE_DIRECTORY"] = f"{os.path.dirname(log.name)}/.hypothesis"
        else:
            defaults |= kit.benchmarks().memory_variables(stage["sharers"])
        # Only these, since they come over the network.
        variables |= {name: stage["mps"][name] for name in _MPS_VARIABLES if name in stage["mps"]}
        variables["PYTHONPATH"] = kit.python_path()
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PYTEST_") and not name.endswith(_DOMAIN_SIZE)
        }
        if size := self._choose_domain_size(stage):
            variables[f"JAX_EP_{_DOMAIN_SIZE}"] = str(size)
        return defaults | inherited | variables

    def _choose_domain_size(self, stage: wire.Message) -> int | None:
        """A size that suits the whole job may be more than a part of it has on any host."""
        size = self.options.ranks_per_domain if SUITE in stage["parts"] else None
        size = size or Config().ranks_per_nvlink_domain
        is_whole_job = len(stage["group"]) == self.place.size
        return size if is_whole_job or (size or 0) < max(stage["ranks_per_host"]) else None

    async def _clean_up(self) -> None:
        if self._worker is not None:
            await self._worker.stop()
        await asyncio.to_thread(self._mps.close)
        if self._log is not None:
            self._log.close()
