"""NICs, bonds and bandwidth, from sysfs trees."""

import collections
import random
import shutil

import hypothesis
import pytest
from hypothesis import strategies as st

from jax_ep import get_rdma_gbs
from jax_ep.network import assignment, sysfs
from jax_ep.network.nics import Nic, find_nics
from jax_ep.network.pci import Place
from tests.network import hosts


def gbs(host, num_local_gpus=8, nic_name=None):
    return get_rdma_gbs(nic_name, num_local_gpus=num_local_gpus, sysfs_root=host.root)


def devices(report):
    return [gpu["nic"].removesuffix(":1") for gpu in report["gpus"]]


@pytest.mark.parametrize("has_pci", [True, False], ids=["pci", "no_pci"])
@pytest.mark.parametrize(
    ("build", "expected", "names"),
    [
        (hosts.eight_nics, 50, [f"mlx5_{i}" for i in range(8)]),
        (hosts.four_nics, 25, [f"mlx5_{i // 2}" for i in range(8)]),
        (hosts.four_bonds, 25, [f"mlx5_bond_{i // 2}" for i in range(8)]),
        (hosts.eight_bonds, 100, [f"mlx5_bond_{i}" for i in range(8)]),
        (hosts.with_storage_bond, 50, [f"mlx5_{i}" for i in [0, *range(3, 10)]]),
    ],
)
def test_hosts_from_public_reports(host, doctor, build, expected, names, has_pci):
    build(host, has_pci)
    assert gbs(host) == expected
    report = doctor("--num-local-gpus=8")
    assert report["rdma_gbs_per_gpu"] == expected
    assert (devices(report) if has_pci else sorted(devices(report))) == names
    assert not [warning for warning in report["warnings"] if "mlx5" in warning["problem"]]


def test_gpus_are_counted_when_not_given(host):
    hosts.four_nics(host)
    host.pci_device((0, 9, 0), "0x10de", "0x068000")  # An NVSwitch.
    assert gbs(host, None) == 25
    assert gbs(host, 1) == 50
    assert gbs(host, " 0x10 ") == 12.5


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 50),
        ({"states": ["active"] * 4}, 100),
        ({"mode": "balance-xor 2"}, 50),
        ({"mode": "active-backup 1", "states": ["backup", "active"]}, 25),
        ({"states": ["down", "active"]}, 25),
        ({"states": ["active", "backup"]}, 25),
        ({"states": ["down", "down"]}, 0),
    ],
)
@pytest.mark.parametrize(
    "missing",
    [None, "class/net/bond0/speed", "class/net/*_p?/speed", "class/net/*/bonding_slave/*"],
)
def test_bonds(host, options, expected, missing):
    host.bond("mlx5_bond_0", 200, **options)
    if missing:
        host.spoil(missing)
    # With no slave up the kernel knows no speed, so then the slaves' states are all there is.
    is_hidden = expected == 0 and "bonding_slave" in (missing or "")
    assert gbs(host, 1) == (50 if is_hidden else expected)


def test_a_dead_slave_slows_only_the_gpus_on_its_bond(host, doctor):
    for index, seat in enumerate(hosts.eight_seats(host, has_pci=True)):
        host.bond(
            f"mlx5_bond_{index}",
            400,
            seat,
            states=["down" if index == 2 else "active", "active"],
        )
    assert [gpu["rdma_gbs"] for gpu in doctor()["gpus"]] == [100, 100, 50, *[100] * 5]
    assert (gbs(host), gbs(host, 8, "mlx5_bond_2"), gbs(host, 8, "bond3")) == (50, 50, 100)


def test_a_bond_is_found_through_a_vlan_when_its_slave_is_hidden(host):
    host.bond("mlx5_bond_0", 200)
    (host.root / "class/net/mlx5_bond_0_p0/master").unlink()
    host.link("class/net/vlan7/lower_bond0", "class/net/bond0")
    host.gids("mlx5_bond_0", [("::ffff:192.0.2.1", "RoCE v2")] * 4, "vlan7")
    assert gbs(host, 1) == 50


