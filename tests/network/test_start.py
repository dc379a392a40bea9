"""`initialize` in a job of three processes: two in containers on one host, and one on another."""

import ctypes.util
import json
import re
import sys

import pytest

from jax_ep import launch
from jax_ep.runtime import nvshmem
from tests.network import hosts
from tests.network.mlx5 import STAY_READY

HAS_MLX5 = bool(ctypes.util.find_library("mlx5"))


@pytest.fixture(scope="module")
def seen(mock_mlx5, tmp_path_factory):
    """For each round, what each process saw. A hook stays, so those without one come first."""
    bonded, plain, infiniband, bare, efa = (
        hosts.Host(tmp_path_factory.mktemp("host")) for _ in range(5)
    )
    hosts.sixteen_efas(efa)
    infiniband.nic("mlx5_0")
    hosts.four_bonds(bonded)
    bonded.gpu((1, 7, 0))  # A second one beside the last bond.
    plain.nic("mlx5_0", 100, roce=True)
    places = [{"host": str(bonded.root), "gpu": bonded.gpu_addresses[i].upper()} for i in (7, 8)]
    places.append({"host": str(plain.root)})

    def job(*own, **common):
        own = own or [{}] * 3
        return [{"settings": {}} | x | common | y for x, y in zip(places, own, strict=True)]

    def settings(*each):
        return job(*({"settings": own} for own in each))

    off = {"udp_source_ports": "off", "lag_affinity": False}
    hosts_map = [{"maps": [0, 1]}, {"maps": [0, 1]}, {}]
    rack = {"fabric": "rack/1", "maps": [0, 1, 2]}

    def both(tree, *own, **common):
        """Two hosts with the same tree."""
        names = [{"boot_id": name} | maps for name, maps in zip("aab", hosts_map, strict=True)]
        own = [x | y for x, y in zip(names, own or [{}] * 3, strict=True)]
        return job(*own, host=str(tree.root), **common)

    site = {"NVSHMEM_IB_ENABLE_IBGDA": "1", "NVSHMEM_REMOTE_TRANSPORT": "ibrc"}
    for_nccl = {"NCCL_IB_TC": "106", "NCCL_IB_HCA": "^mlx5_bond_3", "NCCL_SOCKET_IFNAME": "eth"}
    one_host = {"host": str(bonded.root), "namespace": 0, "maps": [0, 1, 2]}
    rounds = {
        "one_host": job(host=str(bonded.root), namespace=0, without_mlx5=True),
        # A real libmlx5 would be loaded here, and then be sent the commands meant for the mock.
        **({} if HAS_MLX5 else {"no_mlx5": job(without_mlx5=True)}),
        "unhooked_failure": job(settings=off, starts_ibgda=False),
        "unhooked": job(settings=off),
        "defaults": job(),
        "hooked_failure": job(starts_ibgda=False),
        "half_connected": job(reaches=["192.0.2.98"]),
        "infiniband": both(infiniband, port=0),
        "roce_v1": job(port=0),
        "refused_pins": job(settings={"lag_affinity": True}, refuse=(STAY_READY, 0)),
        "own_settings": settings({"nic": "bond0", "traffic_class": 106}, {"nic": "bond1"}, {}),
        "other_qps": settings({}, {}, {"qps_per_peer": 4}),
        "unknown_nic": settings({}, {"nic": "mlx5_9"}, {}),
        "two_domains": job(*hosts_map),
        "fabric": job(**rack, later={"ranks_per_nvlink_domain": 2}),
        "no_fabric": job(maps=[0, 1, 2]),
        "by_host": job(**rack, settings={"nvlink_domain": "host"}),
        "broken_fabric": job({}, {}, {"lost_by_mapping": [1], "lost_by_network": [1]}, **rack),
        "dead_nic": job(hosts_map[0] | {"lost_by_network": [2]}, *hosts_map[1:]),
        "too_large": job(*hosts_map, settings={"ranks_per_nvlink_domain": 3}),
        "too_large_for_a_broken_fabric": job(
            {}, {}, {"lost_by_mapping": [1]}, **rack, settings={"ranks_per_nvlink_domain": 3}
        ),
        "by_host_too_late": job(**rack, later={"nvlink_domain": "host"}),
        "old_build": job(built_with="3.4.5"),
        "old_build_by_proxy": job(built_with="3.4.5", settings={"ibgda": False}),
        "other_nvshmem": job({}, {"nvshmem": "3.y"}, {}),
        "no_nics": both(bare, environment=site, later={"ranks_per_nvlink_domain": 1}),
        "one_lacks_verbs": job(*hosts_map[:2], {"system": {"libibverbs": False}}),
        "nic_none": job(*hosts_map[:2], {"settings": {"nic": "None"}}),
        "uneven": job(*hosts_map, minds_hosts=True),
        "rails": job(hosts_map[0], hosts_map[1] | {"lacks_route": True}, {}),
        "rails_overruled": job({"lacks_route": True, "settings": {"nic": "bond3"}}, {}, {}),
        "efa": both(efa),
        "efa_without_libfabric": both(efa, system={"libfabric": False}),
        "nccl": job(*hosts_map, environment=for_nccl),
        "one_fabric": job(**rack, environment=site),
        "no_imex": job(*hosts_map, fabric="rack/1", export_error="cuMemCreate gave NOT_PERMITTED"),
        "no_import": job(*hosts_map[:2], {"import_error": "it gave NOT_READY"}, fabric="rack/1"),
        "containers": job({"hostname": "pod0"}, {"hostname": "pod1"}, {}, minds_hosts=True),
        "failed_start": job({"start": "hangs"}, {"start": "fails"}, {}),
        "stalled_start": job(start="hangs", settings={"timeout_s": 3}),
        "little_memory": job(
            **one_host,
            uuid=0,
            free_mib=1536,
            first_try={"workspace_bytes": "481MiB"},
            restarts=True,
        ),
    }
    logs = tmp_path_factory.mktemp("logs")
    command = [sys.executable, "-m", "tests.programs.two_hosts", str(mock_mlx5)]
    command.append(json.dumps(list(rounds.values())))
    statuses = launch.run(command, 3, num_gpus=0, log_directory=logs, timeout_s=120)
    texts = [(logs / f"{rank}.log").read_text() for rank in range(3)]
    assert statuses == [0, 0, 0], texts
    results = [json.loads(re.search("results: (.*)", text)[1]) for text in texts]
    return dict(zip(rounds, zip(*results, strict=True), strict=True))


