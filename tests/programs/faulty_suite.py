"""Stands for tests/suite in test_selftest.py. Each of these troubles the last rank of a job."""

import os
import signal
import subprocess
import time
import warnings

import jax

from jax_ep.runtime import rendezvous


def is_last():
    return jax.process_index() == jax.process_count() - 1


def meet():
    assert rendezvous.all_gather("a test", 1, 600) == [1] * jax.process_count()


def test_before(pytestconfig):
    assert not pytestconfig.pluginmanager.has_plugin("hypothesispytest")
    meet()


def test_assertion():
    assert not is_last(), "the last rank disagrees"
    meet()


def test_warning():
    warnings.warn("a mere warning", stacklevel=1)


def test_killed():
    if is_last():
        os.kill(os.getpid(), signal.SIGKILL)
    meet()


def test_frozen():
    if is_last():
        os.kill(os.getpid(), signal.SIGSTOP)
    meet()


def test_endless():
    with subprocess.Popen(["sleep", "600"]):
        print("under way", flush=True)
        time.sleep(600)


def test_after():
    meet()
