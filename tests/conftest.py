"""Sets up JAX: alone with 8 CPU devices or its GPUs, or as one process of a launched job."""

import os
import warnings

import hypothesis
import jax
import pytest

import jax_ep
from jax_ep import launch
from jax_ep.runtime import jax_version, session
from tests import host_kernels

# Child processes share this one's GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Every process of a job must draw the same examples.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# The tests that LLVM optimises on CPU too, because it could change how they round.
OPTIMIZED = {
    "test_any_bit_pattern",
    "test_zeros_infinities_and_ties",
    "test_sums_are_taken_in_float32",
    "test_a_nan_token_harms_no_other",
    "test_every_run_gives_the_same_bits",
    "test_a_rows_bits_depend_on_no_other_row",
}

# Like all of suite/test_domains.py, these split a group between NVLink domains.
ACROSS_DOMAINS = {
    "test_rows_and_experts_stay_in_their_domain",
    "test_a_further_round_sends_only_its_own_tokens",
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests and the download too")
    parser.addoption("--backend", choices=["cuda", "xla"], help="test this backend alone")
    parser.addoption(
        "--host-kernels", action="store_true", help="test the cuda backend on host threads"
    )
    parser.addoption(
        "--one-process", action="store_true", help="with --host-kernels, as one process's GPUs"
    )
    parser.addoption("--ranks-per-domain", help="force NVLink domains of this size")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    if config.getoption("host_kernels"):
        is_one = config.getoption("one_process")
        host_kernels.install(host_kernels.HostGpus if is_one else host_kernels.HostProcesses)
        config.option.backend = "cuda"
    if size := config.getoption("ranks_per_domain"):
        os.environ["JAX_EP_RANKS_PER_NVLINK_DOMAIN"] = size
        config.addinivalue_line("filterwarnings", "ignore:jax_ep. ranks_per_nvlink_domain")
        warnings.filterwarnings("ignore", "jax_ep. ranks_per_nvlink_domain")
    if not (jax.distributed.is_initialized() or launch.join()):
        jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_default_matmul_precision", "highest")
    with warnings.catch_warnings():
        # It comes once, so no test sees it. They are how we learn whether a newer jax works.
        warnings.filterwarnings("default", jax_version.UNTESTED)
        jax_ep.initialize()


def pytest_collection_modifyitems(config, items):
    """Without --full, a test of the suite runs only its first case on each backend."""
    if config.getoption("full"):
        return
    sampled = set()
    for item in items:
        is_sampled = item.path.match("suite/*.py") and hasattr(item, "callspec")
        kind = (item.function, item.callspec.params.get("backend")) if is_sampled else item
        if item.get_closest_marker("full") or kind in sampled:
            item.add_marker(pytest.mark.skip(reason="needs --full"))
        sampled.add(kind)


def pytest_runtest_setup(item):
    needs_network = item.path.match("suite/test_domains.py") or item.originalname in ACROSS_DOMAINS
    if needs_network and session.current().transport.connects_on_demand:
        pytest.skip("one process has no network between its GPUs")
    if item.originalname == "test_a_token_crosses_once_for_each_target":
        processes = [process for domain in jax_ep.nvlink_domains() or () for process in domain]
        if processes != sorted(processes):
            pytest.skip("needs each NVLink domain's ranks to be consecutive")
    if jax.default_backend() == "cpu":
        # Compiling is most of a test's time, and LLVM's optimisations are 40% of that.
        jax.config.update("jax_disable_most_optimizations", item.originalname not in OPTIMIZED)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        is_supported = 1 in (jax.local_device_count(), jax.process_count())
        has_kernels = jax.default_backend() == "gpu" and is_supported
        chosen = metafunc.config.getoption("backend")
        metafunc.parametrize("backend", [chosen] if chosen else ["xla"] + ["cuda"] * has_kernels)


@pytest.fixture
def configure():
    """Changes the settings for one test."""

    def change(**settings):
        try:
            jax_ep.initialize(jax_ep.Config(**settings))
        except ValueError as error:
            # A cluster's own domains may be smaller than those that a test asks for.
            if "no GPU reaches so many" in str(error):
                pytest.skip("needs larger NVLink domains")
            raise

    yield change
    jax_ep.initialize(jax_ep.Config())
