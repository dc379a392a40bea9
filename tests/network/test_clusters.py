"""Kinds of cluster, as made-up hosts: transports, NCCL's settings, routes and worlds."""

import re
import subprocess
import sys

import pytest

from jax_ep import Config
from jax_ep.network import routes, worlds
from jax_ep.network.nics import Nic
from jax_ep.network.system import System
from jax_ep.network.worlds import Location
from jax_ep.runtime import rdma_checks, rdma_plan, sockets
from jax_ep.runtime.rdma_plan import PeerNic
from tests import toolchain
from tests.network import hosts
from tests.network.test_doctor import warned

RELAXED, TRANSPORT = "NVSHMEM_IB_ENABLE_RELAXED_ORDERING", "NVSHMEM_REMOTE_TRANSPORT"


def variable(report, name):
    return report["nvshmem_env"].get(f"NVSHMEM_{name}")


@pytest.mark.parametrize(
    ("variables", "ordering", "proxy", "is_warned"),
    [
        ({}, "0", None, False),
        ({"JAX_EP_IBGDA": "off"}, "0", None, False),
        ({TRANSPORT: ""}, "0", "ibrc", False),
        ({RELAXED: "1"}, "1", "none", False),
        ({RELAXED: "1", "JAX_EP_IBGDA": "off"}, "0", None, True),
        ({RELAXED: "true", TRANSPORT: "IBRC"}, "0", "ibrc", True),
    ],
)
def test_the_proxy_never_writes_to_memory_with_relaxed_ordering(
    host, doctor, variables, ordering, proxy, is_warned
):
    host.nic("mlx5_0")
    report = doctor(**variables)
    assert (report["nvshmem_env"][RELAXED], report["nvshmem_env"].get(TRANSPORT)) == (
        ordering,
        proxy,
    )
    assert len(warned(report)) == len(warned(report, "flag could .* before its rows")) == is_warned


def test_a_name_that_is_no_transport(host, doctor):
    host.nic("mlx5_0")
    (text,) = warned(doctor(**{TRANSPORT: "ibgda"}))
    assert "=ibgda names no transport" in text
    assert warned(doctor(**{TRANSPORT: "ibgda"}, JAX_EP_IBGDA="0"), "names no other transport")


def test_efa_gets_libfabric_and_no_mapping(host, doctor):
    hosts.sixteen_efas(host)
    report = doctor(NCCL_IB_DISABLE="1", NCCL_IB_TC="106")
    variables = report["nvshmem_env"]
    assert (variables[TRANSPORT], variable(report, "LIBFABRIC_PROVIDER")) == ("libfabric", "efa")
    assert not [name for name in variables if re.search("HCA|MAPPING|GID|MULTI_PORT|CLASS", name)]
    assert (variable(report, "IB_ENABLE_IBGDA"), warned(report, "IBGDA|GID")) == ("0", [])
    assert warned(doctor(JAX_EP_NIC="rdmap0s0"), "nic does not reach libfabric")


@pytest.mark.parametrize(("version", "is_old"), [((3, 4, 5), True), ((3, 9, 1), False)])
def test_efa_on_an_older_nvshmem_needs_gdrcopy_and_is_slow(version, is_old):
    nic = Nic("rdmap0s0", driver="efa")
    peer_nics, system = [PeerNic.of("a", nic)], System(gdrcopy=False, libibverbs=False)
    plan = rdma_plan.make_plan(Config(), nic, peer_nics, 0)
    found = [*rdma_checks.obstacles(plan, peer_nics, system, version)]
    found += rdma_checks.slowdowns(plan, system, version)
    assert [re.search("GDRCopy|3.6.5", str(x))[0] for x in found] == ["GDRCopy", "3.6.5"] * is_old


@pytest.mark.parametrize(
    ("nccls", "nvshmems", "ours", "values"),
    [
        ("NCCL_IB_TC", "IB_TRAFFIC_CLASS", "TRAFFIC_CLASS", ["106", "160", "0"]),
        ("NCCL_IB_SL", "IB_SL", "SERVICE_LEVEL", ["5", "3", "0"]),
        ("NCCL_IB_GID_INDEX", "IB_GID_INDEX", "GID_INDEX", ["1", "3", "1"]),
    ],
)
def test_nccls_variables_count_below_nvshmems_and_ours(host, doctor, nccls, nvshmems, ours, values):
    host.nic("mlx5_0", roce=True)
    variables = {}
    for name, value in zip([nccls, f"NVSHMEM_{nvshmems}", f"JAX_EP_{ours}"], values, strict=True):
        variables[name] = value
        report = doctor(**variables)
        assert (variable(report, nvshmems), warned(report)) == (value, [])
        assert (f"as {nccls} sets it" in str(report["notes"])) == (name == nccls)


def test_it_says_when_it_takes_nccls_socket_interface(doctor):
    report = doctor(NCCL_SOCKET_IFNAME="^lo,docker")
    assert variable(report, "BOOTSTRAP_UID_SOCK_IFNAME") == "^lo,docker"
    assert "as NCCL_SOCKET_IFNAME sets it" in str(report["notes"])


