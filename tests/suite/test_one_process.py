"""One process that drives several GPUs. It needs such a job, or `--host-kernels`."""

import concurrent.futures
import functools
import re

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh

import jax_ep
from jax_ep.backends import selection
from jax_ep.runtime import session
from jax_ep.runtime.peer_access import PeerAccess
from tests import host_kernels
from tests.harness import Ranks, assert_close, check_all_passes, draw_ids

WORKSPACE_BYTES = 1 << 20


@pytest.fixture
def gpus(monkeypatch):
    """Five pretended GPUs whose ordinals have gaps and no order, or the real ones."""
    make_transport = session.choose_transport
    if host_kernels.is_installed():
        make_transport = functools.partial(host_kernels.HostGpus, [5, 2, 7, 0, 3])
    transport = make_transport()
    if not isinstance(transport, PeerAccess) or len(transport.gpus) < 4:
        pytest.skip("needs one process with four GPUs")
    monkeypatch.setenv("JAX_EP_WORKSPACE_BYTES", str(WORKSPACE_BYTES))
    monkeypatch.delenv("JAX_EP_RANKS_PER_NVLINK_DOMAIN", raising=False)
    jax_ep.shutdown()
    selection._warn_once.cache_clear()
    with session.using(make_transport):
        yield transport.gpus
        jax_ep.shutdown()
    if host_kernels.is_installed():
        host_kernels.spoil_devices()
    monkeypatch.undo()
    jax_ep.initialize()


@pytest.fixture
def pretended(gpus):
    if not host_kernels.is_installed():
        pytest.skip("needs pretended GPUs")


def on(gpus, groups, backend="auto"):
    return Ranks(backend, Mesh(np.array(gpus)[np.array(groups)], ("data", "ep")))


def lower(ranks, wrap=lambda plan: plan):
    """Returns a program in which each rank sends a token to each, and its argument."""
    ids = ranks.place(np.tile(np.arange(ranks.size, dtype=np.int32), (ranks.size, 1, 1)))
    count = ranks.shard(wrap(lambda ids: ranks.plan(ids, ranks.size).expert_counts))
    return jax.jit(count).lower(ids), ids


def uses_kernels(ranks):
    return "@jax_ep_plan_uncaptured" in lower(ranks)[0].as_text()


def count_workspaces(num_bytes=WORKSPACE_BYTES):
    return host_kernels.count_allocations(num_bytes)


def assert_falls_back(gpus, groups, reason):
    with pytest.warns(jax_ep.FallbackWarning, match=reason):
        assert not uses_kernels(on(gpus, groups))
    with pytest.raises(RuntimeError, match=f'backend="cuda" cannot .*{reason}'):
        lower(on(gpus, groups, "cuda"))


def test_it_needs_no_set_up_and_any_groups_share_the_workspaces(gpus):
    ranks = on(gpus, [[3, 0], [1, 2]], "cuda")
    ids = draw_ids(np.random.default_rng(0), ranks, 20, 3, 4)
    check_all_passes(ranks, ids, 4, hidden=24, capacity=50, alignment=2)
    # Two groups, each of which planned twice.
    wanted = 4 * np.bincount(ids[ids >= 0], minlength=4)
    stats = jax_ep.stats(reset=True)
    assert (stats.expert_tokens.tolist(), stats.wait_s.shape) == (wanted.tolist(), (len(gpus),))

    program, ids = lower(on(gpus, [[2, 3, 0]]))
    assert_close(program.compile()(ids), np.full((3, 1), 3))
    assert jax_ep.stats().expert_tokens.tolist() == [3, 3, 3, 0]
    assert jax_ep.nvlink_domains() == (tuple(range(len(gpus))),)
    jax_ep.check()


@pytest.mark.usefixtures("pretended")
def test_workspaces_exist_only_from_the_first_exchange_until_shutdown(gpus):
    jax_ep.initialize()
    lower(on(gpus, [[0], [1]], "cuda"))
    lower(on(gpus, [[0, 1]], "xla"))
    assert jax_ep.nvlink_domains() == ((0, 1, 2, 3, 4),)
    assert (jax_ep.stats().is_recorded, jax_ep.stats().late_s.shape) == (False, (5,))
    assert count_workspaces() == 0

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda group: uses_kernels(on(gpus, [group])), [[0, 1], [1, 3]]))
    assert count_workspaces() == 5
    assert session.current().transport.devices_in_use == {gpus[0], gpus[1], gpus[3]}
    jax_ep.shutdown()
    assert count_workspaces() == 0


