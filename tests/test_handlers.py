"""The cuda backend from JAX down to the protocol, without a GPU. See host_kernels.py."""

import os
import re
import subprocess
import sys

import pytest

from tests import host_kernels

# These repeat the same calls many times in search of races, as test_protocol.py does better.
REPETITIVE = "ten_thousand_steps or alternating_shapes or every_run"
# These vary what matters to the code that moves rows on a GPU.
REPETITIVE += " or any_routing or any_hidden_size"


def count_passes_on_host_threads(*options):
    command = [sys.executable, "-m", "pytest", "tests/suite", "--host-kernels", "-x", "-q"]
    command += ["-p", "no:cacheprovider", "--full", *options]
    environment = os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return int(re.search(r"(\d+) passed", result.stdout)[1])


@pytest.mark.full
def test_the_suite_on_host_threads():
    assert count_passes_on_host_threads("-k", f"not ({REPETITIVE})") >= 100


@pytest.mark.full
def test_what_domains_change_also_passes_in_two_of_them():
    """As on a cluster, where `selftest` runs the whole suite across nodes."""
    chosen = "test_balance or test_one_process or a_tokens_bits"
    assert count_passes_on_host_threads("-k", chosen, "--ranks-per-domain=4") >= 20


@pytest.mark.full
def test_the_native_program_for_one_process_on_pretended_gpus(tmp_path):
    program = tmp_path / "one_process_test"
    host_kernels.compile_with("tests/native/one_process_test.cc", "-o", program)
    result = subprocess.run([program], capture_output=True, text=True, timeout=200)
    assert result.stdout.endswith("\npassed\n"), result.stdout + result.stderr
