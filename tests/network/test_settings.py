"""From settings to NVSHMEM's variables and the hook's ports."""

import itertools
import os
import warnings

import hypothesis
import pytest
from hypothesis import strategies as st

import jax_ep
from jax_ep import Config, SetupWarning
from jax_ep.network import sizing
from jax_ep.network.nics import Nic
from jax_ep.network.system import System
from jax_ep.runtime import environment, nvshmem, rdma_checks, rdma_plan
from jax_ep.runtime.rdma_plan import PeerNic
from tests.network import hosts

BLOCK = (49152, 49153, 49154, 49155)


@pytest.mark.parametrize(
    ("field", "typed", "meant"),
    [
        ("traffic_class", " 0x6A ", 106),
        ("traffic_class", 0, 0),
        ("service_level", "03", 3),
        ("qp_depth", "4K", 4096),
        ("gid_index", "-1", None),
        ("gid_index", -1, None),
        ("ibgda", " OFF", False),
        ("ibgda", True, True),
        ("ibgda", "Auto", None),
        ("lag_affinity", "Yes", True),
        ("lag_affinity", 0, False),
        ("nic", " mlx5_0 , mlx5_1 : 2,", "mlx5_0,mlx5_1:2"),
        ("nic", ["mlx5_0", "eth2.100"], "mlx5_0,eth2.100"),
        ("nic", "=mlx5_0 mlx5_1", "mlx5_0,mlx5_1"),
        ("nic", " Off", "none"),
        ("nic", "^ mlx5_0,^mlx5_1", "^mlx5_0,mlx5_1"),
        ("udp_source_ports", " AUTO ", "auto"),
        ("udp_source_ports", True, "auto"),
        ("udp_source_ports", "Off", "off"),
        ("udp_source_ports", False, "off"),
        ("udp_source_ports", "49152 - 49155", BLOCK),
        ("udp_source_ports", "0xC000..0xc002, 49155", BLOCK),
        ("udp_source_ports", "[49152, 49153 49154,49155]", BLOCK),
        ("udp_source_ports", range(49152, 49156), BLOCK),
        ("udp_source_ports", [65535, 50000], (65535, 50000)),
        ("udp_source_ports", 50000, (50000,)),
    ],
)
def test_accepted(field, typed, meant):
    value = getattr(Config(**{field: typed}), field)
    assert (value, type(value)) == (meant, type(meant))
    assert getattr(Config(**{field: value}), field) == meant


@pytest.mark.parametrize(
    ("field", "typed"),
    [
        ("traffic_class", 256),
        ("traffic_class", -1),
        ("traffic_class", True),
        ("service_level", 16),
        ("qp_depth", 1000),
        ("qp_depth", 64),
        ("qp_depth", 65536),
        ("qps_per_peer", 0),
        ("qps_per_peer", 257),
        ("gid_index", 256),
        ("ibgda", "maybe"),
        ("lag_affinity", 2),
        ("nic", "mlx5_0:one"),
        ("nic", "mlx5_0,^mlx5_1"),
        ("nic", "../mlx5_0"),
        ("nic", "$(reboot)"),
        ("nic", []),
        ("nic", 0),
        ("udp_source_ports", "4791"),
        ("udp_source_ports", "65535-65536"),
        ("udp_source_ports", "50001-50000"),
        ("udp_source_ports", "50000-50003,50002"),
        ("udp_source_ports", "50000-"),
        ("udp_source_ports", []),
        ("udp_source_ports", range(10**12)),
    ],
)
def test_refused(field, typed):
    with pytest.raises(ValueError, match=f"^{field} must be .*; got "):
        Config(**{field: typed})


@hypothesis.given(st.sampled_from(["nic", "udp_source_ports", "ibgda"]), st.text("ml5_:^,-. 049x"))
def test_any_text_is_read_or_refused(field, text):
    try:
        value = getattr(Config(**{field: text}), field)
    except ValueError as error:
        assert str(error).startswith(f"{field} must be")
    else:
        assert getattr(Config(**{field: value}), field) == value


