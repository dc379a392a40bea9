"""The hooks, in the real IBGDA plugin of the NVSHMEM that is installed."""

import concurrent.futures
import dataclasses
import errno
import itertools
import multiprocessing

import pytest

from jax_ep import Config
from jax_ep.network import sizing
from jax_ep.network.nics import Nic
from jax_ep.runtime import native, nvshmem, rdma, rdma_plan
from tests import toolchain
from tests.network import hooked
from tests.network.mlx5 import CONNECT, INIT2RTR, MAKE_READY, STAY_READY, edited, field

PEERS = ["192.0.2.7", "192.0.2.8", "198.51.100.7"]
PORTS = sizing.in_hashing_order(sizing.default_udp_ports(0))
NO_QPS = dict.fromkeys(["ready", "rewritten", "rewrites_refused", "pinned", "pins_refused"], 0)


@pytest.fixture
def run(mock_mlx5):
    """The hook and the mock stay in a process for good, so each test has one of its own."""

    def run(function=hooked.run, **scenario):
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            plugin = nvshmem.load().ibgda_plugin
            return pool.submit(function, mock_mlx5, plugin, **scenario).result(60)

    return run


def test_only_the_ports_bytes_change(run):
    outcome = run(ports=[0xD1E2], commands=[INIT2RTR])
    assert outcome.commands == [INIT2RTR[:82] + b"\xd1\xe2" + INIT2RTR[84:]]
    assert outcome.counts == NO_QPS | {"rewritten": 1}


def test_other_commands_pass_untouched(run):
    commands = [
        INIT2RTR[:271],
        INIT2RTR + bytes(16),
        INIT2RTR[:2],
        edited(INIT2RTR, 82, b"\0\0"),  # InfiniBand, RoCE v1 or DCI.
        edited(INIT2RTR, 82, b"\xbf\xff"),
        *(edited(INIT2RTR, 0, opcode.to_bytes(2)) for opcode in (0x502, 0x504, 0x505, 0x403)),
    ]
    outcome = run(ports=PORTS, num_lag_ports=2, commands=commands)
    assert outcome.commands == commands
    assert outcome.counts == NO_QPS | {"ready": 1}


@pytest.mark.parametrize("order", [PEERS * 8, sorted(PEERS * 8)], ids=["by_qp", "by_peer"])
def test_8_qps_to_each_of_3_peers_get_8_ports_each(run, order):
    outcome = run(ports=PORTS, peers=order)
    block = [0xC000 + offset for offset in (0, 2, 1, 3, 4, 6, 5, 7)]
    assert outcome.ports_by_peer == dict.fromkeys(PEERS, block)
    assert outcome.counts == NO_QPS | {"ready": 24, "rewritten": 24}
    assert [field(command, 0) for command in outcome.commands] == [CONNECT, MAKE_READY] * 24


@pytest.mark.parametrize("num_sharers", [2, 4, 8])
def test_ranks_behind_one_address_each_use_both_ports_in_either_order(run, num_sharers):
    commands = run(ports=PORTS, num_lag_ports=2, peers=PEERS[:1] * 8 * num_sharers).commands
    qps = [(field(a, 82), b[24]) for a, b in zip(commands[::3], commands[2::3], strict=True)]
    assert len({port for port, _ in qps}) == len(qps)
    for rank in range(num_sharers):
        for own in qps[rank::num_sharers], qps[8 * rank : 8 * rank + 8]:
            assert sorted(pin for _, pin in own) == [1] * 4 + [2] * 4
            assert sum(port >> 1 & 1 for port, _ in own) == 4


def test_without_the_hook_they_all_have_one(run):
    assert run(ports=None, peers=PEERS * 8).ports_by_peer == {peer: [0xC000] * 8 for peer in PEERS}


def test_a_short_list_is_used_in_turn(run):
    outcome = run(ports=[50001, 50000], peers=PEERS[:1] * 3)
    assert outcome.ports_by_peer == {PEERS[0]: [50001, 50000, 50001]}


