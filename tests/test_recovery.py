"""`on_failure="continue"`: real processes that die or come late, and how survivors decide."""

import os
import signal

import jax
import jax.numpy as jnp
import pytest

import jax_ep
from jax_ep.runtime.recovery import Decision, Post, decide
from tests import host_kernels
from tests.test_jobs import NUM_GPUS, forced, job  # noqa: F401
from tests.test_lowering import layer, lower, two_processes  # noqa: F401


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return None if NUM_GPUS else host_kernels.build(tmp_path_factory.mktemp("library"))


@pytest.fixture
def survivors(job, library, tmp_path):  # noqa: F811
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        pytest.skip("killing one MPS client can take down the others")

    def run(scenario, domain_size=None):
        paths = [library, str(tmp_path / "workspaces")] if library else []
        options = {"environment": forced(domain_size), "timeout_s": 300, "grace_s": 120}
        return job(4, "tests.programs.survivors", scenario, *paths, **options)

    return run


@pytest.mark.parametrize(("scenario", "domain_size"), [("late", None), ("just_late", 2)])
@pytest.mark.full
def test_survivors_go_on_after_a_killed_rank_and_then_a_late_one(survivors, scenario, domain_size):
    statuses, logs = survivors(scenario, domain_size)
    assert "survived" in logs[0] and "survived" in logs[3]
    assert "the others have gone on without this process" in logs[1].split("told:")[1]
    assert statuses == [0, 0, -signal.SIGKILL, 0]


@pytest.mark.full
def test_no_wait_after_a_loss_is_endless_or_in_vain(survivors):
    statuses, logs = survivors("stop")
    assert ["survived" in log for log in logs] == [True, True, False, True]
    assert statuses == [0, 0, -signal.SIGKILL, 0]


@pytest.mark.full
def test_the_example_is_whole_again(survivors):
    statuses, logs = survivors("example")
    assert "step 3: lost process [3]" in logs[0] and "3 of 4 ranks left" in logs[0]
    assert statuses == [0] * 4


def post(program=7, failure="timeout", is_final=False, blamed=(), overdue=()):
    return Post(program, failure, is_final, list(blamed), list(overdue))


@pytest.mark.parametrize(
    ("posts", "in_time", "when_time_is_up"),
    [
        pytest.param(
            {0: post(blamed=[2]), 1: post(9, failure="")},
            Decision([2], 9, "timeout"),
            Decision([2], 9, "timeout"),
            id="one survivor is ahead, and has seen no failure",
        ),
        pytest.param(
            {0: post(blamed=[2])},
            None,
            Decision([1, 2], 7, "timeout"),
            id="a second rank dies during the agreement",
        ),
        pytest.param(
            {0: post(blamed=[2]), 1: post(blamed=[2, 5]), 2: post(99, "too late")},
            Decision([2], 7, "timeout"),
            Decision([2], 7, "timeout"),
            id="the blamed rank answers, and another is in no group of ours",
        ),
        pytest.param(
            {0: post(overdue=[1]), 1: post(overdue=[2]), 2: post(3, "too late")},
            Decision([2], 7, "timeout"),
            Decision([2], 7, "timeout"),
            id="nobody is blamed, and one rank was stuck behind the late one",
        ),
        pytest.param(
            {0: post(overdue=[1]), 1: post(overdue=[0]), 2: post(overdue=[0])},
            Decision([], 7, "timeout"),
            Decision([], 7, "timeout"),
            id="all waited for each other",
        ),
        pytest.param(
            {0: post(blamed=[1]), 1: post(failure="other shapes", is_final=True)},
            Decision([], 0, "other shapes"),
            Decision([], 0, "other shapes"),
            id="a mismatch is no loss",
        ),
    ],
)
def test_the_decision(posts, in_time, when_time_is_up):
    assert decide({0, 1, 2}, posts, is_time_up=False) == in_time
    assert decide({0, 1, 2}, posts, is_time_up=True) == when_time_is_up


def test_by_default_every_process_is_live():
    live = jax_ep.live_ranks()
    assert live.dtype == bool and live.tolist() == [True] * jax.process_count()


def test_what_cannot_go_with_it_is_refused(two_processes):  # noqa: F811
    two_processes(on_failure=" Continue ", workspace_bytes="400KiB")
    with pytest.raises(ValueError, match="must be 4 times what it needs"):
        lower(layer, 2, hidden=8192)

    def lend(ids, x, weights):
        where = {"num_experts": 8, "axis_name": "ep", "spare_experts": 1}
        return jax_ep.moe(x, ids, weights, lambda _, rows, __: jnp.sin(rows), (), **where)

    with pytest.raises(ValueError, match="spare_experts cannot be used with on_failure"):
        lower(lend, 2)