def test_each_source_beats_the_next(monkeypatch):
    names = ["HybridEP_IB_TC", "NVSHMEM_IB_TC", "NVSHMEM_IB_TRAFFIC_CLASS", "JAX_EP_TRAFFIC_CLASS"]
    assert Config().traffic_class is None
    for value, name in enumerate(names, start=1):
        monkeypatch.setenv(name, str(value))
        with pytest.warns(
            SetupWarning, match="proper name is JAX_EP_TRAFFIC_CLASS, or NVSHMEM_IB_TR"
        ):
            assert Config().traffic_class == value
    with warnings.catch_warnings(action="ignore"):
        assert Config(traffic_class=0).traffic_class == 0
        assert Config(traffic_class="auto").traffic_class == 3


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("JAX_EP_TRAFIC_CLASS", "JAX_EP_TRAFFIC_CLASS"),
        ("JAX_EP_TIMEOUT", "JAX_EP_TIMEOUT_S"),
        ("JAX_EP_NUM_QPS_PER_PEER", "JAX_EP_QPS_PER_PEER"),
        ("JAX_EP_DSCP", "JAX_EP_TRAFFIC_CLASS"),
        ("JAX_EP_HCA_LIST", "JAX_EP_NIC"),
        ("jax_ep_nic", "JAX_EP_NIC"),
    ],
)
def test_initialize_warns_of_an_unknown_variable(monkeypatch, typed, meant):
    jax_ep.shutdown()
    with monkeypatch.context() as scope, pytest.warns(SetupWarning, match=rf"{typed} .* {meant}\?"):
        scope.setenv(typed, "1")
        jax_ep.initialize()


@pytest.mark.parametrize("typed", ["JAX_EP_BACKEND", "JAX_EP_DEBUG", "JAX_EP_CAPACITY", "JAX_EP_"])
def test_a_variable_that_is_like_no_setting_gets_no_suggestion(monkeypatch, typed):
    monkeypatch.setenv(typed, "xla")
    with pytest.warns(SetupWarning, match=f"{typed} is not a setting") as caught:
        Config()
    assert "Did you mean" not in str(caught[0].message)


def test_what_we_export_is_not_mistaken_for_the_users(monkeypatch):
    monkeypatch.setattr(environment, "_exported", {})
    monkeypatch.setenv("NVSHMEM_QP_DEPTH", "256")
    monkeypatch.setenv("NVSHMEM_IB_SL", "")
    before = Config()
    for _ in range(2):
        environment.export({"NVSHMEM_QP_DEPTH": "512", "NVSHMEM_IB_SL": "3"})
    assert (os.environ["NVSHMEM_QP_DEPTH"], Config()) == ("512", before)
    monkeypatch.setenv("NVSHMEM_IB_SL", "4")
    assert Config().service_level == 4


def test_every_setting_reaches_nvshmem_in_its_own_words(host, doctor):
    hosts.four_bonds(host)
    variables = doctor(
        JAX_EP_NIC="BOND2",
        JAX_EP_QPS_PER_PEER="0x10",
        JAX_EP_QP_DEPTH="2k",
        JAX_EP_SERVICE_LEVEL=' "3"',
        JAX_EP_GID_INDEX="1",
        NVSHMEM_IB_TC="0x6a",
        NVSHMEM_IB_SL="99",
        NVSHMEM_HCA_LIST="mlx5_bond_3",
        NVSHMEM_IB_ENABLE_IBGDA="off",  # NVSHMEM itself would read this as true.
        NVSHMEM_IBGDA_RC_MAP_BY="sm",
    )["nvshmem_env"]
    expected = {
        "NVSHMEM_HCA_LIST": "mlx5_bond_2:1",
        "NVSHMEM_ENABLE_NIC_PE_MAPPING": "1",
        "NVSHMEM_IBGDA_NUM_RC_PER_PE": "16",
        "NVSHMEM_QP_DEPTH": "2048",
        "NVSHMEM_IB_SL": "3",
        "NVSHMEM_IB_GID_INDEX": "1",
        "NVSHMEM_IB_TRAFFIC_CLASS": "106",
        "NVSHMEM_IB_ENABLE_IBGDA": "0",
        "NVSHMEM_IBGDA_RC_MAP_BY": "sm",
    }
    assert {name: variables[name] for name in expected} == expected


