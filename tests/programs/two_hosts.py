"""One process of a job on pretended hosts. Prints what `initialize` did, for test_start.py.

The GPU and NVSHMEM's start are stand-ins. The libraries, the plugin and the hook are real.
"""

import _ctypes
import dataclasses
import functools
import json
import os
import pathlib
import sys
import threading
import time
import warnings

import jax

import jax_ep
from jax_ep import launch
from jax_ep.network import routes, sysfs, system, worlds
from jax_ep.runtime import fabric, native, nvshmem, nvshmem_transport, rdma, session, steps
from tests.network import mlx5

find_obstacle = worlds.find_obstacle


def pretend_host(host, place):
    """Three processes cannot be spread evenly over two hosts, which only some rounds mind."""
    process, name = jax.process_index(), place.get("boot_id", host)
    identity = {"host": name, "hostname": place.get("hostname", name)}
    sysfs.DEFAULT_ROOT, sysfs.SYSTEM_ROOT = host, pathlib.Path(host)
    os.environ.update(place.get("environment", {}))
    identity["namespace"] = place.get("namespace", process)
    nvshmem_transport._identify_host = lambda: identity
    fabric.find = lambda _: place.get("fabric", "")
    system.inspect = lambda *_, **__: system.System(**place.get("system", {}))
    routes.source_toward = lambda _: f"192.0.2.{process}"
    routes.interface_toward = lambda address: f"to_{address}"
    routes.lacks_route = lambda *_: place.get("lacks_route", False)
    worlds.find_obstacle = find_obstacle if place.get("minds_hosts") else lambda _: None


def pretend_driver(seen, place):
    def fail_if(key):
        if key in place:
            raise RuntimeError(place[key])

    def export(_):
        fail_if("export_error")
        seen["holds_fabric_memory"] = True
        return bytes([jax.process_index()])

    def import_(_, handle):
        fail_if("import_error")
        seen.setdefault("imported", []).extend(handle)

    extension = native.extension()
    extension.export_fabric_memory, extension.import_fabric_memory = export, import_
    extension.release_fabric_memory = lambda _: seen.update(holds_fabric_memory=False)
    extension.supports_dma_buf = lambda _: True
    extension.free_bytes = lambda _: place.get("free_mib", 1 << 20) << 20


def start(firmware, seen, host, settings, starts_ibgda=True, port=0xC000, refuse=(0, 0), **place):
    extension, process, plugins = native.extension(), jax.process_index(), []
    pretend_host(host, place)
    pretend_driver(seen, place)
    rdma._prepared, steps._PATIENCE_S = None, 0.1

    def start_nvshmem(_, unique_id, pe, num_pes):
        seen["variables"] = {k: v for k, v in os.environ.items() if k.startswith("NVSHMEM_")}
        seen["pe"] = [*unique_id, pe, num_pes]
        if place.get("start") == "fails":
            raise RuntimeError("NVSHMEM found its peers but did not start on this GPU")
        if place.get("start") == "hangs":
            threading.Event().wait()
        if os.environ.get("NVSHMEM_IB_ENABLE_IBGDA") == "1" and firmware:
            firmware.refuse(*refuse)
            plugins.append(mlx5.Plugin(nvshmem.load().ibgda_plugin))
            if not starts_ibgda:
                return _ctypes.dlclose(plugins[0].library._handle)
            for peer in place.get("reaches", ["192.0.2.98", "192.0.2.99"]):
                for _ in range(int(os.environ["NVSHMEM_IBGDA_NUM_RC_PER_PE"])):
                    plugins[0].connect(peer, port)

    def connect(_, process, world, *sizes):
        seen["world"] = world
        return place.get("maps", [process])

    def handshake(_, peers, by_network, word, listen_ns):
        seen.setdefault("greeted_by_network" if by_network else "greeted_by_mapping", peers)
        lost = place.get("lost_by_network" if by_network else "lost_by_mapping", [])
        return [peer for peer in peers if listen_ns and peer not in lost]

    uuid = bytes([place.get("uuid", process)])
    extension.describe_device = lambda _: (uuid, place.get("gpu", "0:00:00.0"), 132)
    extension.unique_id = lambda: bytes([process])
    extension.start_nvshmem = start_nvshmem
    extension.connect = connect
    extension.disconnect = lambda *_: seen.setdefault("is_disconnected", True)
    extension.attach_network = lambda _: seen.setdefault("is_attached", True)
    extension.built_nvshmem_version = lambda: place.get("built_with", "3.99.0")
    extension.handshake = handshake
    nvshmem.name_version = lambda version: place.get("nvshmem", "3.x")
    num_earlier = len(firmware.commands(mlx5.CONNECT)) if firmware else 0
    began = time.monotonic()
    config = jax_ep.Config(**{"timeout_s": 60} | settings)
    if "first_try" in place:
        try:
            jax_ep.initialize(dataclasses.replace(config, **place["first_try"]))
        except jax_ep.CommunicationError as error:
            seen["first_error"], seen["had_started"] = str(error), "pe" in seen
    jax_ep.initialize(config)
    commands = firmware.commands(mlx5.CONNECT)[num_earlier:] if firmware else []
    seen["ports"] = [mlx5.field(command, 82) for command in commands]
    seen["status"] = jax_ep.rdma_status()
    seen["domains"] = jax_ep.nvlink_domains()
    transport = session.current().transport
    if not transport.generation:
        seen["fallback"], seen["seconds"] = transport.obstacle, time.monotonic() - began
        return
    seen["obstacle"], seen["sms"] = transport.obstacle, transport.network_sms
    if later := place.get("later"):
        jax_ep.initialize(jax_ep.Config(**settings | later))
        seen["later_domains"] = jax_ep.nvlink_domains()
        seen["later_obstacle"] = transport.obstacle
    if place.get("restarts"):
        jax_ep.shutdown()
        place["free_mib"] = 0
        jax_ep.initialize(config)
        seen["has_restarted"] = session.current().transport.generation > 0

    jax_ep.initialize(jax_ep.Config(timeout_s=61, **settings))
    try:
        jax_ep.initialize(jax_ep.Config(**settings | {"service_level": 1}))
    except ValueError as error:
        seen["change"] = str(error)


def main(mock, rounds):
    """Each round starts afresh, to save starting a job for each."""
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        del os.environ[name]
    os.environ["NCCL_CONF_FILE"] = os.devnull
    firmware, results, environment = None, [], dict(os.environ)
    for scenarios in rounds:
        scenario, seen = scenarios[jax.process_index()], {}
        if not scenario.pop("without_mlx5", False):
            firmware = firmware or mlx5.Firmware(mock)
        afresh = functools.partial(nvshmem_transport.Nvshmem, nvshmem_transport.Heap())
        with session.using(afresh), warnings.catch_warnings(record=True, action="always") as caught:
            try:
                start(firmware, seen, **scenario)
            except (jax_ep.CommunicationError, ValueError) as error:
                seen["error"] = str(error)
        results.append(seen | {"warnings": [str(warning.message) for warning in caught]})
        os.environ.clear()
        os.environ.update(environment)
    print("results:", json.dumps(results))


if __name__ == "__main__":
    launch.join()
    main(sys.argv[1], json.loads(sys.argv[2]))