def variable(processes, name):
    return [process["variables"].get(f"NVSHMEM_{name}") for process in processes]


def warns(process, words):
    return any(re.search(words, warning) for warning in process["warnings"])


def test_by_default_each_process_gets_its_nic_and_each_qp_its_port(seen):
    processes = seen["defaults"]
    assert variable(processes, "HCA_LIST") == ["mlx5_bond_3:1", "mlx5_bond_3:1", "mlx5_0:1"]
    assert variable(processes, "IB_GID_INDEX") == ["3"] * 3
    assert variable(processes, "REMOTE_TRANSPORT") == [None] * 3
    # Alone, the last would have taken 2.
    assert variable(processes, "IBGDA_NUM_RC_PER_PE") == ["8"] * 3
    for process, first, gbs in zip(
        processes, [0xC000, 0xC400, 0xC000], [25, 25, 12.5], strict=True
    ):
        assert sorted(process["ports"]) == sorted([*range(first, first + 8)] * 2)
        status = process["status"]
        assert (status["hooked_qps"]["rewritten"], status["ibgda_started"]) == (16, True)
        assert (status["rdma_gbs"], process["warnings"]) == (gbs, [])


def test_rdma_settings_cannot_change_once_nvshmem_has_read_them(seen):
    assert "service_level was auto when NVSHMEM started" in seen["defaults"][0]["change"]