@pytest.mark.parametrize("names", ["mlx5_bond_1:1,bond2", "^mlx5_bond_0,mlx5_bond_3"])
def test_the_users_list_for_nvshmem_limits_our_choice(host, doctor, names):
    hosts.four_bonds(host)
    report = doctor(NVSHMEM_HCA_LIST=names, NVSHMEM_ENABLE_NIC_PE_MAPPING="0")
    variables = report["nvshmem_env"]
    assert variables["NVSHMEM_HCA_LIST"] == "mlx5_bond_1:1"
    assert (variables["NVSHMEM_ENABLE_NIC_PE_MAPPING"], report["rdma_gbs_per_gpu"]) == ("1", 12.5)


@pytest.mark.parametrize(
    "variables",
    [
        {"NVSHMEM_HCA_LIST": "mlx5_bond_1,mlx5_bond_2", "NVSHMEM_ENABLE_NIC_PE_MAPPING": "1"},
        {"NVSHMEM_HCA_PE_MAPPING": "mlx5_bond_1:1:4,mlx5_bond_2:1:4"},
    ],
)
def test_the_users_own_mapping_of_nics_is_left_to_nvshmem(host, doctor, variables):
    hosts.four_bonds(host)
    report = doctor(**variables)
    assert not {"NVSHMEM_HCA_LIST", "NVSHMEM_IB_GID_INDEX"} & set(report["nvshmem_env"])
    assert (variables | report["nvshmem_env"])["NVSHMEM_ENABLE_NIC_PE_MAPPING"] == "1"
    assert report["rdma_gbs_per_gpu"] == 12.5


def test_the_users_own_rule_for_gids_is_left_to_nvshmem(host, doctor):
    host.nic("mlx5_0", roce=True)
    assert doctor()["nvshmem_env"]["NVSHMEM_IB_GID_INDEX"] == "3"
    assert "NVSHMEM_IB_GID_INDEX" not in doctor(NVSHMEM_IB_ADDR_FAMILY="AF_INET6")["nvshmem_env"]


def plan_on(nic, **settings):
    return rdma_plan.make_plan(Config(**settings), nic, [PeerNic.of("a", nic)], 0)


def test_variables_follow_the_version(monkeypatch):
    plan = plan_on(Nic("ibp3s0"))
    versions = (3, 4, 5), (3, 5, 21), (3, 7, 0), (3, 8, 0)
    every = [set(nvshmem.variables(version, plan).items()) for version in versions]
    prefix, affinity = ("NVSHMEM_HCA_PREFIX", "ibp3s0"), ("NVSHMEM_CPU_AFFINITY", "OFF")
    old, new = ("NVSHMEM_IBGDA_ENABLE_MULTI_PORT", "0"), ("NVSHMEM_ENABLE_MULTI_PORT", "0")
    own = [variables - set.intersection(*every) for variables in every]
    assert own == [{prefix, old}, {old}, {old, affinity}, {new, affinity}]
    monkeypatch.setenv(old[0], "1")
    assert new[0] not in nvshmem.variables((3, 9, 1), plan)


def test_the_installed_nvshmem_knows_every_variable(library):
    paths = [library.path, library.ibgda_plugin, *library.path.parent.glob("*bootstrap_uid*")]
    efa = nvshmem.variables(library.version, plan_on(Nic("rdmap0s0", driver="efa")))
    sockets = dict.fromkeys(["BOOTSTRAP_UID_SOCK_IFNAME", "BOOTSTRAP_UID_SOCK_FAMILY"])
    binaries = b"".join(path.read_bytes() for path in paths)
    plan = plan_on(Nic("ibp3s0"), traffic_class=1, service_level=1, gid_index=1)
    ours = nvshmem.variables(library.version, plan) | nvshmem.variables(library.version, None)
    for name in ours | efa | sockets:
        assert name.removeprefix("NVSHMEM_").encode() + b"\0" in binaries, name