def test_lag_affinity_pins_qps_in_turn_once_they_are_ready(run):
    outcome = run(ports=[], num_lag_ports=2, peers=sorted(PEERS[:2] * 3))
    opcodes = [field(command, 0) for command in outcome.commands]
    assert opcodes == [CONNECT, MAKE_READY, STAY_READY] * 6
    for qp, pin, port in zip(itertools.count(0x111), outcome.commands[2::3], [1, 2, 1, 2, 1, 2]):
        expected = {0: 0x05, 1: 0x05, 10: qp >> 8, 11: qp & 0xFF, 18: 0x80, 24: port}
        assert pin == bytes(expected.get(at, 0) for at in range(272))
    assert outcome.ports_by_peer == {peer: [0xC000] * 3 for peer in PEERS[:2]}
    assert outcome.counts == NO_QPS | {"ready": 6, "pinned": 6}


def test_a_refused_pin_leaves_a_working_qp(run):
    outcome = run(ports=PORTS, num_lag_ports=2, refuse=(STAY_READY, 0), peers=PEERS)
    assert outcome.counts == NO_QPS | {"ready": 3, "rewritten": 3, "pins_refused": 3}


def test_a_refused_port_falls_back_to_nvshmems(run):
    outcome = run(ports=[50000, 50001], refuse=(CONNECT, 50001), peers=PEERS[:1] * 2)
    assert outcome.ports_by_peer == {PEERS[0]: [50000, 50001, 0xC000]}
    assert outcome.counts == NO_QPS | {"ready": 2, "rewritten": 1, "rewrites_refused": 1}


def test_nvshmems_own_failure_reaches_it(run):
    commands = [INIT2RTR, edited(INIT2RTR, 0, MAKE_READY.to_bytes(2))]
    outcome = run(ports=PORTS, num_lag_ports=2, refuse=(MAKE_READY, 0), commands=commands)
    assert outcome.replies == [(0, 0), (errno.EREMOTEIO, 0xEEEEEEEEEEEEEEEE)]
    assert (len(outcome.commands), outcome.counts) == (2, NO_QPS | {"rewritten": 1})


def test_an_address_handle_with_a_stray_rate_is_repaired(run):
    stray = bytes(range(1, 33))
    before, after = run(hooked.create_address_handle, attributes=stray)
    assert before[:2] == (False, stray)
    assert after == (True, edited(stray, 28, b"\0"), before[2])


@pytest.mark.parametrize(("version", "is_repaired"), [((3, 4, 5), True), ((3, 9, 1), False)])
def test_only_older_plugins_get_that_repair(library, monkeypatch, version, is_repaired):
    repaired, nic = [], Nic("mlx5_0", link_layer="Ethernet")
    monkeypatch.setattr(native.extension(), "install_qp_hook", lambda *_: None)
    monkeypatch.setattr(native.extension(), "install_ah_hook", repaired.append)
    plan = rdma_plan.make_plan(Config(), nic, [rdma_plan.PeerNic.of("a", nic)], 0)
    assert rdma.install_hook(plan, dataclasses.replace(library, version=version)) == []
    assert repaired == [str(library.ibgda_plugin)] * is_repaired


def test_threads_and_other_ways_of_linking(mock_mlx5, tmp_path):
    source, program = "tests/native/qp_hook_test.cc", tmp_path / "qp_hook_test"
    hook = ["xla_ffi/runtime/qp_hook.cc", "xla_ffi/runtime/jump_slot.cc"]
    toolchain.compile_with(
        *toolchain.THREAD_SANITIZER, "-O0", "-I.", source, *hook, "-ldl", "-o", program
    )
    for flags in "-Wl,-z,lazy", "-Wl,-z,now,-z,relro", "-fno-plt":
        plugin = tmp_path / "plugin.so"
        linking = ["-shared", "-fPIC", flags, mock_mlx5, f"-Wl,-rpath,{mock_mlx5.parent}"]
        toolchain.compile_with("-DPLUGIN", source, *linking, "-o", plugin)
        output = toolchain.run_sanitized(program, plugin)
        assert output == "256 ports, 256 rewritten, 256 pinned, protected as before: 1\n", flags