def test_a_bond_of_two_rdma_devices_is_not_counted_twice(host):
    for name in "mlx5_0", "mlx5_1":
        host.nic(name, 200, roce=True)
    host.enslave("bond0", {"mlx5_0_p0": "active", "mlx5_1_p0": "active"}, 200)
    assert gbs(host, 2) == 25
    host.write("class/net/mlx5_1_p0/bonding_slave/state", "backup")
    assert gbs(host, 2) == 12.5


def test_a_bridge_is_no_bond(host):
    host.nic("mlx5_0", 200, roce=True)
    host.link("class/net/mlx5_0_p0/master", "devices/virtual/net/br0")
    host.write("devices/virtual/net/br0/speed", 400_000)
    assert gbs(host, 1) == 25


@pytest.mark.parametrize("state", ["1: DOWN", "2: INIT"])
def test_a_port_that_is_down_leaves_its_gpu_to_share_on_its_numa_node(host, doctor, state):
    hosts.eight_nics(host)
    host.port("mlx5_5", 1, 40, state=state)
    assert devices(doctor())[4:] == ["mlx5_4", "mlx5_4", "mlx5_6", "mlx5_7"]
    assert (gbs(host), gbs(host, 8, "mlx5_5"), gbs(host, 8, "mlx5_0")) == (25, 0, 50)


def test_nearer_beats_emptier(host, doctor):
    for seat in (0, 0, 0), (0, 1, 0), (0, 2, 0), (1, 3, 0), (2, 5, 0):
        host.gpu(seat)
    for name, seat in ("a", (1, 4, 0)), ("b", (0, 1, 1)), ("c", (0, 0, 0)), ("d", (3, 6, 0)):
        host.nic(name, 400, seat)
    report = doctor()
    assert devices(report) == ["c", "b", "b", "a", "d"]
    shared = [gpu["nic_distance"] for gpu in report["gpus"]]
    assert shared == ["switch", "host_bridge", "numa_node", "numa_node", "host"]


def test_storage_nics_of_the_same_kind_are_told_apart_by_distance(host, doctor):
    for index in 0, 1:
        host.nic(f"mlx5_{index}", 400, (index, 20 + index, 0))
    for index, seat in enumerate(hosts.eight_seats(host, has_pci=True)):
        host.nic(f"mlx5_{index + 2}", 400, seat)
    assert devices(doctor()) == [f"mlx5_{index + 2}" for index in range(8)]


def test_nics_beside_the_gpus_beat_faster_ones_elsewhere(host):
    for index in 0, 1:
        host.gpu((0, index, 0))
        host.nic(f"mlx5_{index}", 200, (0, index, 0))
        host.nic(f"mlx5_{index + 2}", 400, (0, 9, 0), roce=True)
    assert gbs(host, None) == 25


def test_a_slow_nic_beside_the_gpus_does_not_beat_the_fabric(host):
    host.nic("mlx5_9", 25, (0, 0, 5), roce=True)
    for index in 0, 1:
        host.gpu((0, 0, index))
        host.nic(f"mlx5_{index}", 400, (0, 9, index))
    assert gbs(host, None) == 50


def test_a_nic_whose_link_layer_is_unreadable_stays_with_its_like(host):
    hosts.with_storage_bond(host)
    host.spoil("class/infiniband/mlx5_0/ports/1/link_layer")
    assert gbs(host) == 50


def test_bonds_copied_without_their_links_stay_apart(host):
    hosts.four_bonds(host)
    for link in list(host.root.glob("class/net/*/master")):
        bond = link.resolve()
        link.unlink()
        shutil.copytree(bond, link)
    assert gbs(host) == 25


