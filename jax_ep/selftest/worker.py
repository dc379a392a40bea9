"""One rank's JAX process, for one stage. Its agent starts it."""

import contextlib
import faulthandler
import io
import json
import sys
import traceback
import warnings
from typing import Any

import jax

import jax_ep
from jax_ep.runtime import jax_version, native, session
from jax_ep.selftest import kit, wire
from jax_ep.selftest.line import Line
from jax_ep.selftest.options import SUITE, Options


def _join(order: wire.Message, options: Options) -> None:
    jax.distributed.initialize(
        order["address"],
        len(order["group"]),
        order["group"].index(order["rank"]),
        local_device_ids=None if order["gpu"] is None else [order["gpu"]],
        cluster_detection_method="deactivate",
        coordinator_bind_address=order["listen"],
        # The director gives up first, and says more.
        initialization_timeout=int(options.start_timeout_s) + 60,
    )


def _connect(line: Line, order: wire.Message, options: Options) -> None:
    """Fails unless the job is as the director takes it to be."""
    (device,) = jax.local_devices()
    has_gpu = order["gpu"] is not None
    if has_gpu and not native.is_nvidia(device):
        line.give_up(
            f"it has an NVIDIA GPU, but JAX runs on {device.platform}. Install JAX's CUDA plugin; "
            "`python -m jax_ep doctor` says what is missing"
        )
    with warnings.catch_warnings():
        if SUITE in options.parts:  # As it is in every test.
            warnings.simplefilter("error", jax_ep.SetupWarning)
        # Whether a newer jax works is what the suite is about to find out.
        warnings.filterwarnings("default", jax_version.UNTESTED)
        if options.ranks_per_domain:
            warnings.filterwarnings("ignore", "jax_ep. ranks_per_nvlink_domain")
        jax_ep.initialize()
    domains = jax_ep.nvlink_domains()
    line.send(
        "connected",
        device=f"{device.device_kind}, with jax {jax.__version__}",
        domains=domains and [[order["group"][process] for process in x] for x in domains],
    )
    if has_gpu and options.backend != "xla" and (obstacle := _find_obstacle()):
        line.give_up(f"programs would fall back to the xla backend, because {obstacle}")


def _find_obstacle() -> str:
    try:
        native.extension()
    except native.KernelsUnavailable as error:
        return str(error)
    return session.current().transport.obstacle if jax.process_count() > 1 else ""


class _Figures(io.StringIO):
    """Stands for stdout. Whole lines go to the log, and from process 0 to the summary."""

    def __init__(self, line: Line) -> None:
        super().__init__()
        self._line, self._log, self._partial = line, sys.stdout, ""

    def write(self, text: str) -> int:
        *whole, self._partial = (self._partial + text).split("\n")
        for row in whole:
            print(row, file=self._log, flush=True)
            if jax.process_index() == 0:
                self._line.send("printed", line=f"  {row.removeprefix('  ')}")
        return len(text)


def _show_warning(message: Warning | str, *where: Any) -> None:
    print(f"warning: {message}")


def _run_benchmarks(line: Line, order: wire.Message, options: Options) -> None:
    benchmarks = kit.benchmarks()
    # The floor to beat is the traffic of the ranks that share one GPU.
    arguments = benchmarks.parse_arguments(
        [f"--ranks={order['most_sharers']}", "--models", *options.models]
    )
    for name in options.parts:
        line.wait_for(name)
        print(name, flush=True)
        with contextlib.redirect_stdout(_Figures(line)), warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            if benchmarks.run_part(name, arguments):
                line.send("timed")


def main() -> None:
    faulthandler.enable()
    line, order = Line(int(sys.argv[1])), json.loads(sys.argv[2])
    options = Options(**order["options"])
    try:
        _join(order, options)
        _connect(line, order, options)
        if SUITE in options.parts:
            from jax_ep.selftest import suite  # The benchmarks can do without pytest.

            suite.run(line, options)
        else:
            _run_benchmarks(line, order, options)
        jax_ep.check()
    except Exception as error:
        traceback.print_exc()
        line.give_up(f"{type(error).__name__}: {error}")
    line.wait_for(wire.LAST_STEP)


if __name__ == "__main__":
    main()