def test_on_infiniband_the_hook_only_counts(seen):
    process = seen["infiniband"][0]
    assert (set(process["ports"]), process["warnings"]) == ({0}, [])
    assert process["status"]["hooked_qps"]["ready"] == len(process["ports"])


def test_off_installs_no_hook(seen):
    process = seen["unhooked"][2]
    assert (process["ports"], process["warnings"]) == ([0xC000] * 16, [])
    assert (process["status"]["hooked_qps"], process["status"]["ibgda_started"]) == (None, True)


@pytest.mark.skipif(HAS_MLX5, reason="needs a host without libmlx5")
def test_a_hook_that_cannot_be_installed_is_a_warning(seen):
    for process in seen["no_mlx5"]:
        assert warns(process, "QP hook could not be installed .*libmlx5.so.1")
        assert process["status"]["hooked_qps"] is None


@pytest.mark.parametrize("name", ["unhooked_failure", "hooked_failure", "half_connected"])
def test_it_says_when_ibgda_did_not_start(seen, name):
    for process in seen[name]:
        assert warns(process, "IBGDA did not start")
        assert not process["status"]["ibgda_started"]


def test_it_says_when_the_hook_changed_nothing(seen):
    assert warns(seen["roce_v1"][0], "None of the 16 QPs got a UDP source port")
    assert warns(seen["refused_pins"][0], "pinned 0 QPs, and the NIC refused 16")
    assert warns(seen["refused_pins"][2], "lag_affinity has no effect")


def test_processes_may_have_settings_of_their_own(seen):
    processes = seen["own_settings"]
    assert variable(processes, "HCA_LIST") == ["mlx5_bond_0:1", "mlx5_bond_1:1", "mlx5_0:1"]
    assert variable(processes, "IB_TRAFFIC_CLASS") == ["106", None, None]
    assert [process["status"]["rdma_gbs"] for process in processes] == [50, 50, 12.5]


def test_a_bad_setting_stops_every_process_before_nvshmem_starts(seen):
    for process in seen["other_qps"]:
        assert re.search("qps_per_peer is .* on process 2|is 4 on process 2", process["error"])
        assert "variables" not in process
    for process in seen["unknown_nic"]:
        assert re.search("failed on process 1: nic .*names 'mlx5_9'", process["error"])
        assert "variables" not in process


def test_one_host_uses_no_nic(seen):
    processes = seen["one_host"]
    assert variable(processes, "REMOTE_TRANSPORT") == ["none"] * 3
    assert variable(processes, "DISABLE_LOCAL_ONLY_PROXY") == ["1"] * 3
    assert variable(processes, "HCA_LIST") == [None] * 3
    assert variable(processes, "DISABLE_MNNVL") == ["1"] * 3
    assert variable(processes, "BOOTSTRAP_UID_SOCK_IFNAME") == ["lo"] * 3
    assert [process["pe"] for process in processes] == [[0, pe, 3] for pe in range(3)]
    for process in processes:
        assert (process["status"], process["warnings"], "change" in process) == (None, [], False)


def agreed(processes, key):
    assert all(process[key] == processes[0][key] for process in processes)
    return processes[0][key]


def test_each_host_is_a_domain_and_the_network_is_tried(seen):
    processes = seen["two_domains"]
    assert (agreed(processes, "domains"), agreed(processes, "obstacle")) == ([[0, 1], [2]], "")
    assert [process["greeted_by_network"] for process in processes] == [[2], [2], [0, 1]]
    assert agreed(processes, "is_attached")
    assert agreed(processes, "sms") == 10  # For the 25 GB/s of half a bond.


def test_a_fabric_joins_hosts_and_can_be_cut_later(seen):
    assert agreed(seen["fabric"], "domains") == [[0, 1, 2]]
    assert agreed(seen["fabric"], "later_domains") == [[0, 1], [2]]
    assert all(warns(process, "ranks_per_nvlink_domain .* is 2, but") for process in seen["fabric"])


