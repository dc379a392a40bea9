"""The programs that are emitted for a GPU, and the choice of backend. None is run here."""

import contextlib
import re
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep.backends import selection
from jax_ep.backends.interface import Layout, group_devices
from jax_ep.network.domains import Reach
from jax_ep.runtime import native, session
from jax_ep.runtime.nvshmem_transport import Heap, Nvshmem
from jax_ep.runtime.peer_access import PeerAccess
from jax_ep.runtime.topology import Topology
from jax_ep.runtime.transport import Transport

CPUS = jax.devices("cpu")


def layer(ids, x, weights, *, backend="auto", num_experts=8):
    plan = jax_ep.plan(ids, num_experts=num_experts, axis_name="ep", backend=backend)
    return jax_ep.combine(jnp.sin(jax_ep.dispatch(x, plan)), plan, weights)


def lower(function, num_ranks=1, platform="cuda", top_k=2, hidden=16, mesh=None, **options):
    mesh = mesh or Mesh(np.array(CPUS[:num_ranks]), ("ep",))
    sharded = jax.shard_map(function, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"), **options)
    types = [(top_k, jnp.int32), (hidden, jnp.float32), (top_k, jnp.float32)]
    arguments = [jax.ShapeDtypeStruct((64 * mesh.size, size), dtype) for size, dtype in types]
    return jax.jit(sharded).trace(*arguments).lower(lowering_platforms=(platform,))


def calls(lowered):
    return re.findall(r"custom_call @jax_ep_(\w+)", lowered.as_text())


def training_step(layer):
    return lambda ids, x, weights: jax.vjp(lambda *xs: layer(ids, *xs), x, weights)[1](x)


@pytest.fixture(autouse=True)
def forget_warnings():
    selection._warn_once.cache_clear()
    jax.clear_caches()


class TwoProcesses(Nvshmem):
    """Takes any group for the GPUs of two processes, and notes its devices in `seen`."""

    def __init__(self, topology=None, hosts="aa"):
        super().__init__(Heap(), tuple(map(Reach, hosts)), max_sms=16, network_sms=5)
        self.given, self.seen = topology, []

    def open(self, config):
        self.adopt(self.given)

    def find_endpoints(self, devices):
        self.seen.append(devices)
        return np.int32([[1, 0]])


@pytest.fixture
def two_processes():
    """Starts a session with `TwoProcesses`, and returns that."""

    def connect(domains=((0, 1),), hosts="aa", obstacle="", **settings):
        transport = TwoProcesses(Topology(domains, obstacle), hosts)
        stack.enter_context(session.using(lambda: transport))
        jax_ep.initialize(jax_ep.Config(**settings))
        return transport

    with contextlib.ExitStack() as stack:
        yield connect


def test_a_training_step_is_kernels_alone():
    lowered = lower(training_step(layer))
    assert calls(lowered) == ["plan", "dispatch", "combine_grad", "combine"]
    assert not re.search(r"stablehlo\.\w*(sort|gather|scatter)", lowered.as_text())


def test_overlap_moves_every_call_to_the_communication_stream(two_processes):
    two_processes()
    assert "_xla_stream_annotation" not in lower(training_step(layer), 2).as_text()
    two_processes(overlap=" On ")
    if jax.__version_info__ < (0, 11, 1):
        with pytest.raises(ValueError, match=r"JAX_EP_OVERLAP\) needs jax 0.11.1"):
            lower(training_step(layer), 2)
        return
    for num_ranks in 1, 2:
        text = lower(training_step(layer), num_ranks).as_text()
        assert len(re.findall(r'\bcall @.*_xla_stream_annotation = "collective"', text)) == 4
        sms = [14, 14, 26, 20] if num_ranks == 1 else [14, 14, 16, 16]  # A rank has only 16.
        assert list(map(int, re.findall(r"num_sms = (\d+) ", text))) == sms
        assert len(re.findall(r"custom_call @jax_ep_\w+_uncaptured\(", text)) == 4


def test_a_decode_step_is_two_launches_and_nothing_else():
    def step(ids, x, weights):
        rows, plan = jax_ep.low_latency_dispatch(x, ids, num_experts=8, axis_name="ep", fp8=True)
        return rows, jax_ep.low_latency_combine(rows[1], plan, weights)

    lowered = lower(step)
    assert calls(lowered) == ["low_latency_dispatch", "combine"]
    assert set(re.findall(r"stablehlo\.(\w+)", lowered.as_text())) == {"custom_call"}


@pytest.mark.parametrize(("num_arrays", "num_launches"), [(2, 1), (8, 1), (9, 2)])
def test_a_pytree_travels_in_one_launch(num_arrays, num_launches):
    def send(ids, x, _):
        return jax_ep.dispatch([x] * num_arrays, jax_ep.plan(ids, num_experts=8, axis_name="ep"))

    assert calls(lower(send)) == ["plan"] + ["dispatch"] * num_launches


@pytest.mark.parametrize(("batch", "is_one_row"), [(4, True), (5000, False)])
def test_vmap_widens_rows_only_so_far_as_a_small_workspace_holds(two_processes, batch, is_one_row):
    two_processes(workspace_bytes="1MiB")

    def send(ids, x, _):
        plan = jax_ep.plan(ids, num_experts=8, axis_name="ep")
        return jax.vmap(lambda x: jax_ep.dispatch(x, plan))(jnp.broadcast_to(x, (batch, *x.shape)))

    lowered = lower(send, 2)
    assert calls(lowered) == ["plan", "dispatch"]
    assert ("stablehlo.while" not in lowered.as_text()) == is_one_row


def test_checkpoint_recomputes_and_unused_calls_vanish(two_processes):
    two_processes()

    def twice(ids, x, weights):
        return layer(ids, jax.checkpoint(layer)(ids, x, weights), weights)

    assert calls(lower(training_step(twice), 2)).count("dispatch") == 3
    assert calls(lower(lambda *inputs: (layer(*inputs), inputs[1])[1], 2)) == []


def test_exchanges_have_side_effects_distinct_sites_and_a_share_of_the_gpu(two_processes):
    two_processes(num_sms=100, timeout_s="2s")
    lines = re.findall(r".*@jax_ep_.*", lower(layer, 2).as_text())
    for site, line in enumerate(lines):
        wanted = [
            "has_side_effect = true",
            f"call_site = {site} ",
            "num_sms = 16 ",
            "max_sms = 16 ",
            "= 2000000000 ",
        ]
        assert all(words in line for words in wanted)
    assert len(lines) == 3


def test_a_small_workspace_is_an_error_that_gives_the_size(two_processes):
    two_processes(workspace_bytes="100KiB")
    with pytest.raises(ValueError, match="JAX_EP_WORKSPACE_BYTES") as error:
        lower(layer, 2, hidden=1024)
    needed = int(re.search(r"needs at least (\d+) bytes", str(error.value))[1])
    two_processes(workspace_bytes=needed)
    assert len(calls(lower(layer, 2, hidden=1024))) == 3
    two_processes(workspace_bytes=needed - 1)
    with pytest.raises(ValueError, match="too small"):
        lower(layer, 2, hidden=1024)


@pytest.mark.parametrize(
    ("num_ranks", "num_tokens", "limit"),
    [(8, 128, 14e6), (8, 256, 26e6), (8, 4096, 412e6), (64, 256, 32 << 20), (128, 4096, 480 << 20)],
)
def test_the_workspace_sizes_in_the_docs_suffice_for_one_pass(num_ranks, num_tokens, limit):
    extension = native.extension()
    for operation in extension.Operation:
        shape = extension.Shape(operation, num_ranks, num_tokens, 8, 256 // num_ranks, 2 * 7168)
        with pytest.raises(ValueError, match="needs at least") as error:
            shape.check_workspace(num_ranks, 0)
        assert max(map(int, re.findall(r"\d+", str(error.value)))) <= limit


def test_combine_on_256_ranks_takes_four_passes_in_a_gigabyte():
    extension = native.extension()
    shape = extension.Shape(extension.Operation.combine, 256, 4096, 8, 1, 2 * 7168)
    shape.spread, shape.has_weights = extension.Spread(32, 8, 8), True
    assert [len(shape.describe_passes(sms, 256, 10**9)) for sms in (8, 132)] == [4, 4]


def test_the_devices_are_known_when_some_axes_are_left_to_the_compiler(two_processes):
    seen = two_processes().seen
    mesh = Mesh(np.reshape(CPUS[3::-1], (2, 2)), ("tensor", "ep"))
    assert len(calls(lower(layer, mesh=mesh, axis_names={"ep"}))) == 3
    assert [found.tolist() for found in seen] == [mesh.devices.tolist()] * 3


def test_groups_follow_the_meshs_devices():
    devices = np.array([types.SimpleNamespace(process_index=p) for p in [5, 2, 7, 0, 1, 3, 6, 4]])
    mesh = types.SimpleNamespace(devices=devices.reshape(2, 2, 2), axis_names=("a", "b", "c"))
    layout = Layout(("c", "a"), 4, 4, 0, 1, "cuda")
    endpoints = Transport().find_endpoints(group_devices(mesh, layout))
    assert endpoints.tolist() == [[5, 1, 2, 3], [7, 6, 0, 4]]


def assert_falls_back(reason, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert calls(lower(layer, **options)) == []
        lower(training_step(layer), **options)
    assert [warning.category for warning in caught] == [jax_ep.FallbackWarning]
    assert re.search(reason, str(caught[0].message))
    with pytest.raises(RuntimeError, match=f'backend="cuda" cannot .*{reason}'):
        lower(lambda *inputs: layer(*inputs, backend="cuda"), **options)
    assert calls(lower(lambda *inputs: layer(*inputs, backend="xla"), **options)) == []


def test_several_processes_with_several_gpus_each(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with session.using(Transport):
        assert_falls_back("one process per GPU, .* pass local_device_ids", num_ranks=2)


def test_a_mesh_of_foreign_devices():
    assert_falls_back("not this process's NVIDIA GPUs", num_ranks=2)


def test_one_process_whose_driver_fails():
    def fail(_):
        raise RuntimeError("the driver is too old")

    class Failing(PeerAccess):
        extension = types.SimpleNamespace(survey_gpus=fail)

    with session.using(lambda: Failing(CPUS)):
        assert_falls_back("the driver is too old", num_ranks=2)
        assert jax_ep.nvlink_domains() is None


def test_beyond_the_kernels_limits():
    assert_falls_back("at most 128 experts per token, and this call has 129", top_k=129)


def test_an_abstract_mesh():
    assert_falls_back("mesh is abstract", mesh=AbstractMesh((2,), ("ep",), (AxisType.Auto,)))


def test_a_network_that_does_not_work_matters_only_to_groups_that_span_domains(two_processes):
    two_processes(domains=((0,), (1,)), obstacle="signals are lost")
    assert_falls_back("spans NVLink domains, and signals are lost", num_ranks=2)
    two_processes(obstacle="signals are lost")
    jax.clear_caches()
    assert len(calls(lower(layer, 2))) == 3


@pytest.mark.parametrize(
    ("where", "num_sms", "wanted"),
    [
        ({"domains": ((0,), (1,)), "hosts": "ab"}, None, [16, 5, 16, 5]),
        ({"domains": ((0,), (1,)), "hosts": "ab"}, "all", [16] * 4),
        ({"domains": ((0,), (1,)), "hosts": "ab"}, 9, [9] * 4),
        ({"domains": ((0,), (1,))}, None, [16] * 4),
        ({"hosts": "ab"}, None, [16] * 4),
    ],
)
def test_the_nics_set_the_default_sms_but_not_for_decoding(two_processes, where, num_sms, wanted):
    def step(ids, x, weights):
        rows, plan = jax_ep.low_latency_dispatch(x, ids, num_experts=8, axis_name="ep")
        rows = jax_ep.dispatch(x, plan) + rows
        return jax_ep.low_latency_combine(rows, plan), jax_ep.combine(rows, plan)

    two_processes(num_sms=num_sms, **where)
    text = lower(step, 2).as_text()
    assert list(map(int, re.findall(r"num_sms = (\d+)", text))) == wanted
    assert re.findall(r"is_direct = (\w+)", text) == ["true", "false", "true", "false"]


def test_before_initialize():
    with session.using(TwoProcesses):
        assert_falls_back(r"initialize\(\) has not been called", num_ranks=2)


def test_an_extension_of_another_version(monkeypatch):
    monkeypatch.setattr(native, "__version__", "0.0.0")
    monkeypatch.setattr(native, "extension", native.extension.__wrapped__)
    assert_falls_back("install jax_ep again")


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_other_platforms_need_no_warning(platform):
    assert calls(lower(training_step(layer), 4, platform)) == []
    with pytest.raises(RuntimeError, match=f"for {platform} and not for an NVIDIA GPU"):
        lower(lambda *inputs: layer(*inputs, backend="cuda"), 4, platform)


def test_the_xla_backends_memory_does_not_grow_with_experts():
    def temporary_bytes(num_experts):
        step = training_step(lambda *inputs: layer(*inputs, num_experts=num_experts))
        return lower(step, 4, "cpu", hidden=512).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(1024) < 1.05 * temporary_bytes(4)