def test_nccls_files_count_below_its_variables(host, doctor):
    host.nic("mlx5_0", roce=True)
    host.write("etc/nccl.conf", "#NCCL_IB_TC=1\nNCCL_IB_TC=96\nNCCL_IB_SL=2\nNCCL_IB_GID_INDEX=-1")
    assert variable(doctor(), "IB_TRAFFIC_CLASS") == "96"
    host.write("own.conf", 'NCCL_IB_TC = "104"')
    report = doctor()
    found = [variable(report, name) for name in ("IB_TRAFFIC_CLASS", "IB_SL", "IB_GID_INDEX")]
    assert (found, warned(report)) == (["104", "2", "3"], [])
    assert variable(doctor(NCCL_IB_TC="106"), "IB_TRAFFIC_CLASS") == "106"


@pytest.mark.parametrize(
    ("name", "value"), [("NCCL_IB_TC", "high"), ("NCCL_IB_SL", "9"), ("NCCL_IB_GID_INDEX", "7")]
)
def test_a_value_of_nccls_that_does_not_fit_is_only_a_warning(host, doctor, name, value):
    host.nic("mlx5_0", roce=True)
    report = doctor(**{name: value})
    assert warned(report, f"{name}={value} is not followed, because .* must be")
    assert report["nvshmem_env"] == doctor()["nvshmem_env"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("mlx5", {1, 2, 10}),
        ("mlx5_1", {1, 10}),
        ("=mlx5_1", {1}),
        ("=mlx5_1:1,mlx5_2:2,mlx5_77", {1}),
        ("^mlx5_1", {2}),
        ("^=mlx5_1,mlx5_bond_0", {2, 10}),
    ],
)
def test_nccls_list_of_nics_is_read_by_its_rules(host, doctor, names, expected):
    for index in 1, 2, 10:
        host.nic(f"mlx5_{index}")
    report = doctor("--num-local-gpus=3", NCCL_IB_HCA=names)
    assert {gpu["nic"] for gpu in report["gpus"]} == {f"mlx5_{index}:1" for index in expected}
    assert variable(doctor(NCCL_IB_HCA=names, JAX_EP_NIC="mlx5_2"), "HCA_LIST") == "mlx5_2:1"


@pytest.mark.parametrize(("name", "value"), [("NCCL_IB_DISABLE", "1"), ("NCCL_IB_HCA", "bnxt")])
def test_it_says_when_nccls_settings_leave_no_nic(host, doctor, name, value):
    host.nic("mlx5_0")
    assert warned(doctor(**{name: value}), f"no active RDMA NIC.*{name}={value}")
    assert not warned(doctor(**{name: value}, JAX_EP_NIC="mlx5_0"))


def test_roce_inherits_the_hosts_traffic_class(host, doctor):
    host.nic("mlx5_0", roce=True)
    host.write("class/infiniband/mlx5_0/tc/1/traffic_class", "Global tclass=106")
    report = doctor(NCCL_IB_TC="96")
    assert (variable(report, "IB_TRAFFIC_CLASS"), report["qp_plan"]["traffic_class"]) == (
        "106",
        106,
    )
    assert "as the host sets it" in str(report["notes"])
    assert variable(doctor(JAX_EP_TRAFFIC_CLASS="0"), "IB_TRAFFIC_CLASS") == "0"


@pytest.mark.parametrize(
    ("name", "exported", "is_warned"),
    [
        ("JAX_EP_TRAFFIC_CLASS", None, True),
        ("NVSHMEM_IB_TRAFFIC_CLASS", "0", True),
        ("NCCL_IB_TC", None, False),
    ],
)
def test_infiniband_gets_no_traffic_class(host, doctor, name, exported, is_warned):
    host.nic("mlx5_0")
    report = doctor(**{name: "106"})
    assert variable(report, "IB_TRAFFIC_CLASS") == exported
    assert len(warned(report, "traffic_class is left out")) == is_warned


def test_it_says_which_ports_stay_idle(host, doctor):
    seats = hosts.eight_seats(host, has_pci=True)
    host.nic("mlx5_99", 200, (0, 30, 0), roce=True)  # For storage.
    for index, seat in enumerate(seats):
        host.nic(f"mlx5_{index}", 200, seat, roce=True)
    assert "idle" not in str(doctor()["notes"])
    for index, seat in enumerate(seats, start=8):
        host.nic(f"mlx5_{index}", 200, seat, roce=True)
    idle = ", ".join(f"mlx5_{index}:1" for index in range(8, 16))
    assert f"Each GPU uses one port, which leaves {idle} idle." in doctor()["notes"]