def test_any_names_rates_and_ports(host, doctor):
    for name in "rocep10s0", "rocep9s0", "x":
        host.nic(name, 2.5, roce=True)
    host.port("x", 2, 2.5, roce=True)
    report = doctor("--num-local-gpus=4")
    assert [gpu["nic"] for gpu in report["gpus"]] == ["rocep9s0:1", "rocep10s0:1", "x:1", "x:2"]
    assert gbs(host, 4) == 2.5 / 8


def test_a_named_nic_stands_for_those_like_it(host):
    hosts.with_storage_bond(host)
    assert gbs(host, 8, " MLX5_3 ") == gbs(host, 8, "mlx5_3:1") == gbs(host, 1, "mlx5_9") == 50
    assert gbs(host, 8, "mlx5_bond_0") == gbs(host, 8, "mlx5_bond_0_p1") == 200 / 8 / 8
    with pytest.raises(ValueError, match=r"nic_name names 'mlx5_1', but .* mlx5_0:1, mlx5_3:1"):
        gbs(host, 8, "mlx5_1")


def test_no_active_nic_is_zero(host):
    assert gbs(host) == get_rdma_gbs(sysfs_root=str(host.root / "nowhere")) == 0.0
    host.nic("mlx5_0", 40, state="1: DOWN")
    assert gbs(host) == 0.0
    assert isinstance(gbs(host), float)


@pytest.mark.parametrize("count", [0, -1, 2.5, "many", True, 10**9])
def test_a_bad_count_is_refused(host, count):
    with pytest.raises(ValueError, match="num_local_gpus must be a whole number from 1 to 1024"):
        gbs(host, count)


@pytest.mark.parametrize(
    ("spoiled", "expected", "note"),
    [
        (["rate"], 25, None),
        (["rate", "speed"], 0, "rate could not be read"),
        (["state"], 25, None),
        (["state", "phys_state"], 0, "state could not be read"),
        (["link_layer"], 25, "link layer could not be read"),
    ],
)
def test_unreadable_files_give_a_note(host, caplog, spoiled, expected, note):
    host.nic("mlx5_0", 200, roce=True)
    for name in spoiled:
        host.spoil(f"devices/**/{name}")
    assert gbs(host, 1) == expected
    assert (note in caplog.text) if note else not caplog.text


def test_a_container_that_sees_no_interfaces_counts_one_slave(host, caplog):
    host.bond("mlx5_bond_0", 200)
    for folder in [*host.root.glob("devices/**/net"), host.root / "class/net"]:
        shutil.rmtree(folder)
    assert gbs(host, 1) == 25
    assert "mlx5_bond_0:1's bond could not be read, so it counts as one slave" in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_no_damage_crashes_the_doctor(host, doctor, seed):
    host.gpu((0, 0, 0))
    host.bond("mlx5_bond_0", 200, (0, 0, 0))
    host.nic("mlx5_1", 400, (0, 1, 0))
    paths = sorted(path for path in host.root.rglob("*") if path.is_symlink() or path.is_file())
    draw = random.Random(seed)
    draw.shuffle(paths)
    for path in paths:
        path.unlink()
        match draw.randrange(4):
            case 0:
                path.write_bytes(
                    draw.choice([b"", b"-1", b"\xff\0 /", b"../..", b"nan", b"x" * 999])
                )
            case 1:
                path.symlink_to(path.name)
            case 2:
                path.mkdir()
        if draw.random() < 0.1:
            assert 0 <= doctor()["rdma_gbs_per_gpu"] <= 50


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (["fe80::1", "2001:db8::1", "::ffff:192.0.2.1"], "5"),
        (["fe80::1", "2001:db8::1"], "3"),
        (["fe80::1"], "1"),
    ],
)
def test_the_gid_is_roce_v2_and_routable(host, doctor, entries, expected):
    host.nic("mlx5_0", roce=True)
    kinds = "IB/RoCE v1", "RoCE v2"
    host.gids("mlx5_0", [(address, kind) for address in entries for kind in kinds])
    assert doctor()["nvshmem_env"]["NVSHMEM_IB_GID_INDEX"] == expected