@pytest.mark.usefixtures("pretended")
def test_initialize_changes_the_settings_and_the_workspaces(gpus):
    assert "num_sms = 3 " in lower(on(gpus, [[0, 1]]))[0].as_text()
    jax_ep.initialize(jax_ep.Config(num_sms=2, workspace_bytes="2MiB"))
    assert "num_sms = 2 " in lower(on(gpus, [[0, 1]]))[0].as_text()
    assert (count_workspaces(), count_workspaces(2 << 20)) == (0, 5)


def test_a_program_that_outlived_shutdown_is_refused(gpus):
    program, ids = lower(on(gpus, [[1, 0]]))
    compiled = program.compile()
    jax_ep.shutdown()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"compiled before jax_ep.shutdown\(\)"):
        jax.block_until_ready(compiled(ids))


@pytest.mark.parametrize("is_mismatch", [False, True])
def test_a_failure_names_the_gpu_and_lasts_until_shutdown(gpus, monkeypatch, is_mismatch):
    def differently(count):
        other = (lambda ids: count(ids[:, :1])) if is_mismatch else (lambda ids: ids[0, :1])
        return lambda ids: lax.cond(lax.axis_index("ep") == 0, count, other, ids)

    if host_kernels.is_installed():  # XLA's own collectives would wait for the missing rank.
        host_kernels.leave_calls_unordered(monkeypatch.setattr)
    jax_ep.initialize(jax_ep.Config(timeout_s=60 if is_mismatch else 0.2))
    ranks = on(gpus, [[1, 3]])
    program, ids = lower(ranks, differently)
    words = re.escape("rank 0 (GPU 1)") + ".*" + re.escape("rank 1 (GPU 3)")
    if is_mismatch:
        assert not np.asarray(program.compile()(ids)).any()
    else:
        with pytest.raises(jax.errors.JaxRuntimeError, match=words):
            jax.block_until_ready(program.compile()(ids))
    with pytest.raises(jax_ep.CommunicationError, match=words) as error:
        jax_ep.check()
    assert "process" not in str(error.value)

    jax_ep.shutdown()
    program, ids = lower(ranks)
    assert_close(program.compile()(ids), np.full((2, 1), 2))


@pytest.mark.usefixtures("pretended")
def test_gpus_without_peer_access(gpus):
    host_kernels.spoil_devices(isolated=gpus[2])
    assert_falls_back(gpus, [[0, 1], [3, 2]], "GPUs 2 and 3 of an expert group have no peer access")
    assert count_workspaces() == 0
    assert uses_kernels(on(gpus, [[0, 1], [3, 4]]))
    assert jax_ep.nvlink_domains() == ((0, 1, 3, 4), (2,))


@pytest.mark.usefixtures("pretended")
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("full", "on GPU 2, there is no room .* workspace_bytes"), ("mute", "0 and 2 .* not arrive")],
)
def test_a_faulty_gpu_matters_only_to_its_own_groups(gpus, monkeypatch, fault, reason):
    monkeypatch.setattr(PeerAccess, "listen_s", 0.01)
    host_kernels.spoil_devices(**{fault: gpus[2]})
    assert_falls_back(gpus, [[2, 0]], reason)
    program, ids = lower(on(gpus, [[4, 0]], "cuda"))
    assert_close(program.compile()(ids), np.full((2, 1), 2))
    assert jax_ep.nvlink_domains() == ((0, 1, 3, 4), (2,))


def test_forced_domains_have_no_network_between_them(gpus):
    jax_ep.initialize(jax_ep.Config(ranks_per_nvlink_domain=2))
    assert jax_ep.nvlink_domains()[:2] == ((0, 1), (2, 3))
    assert_falls_back(gpus, [[1, 2]], "is 2, which splits an expert group, .* no network")
    assert uses_kernels(on(gpus, [[1, 0], [2, 3]]))
    jax_ep.initialize(jax_ep.Config(ranks_per_nvlink_domain=72))
    assert uses_kernels(on(gpus, [[1, 2]]))