def test_a_mapping_that_nvml_does_not_vouch_for_is_never_touched(seen):
    assert [process["greeted_by_mapping"] for process in seen["no_fabric"]] == [[0, 1], [0, 1], [2]]
    assert agreed(seen["no_fabric"], "domains") == [[0, 1], [2]]


def test_host_also_keeps_nvshmem_off_the_fabric(seen):
    assert agreed(seen["by_host"], "domains") == [[0, 1], [2]]
    assert variable(seen["by_host"], "DISABLE_MNNVL") == ["1"] * 3
    assert variable(seen["fabric"], "DISABLE_MNNVL") == [None] * 3
    assert re.search(
        "nvlink_domain was auto.*new process", agreed(seen["by_host_too_late"], "error")
    )


def test_one_lost_flag_splits_the_fabric_for_everyone(seen):
    processes = seen["broken_fabric"]
    assert agreed(processes, "domains") == [[0, 1], [2]]
    assert all(warns(process, "processes 1 and 2 .* do not arrive") for process in processes)
    assert re.search("process 1 do not reach process 2.*=host", agreed(processes, "obstacle"))


def test_a_network_that_loses_signals_is_not_used(seen):
    assert re.search(
        "process 2 do not reach process 0.*doctor", agreed(seen["dead_nic"], "obstacle")
    )


def test_a_declared_domain_beyond_reach_is_an_error_that_frees_the_workspace(seen):
    error = agreed(seen["too_large"], "error")
    assert re.search("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN. is 3, but no GPU reaches", error)
    assert agreed(seen["too_large"], "is_disconnected")
    assert "do not arrive" in agreed(seen["too_large_for_a_broken_fabric"], "error")


def test_ibgda_is_refused_across_nvshmems_change_of_qp_layout(seen):
    is_newer = nvshmem.load().version >= (3, 5)
    assert ("built with NVSHMEM 3.4.5" in agreed(seen["old_build"], "obstacle")) == is_newer
    assert ("greeted_by_network" in seen["old_build"][0]) != is_newer
    assert agreed(seen["old_build_by_proxy"], "obstacle") == ""


def test_another_nvshmem_is_named(seen):
    assert "is 3.x on process 0 but 3.y on process 1" in agreed(seen["other_nvshmem"], "error")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no_nics", "process 0 cannot use the network: This host has no active RDMA NIC"),
        ("one_lacks_verbs", "process 2 .* libibverbs.so.1 could not be loaded. Install rdma-core$"),
        ("nic_none", "process 2 .* nic is none"),
        ("uneven", "has 2 processes and .* has 1, .* same number on every host$"),
        ("rails", "process 1 .* cannot reach mlx5_0:1 of process 2: bond3 has no route"),
        ("efa_without_libfabric", "libfabric.so.1 could not be loaded.*EFA installer"),
    ],
)
def test_without_a_transport_each_host_is_a_world_that_keeps_the_kernels(seen, name, words):
    processes = seen[name]
    assert [process["world"] for process in processes] == [[0, 1], [0, 1], [2]]
    # Whose id each was given, its PE, and the size of its world.
    assert [process["pe"] for process in processes] == [[0, 0, 2], [0, 1, 2], [2, 0, 1]]
    assert variable(processes, "REMOTE_TRANSPORT") == ["none"] * 3
    assert variable(processes, "IB_ENABLE_IBGDA") == ["0"] * 3
    assert agreed(processes, "domains") == [[0, 1], [2]]
    assert re.search(words, agreed(processes, "obstacle"))
    for process in processes:
        assert (process["status"], "is_attached" in process) == (None, False)


def test_separate_worlds_never_use_nvshmems_puts_even_for_smaller_domains(seen):
    assert agreed(seen["no_nics"], "later_domains") == [[0], [1], [2]]
    assert agreed(seen["no_nics"], "later_obstacle") == agreed(seen["no_nics"], "obstacle")