_PLACES = st.builds(
    lambda bridge, switch: Place((f"pci{bridge}", f"port{switch}"), bridge // 2),
    st.integers(0, 3),
    st.integers(0, 1),
)


@hypothesis.given(st.lists(_PLACES, min_size=1, max_size=12), st.lists(_PLACES, min_size=1))
def test_each_gpu_gets_a_nearest_nic_and_no_nic_is_overdrawn(gpus, places):
    nics = [Nic(f"n{i}", port_gbits=400, place=place) for i, place in enumerate(places)]
    picks = assignment.assign(gpus, nics)
    load = collections.Counter(picks)
    for gpu, pick in zip(gpus, picks, strict=True):
        assert gpu.distance(pick.place) == min(map(gpu.distance, places))
        assert all(load[nic] >= load[pick] - 1 for nic in nics if nic.place == pick.place)
    shares = assignment.shares([(nic.name, nic.gbits) for nic in picks])
    assert sum(shares) == pytest.approx(50 * len(load))
    assert min(shares) == assignment.assured_gbs(gpus, nics, None)


def test_a_pod_uses_the_ports_that_have_addresses(host, doctor):
    for index, seat in enumerate(hosts.eight_seats(host, has_pci=True)):
        host.nic(f"mlx5_{2 * index}", 400, seat, roce=True)
        host.nic(f"mlx5_{2 * index + 1}", 400, seat, roce=True)
        host.gids(f"mlx5_{2 * index}", [])
    assert devices(doctor()) == [f"mlx5_{2 * index + 1}" for index in range(8)]


def test_a_roce_port_without_an_address_reaches_nothing(host, doctor, caplog):
    host.nic("mlx5_0", roce=True)
    host.gids("mlx5_0", [])
    assert gbs(host, 1) == 0
    assert "mlx5_0:1 has no GID and can reach nothing" in caplog.text
    assert any("can reach nothing" in warning["problem"] for warning in doctor()["warnings"])
    host.spoil("class/infiniband/mlx5_0/ports/1/gids/*")  # Unreadable is not the same as empty.
    assert gbs(host, 1) == 50


def test_a_container_uses_the_nics_whose_device_files_it_has(host, monkeypatch):
    for index in 0, 1:
        host.write(host.nic(f"mlx5_{index}") / f"infiniband_verbs/uverbs{index}/dev", "231:192")
    host.write("dev/infiniband/uverbs1", "")
    assert gbs(host, 2) == 50  # A copied tree says nothing about this machine's /dev.
    monkeypatch.setattr(sysfs, "DEFAULT_ROOT", str(host.root.resolve()))
    assert [nic.state for nic in find_nics(sysfs.live())] == ["NO_DEVICE", "ACTIVE"]


@pytest.mark.parametrize(("num_cards", "expected"), [(1, 12.5), (2, 25)])
def test_virtual_functions_share_their_cards_rate(host, doctor, num_cards, expected):
    for _ in range(2):
        host.gpu((0, 0, 0))
    for card in range(num_cards):
        parent = host.pci_device((0, 0, 0), "0x15b3", "0x020700")
        for index in range(4):
            host.link(host.nic(f"mlx5_{4 * card + index}", 200, (0, 0, 0)) / "physfn", parent)
    report = doctor()
    assert gbs(host, 2) == report["rdma_gbs_per_gpu"] == expected
    assert len(set(devices(report))) == 2
    assert not [warning for warning in report["warnings"] if "share" in warning["problem"]]


@pytest.mark.parametrize("variable", ["NVSHMEM_HCA_LIST", "JAX_EP_NIC"])
def test_excluding_a_nic_that_the_host_lacks_excludes_nothing(host, doctor, variable):
    hosts.eight_nics(host)
    assert devices(doctor(**{variable: "^mlx5_bond_0"})) == devices(doctor())