def test_one_host_needs_no_nic():
    variables = nvshmem.variables((3, 9, 1), None, is_one_machine=True)
    assert variables.pop("NVSHMEM_IB_ENABLE_RELAXED_ORDERING") == "0"
    assert variables["NVSHMEM_REMOTE_TRANSPORT"] == "none"
    assert not [name for name in variables if "IB" in name or "HCA" in name]


@pytest.mark.parametrize(
    ("build", "qps", "sms"),
    [
        (hosts.four_nics, 2, 10),
        (hosts.eight_nics, 4, 20),
        (hosts.four_bonds, 8, 10),
        (hosts.eight_bonds, 8, 40),
        (lambda host: host.bond("mlx5_bond_0", 25, states=["active"] * 4), 16, 5),
    ],
)
def test_defaults_follow_the_bandwidth(host, doctor, build, qps, sms):
    build(host)
    report = doctor()
    assert report["nvshmem_env"]["NVSHMEM_IBGDA_NUM_RC_PER_PE"] == str(qps)
    assert report["sms_to_keep_up"] == sms


def test_ports_are_set_on_roce_only_and_only_with_ibgda():
    roce, infiniband = Nic("a", link_layer="Ethernet"), Nic("a", link_layer="InfiniBand")
    assert plan_on(roce).udp_source_ports[:6] == (49152, 49154, 49153, 49155, 49156, 49158)
    assert plan_on(roce, udp_source_ports="50001,50000").udp_source_ports == (50001, 50000)
    for plan in (
        plan_on(infiniband),
        plan_on(roce, udp_source_ports="off"),
        plan_on(roce, ibgda=False),
        plan_on(Nic("a", link_layer="Ethernet", driver="bnxt_en")),
    ):
        assert not plan.edits_qps


def test_ibgda_gives_way_to_gpunetio(monkeypatch):
    for value, expected in ("1", False), ("0", True), ("", True):
        monkeypatch.setenv("NVSHMEM_GPUNETIO_ENABLE_GDAKI", value)
        assert plan_on(Nic("mlx5_0")).ibgda is expected


@pytest.mark.parametrize("local_rank", [0, 1, 15, 16])
def test_eight_qps_split_evenly_under_seven_in_eight_linear_hashes(local_rank):
    ports = sizing.in_hashing_order(sizing.default_udp_ports(local_rank))
    assert len(set(ports)) == 1024 and min(ports) >= 0xC000 and max(ports) <= 0xFFFF

    def is_even(mask, count):
        bits = ((port & mask).bit_count() % 2 for port in ports[:count])
        return sum(bits) == count // 2

    assert sum(is_even(mask, 8) for mask in range(256)) == 256 * 7 // 8
    assert is_even(0b10, 2)  # Linux ignores bit 0.


def test_ranks_of_a_host_have_ports_of_their_own():
    nic = Nic("mlx5_0", link_layer="Ethernet")
    peer_nics = [PeerNic.of(host, nic) for host in "abab"]
    ports = [
        set(rdma_plan.make_plan(Config(), nic, peer_nics, i).udp_source_ports) for i in range(4)
    ]
    same = [(i, j) for i, j in itertools.combinations(range(4), 2) if ports[i] & ports[j]]
    assert same == [(0, 1), (2, 3)]


def test_processes_on_different_link_layers_are_told():
    nics = [Nic("mlx5_0", link_layer=layer) for layer in ("InfiniBand", "Ethernet")]
    peer_nics = list(map(PeerNic.of, "ab", nics))
    plan = rdma_plan.make_plan(Config(), nics[0], peer_nics, 0)
    (finding,) = rdma_checks.obstacles(plan, peer_nics, System(), nvshmem.OLDEST_VERSION)
    assert "cannot reach each other: Ethernet and InfiniBand" in finding.problem
