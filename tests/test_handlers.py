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
# Between them, every operation.
SAMPLE = "two_families or depend_on_its_rank or however_tokens_are_routed or only_its_own_tokens"


@pytest.mark.parametrize(
    ("keywords", "least"),
    [(SAMPLE, 6), pytest.param(f"not ({REPETITIVE})", 100, marks=pytest.mark.full)],
    ids=["sample", "all"],
)
def test_the_suite_on_host_threads(keywords, least):
    command = [sys.executable, "-m", "pytest", "tests/suite", "--host-kernels", "-x", "-q"]
    command += ["-p", "no:cacheprovider", "-k", keywords]
    environment = os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= least


@pytest.mark.full
def test_the_native_program_for_one_process_on_pretended_gpus(tmp_path):
    program = tmp_path / "one_process_test"
    host_kernels.compile_with("tests/native/one_process_test.cc", "-o", program)
    result = subprocess.run([program], capture_output=True, text=True, timeout=200)
    assert result.stdout.endswith("\npassed\n"), result.stdout + result.stderr