def test_it_says_which_ports_of_one_card_stay_idle(host, doctor):
    host.nic("mlx5_0", 200, roce=True)
    for port in range(2, 13):
        host.port("mlx5_0", port, 200, roce=True, state="4: ACTIVE" if port < 5 else "1: DOWN")
    assert "leaves mlx5_0:2, mlx5_0:3, mlx5_0:4 idle" in str(doctor()["notes"])


def test_infiniband_rails_that_are_separate_subnets(host, doctor):
    for index in 0, 1:
        host.nic(f"mlx5_{index}")
        host.gids(f"mlx5_{index}", [(f"fe80::{index + 1}", "IB/RoCE v1")])
        host.write(f"class/infiniband/mlx5_{index}/ports/1/sm_lid", "0x1")
    assert not warned(doctor("--num-local-gpus=2"))
    host.write("class/infiniband/mlx5_1/ports/1/sm_lid", "0x66")
    assert warned(
        doctor("--num-local-gpus=2"), "mlx5_0:1 cannot reach mlx5_1:1.*different .* subnets"
    )


def test_the_kernel_is_asked_for_routes():
    address = routes.resolve("127.0.0.1:1234")
    assert (routes.source_toward(address), routes.interface_toward(address)) == (address, "lo")
    assert routes.resolve("[::1]:1234") == "::1"
    assert (routes.resolve(""), routes.source_toward("")) == ("", "")
    assert not routes.lacks_route("lo", address, "127.0.0.2")
    assert routes.lacks_route("lo", address, "192.0.2.1")
    assert not routes.lacks_route("no_such_link", address, "192.0.2.1")


@pytest.mark.parametrize(
    ("addresses", "variables", "expected"),
    [
        (None, {"NCCL_SOCKET_IFNAME": "eth"}, ["lo"]),
        (["127.0.1.1", "", "192.0.2.1"], {}, ["=eth1"]),
        (["2001:db8::1"], {}, ["=eth6", "AF_INET6"]),
        (["127.0.0.1"], {}, []),
        (["192.0.2.1"], {"NCCL_SOCKET_IFNAME": "^lo,docker"}, ["^lo,docker"]),
        (
            ["192.0.2.1"],
            {"NCCL_SOCKET_IFNAME": "a", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "b"},
            ["b"],
        ),
    ],
)
def test_the_interface_for_finding_peers(monkeypatch, addresses, variables, expected):
    monkeypatch.setattr(
        routes, "interface_toward", {"192.0.2.1": "eth1", "2001:db8::1": "eth6"}.get
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert list(sockets.choose(addresses).values()) == expected


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        ("aa- bb- aa- bb-", ((0, 2), (1, 3))),
        ("aa1 bb1 cc2 dd2 ee-", ((0, 1), (2, 3), (4,))),
        ("aa1 aa1 bb1 bb-", ((0, 1), (2, 3))),
        ("aa1 aa1 bb1", ((0, 1), (2,))),
        ("ax- ay-", ((0,), (1,))),
        ("ax1 ay1", ((0, 1),)),
        ("ax1 bx1", ((0,), (1,))),
    ],
)
def test_worlds_that_need_no_network(processes, expected):
    """Each process is its host, its hostname and its fabric."""
    locations = [Location(x[0], x[1], x[2].strip("-")) for x in processes.split()]
    assert worlds.without_network(locations) == expected
    assert bool(list(worlds.on_containers(locations, expected))) == (processes == "ax- ay-")


def test_hosts_of_one_name_cannot_be_one_world():
    finding = worlds.find_obstacle([Location("a", "node"), Location("b", "node")])
    assert "2 hosts have the name node" in finding.problem


def test_nvshmem_cannot_unload_libmlx5_from_under_its_proxy(mock_mlx5):
    program = f"""
import _ctypes, ctypes, gc, pathlib, sys, types
sys.modules["jax_ep"] = types.ModuleType("jax_ep")  # Spares importing JAX.
sys.modules["jax_ep"].__path__ = ["jax_ep"]
from jax_ep.network import sysfs, system
for is_held in False, True:
    nvshmems = ctypes.CDLL({str(mock_mlx5)!r})
    if is_held:
        system.inspect(sysfs.live(), dma_buf=None, uses_libfabric=False)
    _ctypes.dlclose(nvshmems._handle)
    gc.collect()
    print("libmlx5" in pathlib.Path("/proc/self/maps").read_text())
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=toolchain.ROOT, text=True)
    assert output.split() == ["False", "True"]


def test_every_documented_install_gets_the_nvshmem_of_the_build():
    project = (toolchain.ROOT / "pyproject.toml").read_text()
    (built,) = set(re.findall(r'nvidia-nvshmem-cu1[23]==([\d.]+)"', project))
    major, minor, _ = map(int, built.split("."))
    extras = re.findall(r'nvidia-nvshmem-cu1[23](>=[^"]+)"', project)
    assert extras == [f">={built},<{major}.{minor + 1}"] * 2
    readme = (toolchain.ROOT / "README.md").read_text()
    assert set(re.findall(r"nvidia-nvshmem-cu1[23](\S*)", readme)) == {f"=={built}"}