def test_naming_a_nic_makes_a_missing_route_a_warning(seen):
    assert agreed(seen["rails_overruled"], "world") == [0, 1, 2]
    assert warns(seen["rails_overruled"][0], "bond3 has no route")


def test_efa_goes_through_libfabric(seen):
    processes = seen["efa"]
    assert variable(processes, "REMOTE_TRANSPORT") == ["libfabric"] * 3
    assert variable(processes, "LIBFABRIC_PROVIDER") == ["efa"] * 3
    assert (agreed(processes, "world"), agreed(processes, "obstacle")) == ([0, 1, 2], "")


def test_nccls_settings_are_followed(seen):
    processes = seen["nccl"]
    assert variable(processes, "IB_TRAFFIC_CLASS") == ["106"] * 3
    assert variable(processes, "HCA_LIST") == ["mlx5_bond_2:1", "mlx5_bond_2:1", "mlx5_0:1"]
    assert variable(processes, "BOOTSTRAP_UID_SOCK_IFNAME") == ["eth"] * 3
    assert "traffic_class is 106, as NCCL_IB_TC sets it." in processes[0]["status"]["notes"]
    assert agreed(processes, "warnings") == []


def test_nvshmem_finds_its_peers_the_way_that_jax_did(seen):
    expected = ["=to_192.0.2.1", "=to_192.0.2.0", "=to_192.0.2.0"]
    assert variable(seen["defaults"], "BOOTSTRAP_UID_SOCK_IFNAME") == expected
    assert variable(seen["no_nics"], "BOOTSTRAP_UID_SOCK_IFNAME") == [*expected[:2], "lo"]


def test_one_fabric_is_tried_first_and_then_needs_no_nic(seen):
    processes = seen["one_fabric"]
    assert [process["imported"] for process in processes] == [[2], [2], [1]]
    assert variable(processes, "REMOTE_TRANSPORT") == ["none"] * 3
    assert variable(processes, "IB_ENABLE_IBGDA") == ["0"] * 3
    assert (agreed(processes, "domains"), agreed(processes, "warnings")) == ([[0, 1, 2]], [])
    assert not agreed(processes, "holds_fabric_memory")


@pytest.mark.parametrize(
    ("name", "words"), [("no_imex", "NOT_PERMITTED"), ("no_import", "process 2: it gave NOT_READY")]
)
def test_a_fabric_that_shares_no_memory_gives_way_to_the_nics(seen, name, words):
    processes = seen[name]
    assert variable(processes, "DISABLE_MNNVL") == ["1"] * 3
    assert (agreed(processes, "domains"), agreed(processes, "obstacle")) == ([[0, 1], [2]], "")
    assert all(warns(process, f"{words}.*nvidia-imex") for process in processes)
    assert not agreed(processes, "holds_fabric_memory")


def test_a_container_for_each_gpu_is_named_and_uses_the_nics(seen):
    assert all(warns(process, "pod0 and pod1 are containers") for process in seen["containers"])
    assert agreed(seen["containers"], "obstacle") == ""


def test_a_failed_start_is_a_fallback_that_waits_for_no_timeout(seen):
    processes = seen["failed_start"]
    assert re.search(
        "on process 1: .*did not start.*JAX_EP_NIC=none", agreed(processes, "fallback")
    )
    assert max(process["seconds"] for process in processes) < 30
    assert agreed(processes, "status") is None


def test_a_start_that_only_stalls_is_an_error(seen):
    assert "process 2: NVSHMEM did not return within" in agreed(seen["stalled_start"], "error")


def test_too_little_memory_is_an_error_after_which_less_can_be_asked_for(seen):
    processes = seen["little_memory"]
    words = r"1536 MiB free .* 3 process\(es\) need 1539 MiB.*workspace_bytes"
    assert re.search(words, agreed(processes, "first_error"))
    assert not agreed(processes, "had_started")
    assert agreed(processes, "domains") == [[0, 1, 2]]
    assert agreed(processes, "has_restarted")  # From the heap, with nothing else free.
