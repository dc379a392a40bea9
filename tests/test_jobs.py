"""Jobs of several processes: on the GPUs if there are any, and otherwise on CPU."""

import os
import pathlib
import re
import signal
import subprocess
import sys

import jax
import pytest

from jax_ep import launch

NUM_GPUS = jax.device_count() if jax.default_backend() == "gpu" else 0
# The kernels cannot raise, so they poison. The xla backend can.
NO_RESULT = "poisoned: True" if NUM_GPUS else "layer: JaxRuntimeError"
needs_gpu = pytest.mark.skipif(NUM_GPUS == 0, reason="needs a GPU")


@pytest.fixture
def job(tmp_path):
    def run(num_processes, *arguments, timeout_s=90, **options):
        statuses = launch.run(
            [sys.executable, "-m", *arguments],
            num_processes,
            num_gpus=NUM_GPUS,
            log_directory=tmp_path,
            timeout_s=timeout_s,
            **options,
        )
        logs = [(tmp_path / f"{rank}.log").read_text() for rank in range(num_processes)]
        print(*logs, sep="\n-----\n")
        return statuses, logs

    return run


def forced(domain_size):
    return {"JAX_EP_RANKS_PER_NVLINK_DOMAIN": str(domain_size or "auto")}


ON_GPU = [(2, None), (3, None), (8, None), (8, 1), (8, 2), (8, 4), (4, 3)]
in_any_domains = pytest.mark.parametrize("domain_size", [None, 1, 2] if NUM_GPUS else [None])


@pytest.mark.parametrize(("num_processes", "domain_size"), ON_GPU if NUM_GPUS else [(2, None)])
@pytest.mark.full
def test_the_suite(tmp_path, num_processes, domain_size):
    command = [sys.executable, "-m", "jax_ep", "selftest", "--only=suite", "--timeout=30min"]
    command += [f"--processes={num_processes}", f"--log-dir={tmp_path}"]
    environment = dict(os.environ)
    if not NUM_GPUS:  # Sweeps, for which the xla backend needs no second process.
        sweeps = "any_hidden_size or any_routing or any_top_k or token_counts or calls_agree_too"
        sweeps += " or test_transformations or moe_and_its or no_bit_of_moe_mlp"
        command += ["--backend=xla", "-k", f"not ({sweeps} or (with_a_dense_layer and _of_))"]
        # Compiling is most of the time on CPU, and other runs test the optimised code.
        flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=0"
        environment["XLA_FLAGS"] = flags.strip()
    if domain_size:
        command += ["--backend=cuda", f"--ranks-per-domain={domain_size}"]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
    print(result.stdout)
    assert result.returncode == 0
    assert re.search(r"\d\d passed, 0 failed", result.stdout)
    assert result.stdout.endswith("PASSED\n" if NUM_GPUS else "kernels were NOT tested\n")
    for rank in range(num_processes):
        assert re.search(r"\d\d passed", (tmp_path / f"rank-{rank}.log").read_text())


@needs_gpu
@pytest.mark.parametrize("domain_size", [None, 4])
@pytest.mark.full
def test_a_hundred_thousand_mixed_operations_are_exact(job, domain_size):
    with launch.mps_if(NUM_GPUS < 8) as mps:
        environment = forced(domain_size) | mps
        statuses, logs = job(
            8, "tests.programs.soak", "100000", timeout_s=1800, environment=environment
        )
    assert all(re.search(r"\d{6} operations, 0 wrong values", log) for log in logs)
    assert statuses == [0] * 8


@pytest.mark.full
def test_other_settings_name_both_processes(job):
    statuses, logs = job(2, "tests.programs.faults", "other_settings")
    assert "CommunicationError: chunk_tokens is 4 on process 0 but 8 on process 1" in logs[0]
    assert "CommunicationError: chunk_tokens is 8 on process 1 but 4 on process 0" in logs[1]
    assert statuses == [0, 0]


@pytest.mark.full
def test_a_process_absent_from_initialize_is_named(job):
    statuses, logs = job(2, "tests.programs.faults", "absent_from_initialize")
    assert re.search("CommunicationError: .* no answer from process 1 within timeout_s=1", logs[0])
    assert statuses == [0, 0]


@in_any_domains
@pytest.mark.parametrize("scenario", ["other_tokens", "other_hidden", "swapped_layers"])
@pytest.mark.full
def test_other_shapes_or_orders_name_both_ranks(job, scenario, domain_size):
    statuses, logs = job(2, "tests.programs.faults", scenario, environment=forced(domain_size))
    for rank, log in enumerate(logs):
        assert re.search(f"check: CommunicationError: .*rank {rank} .*but rank {1 - rank} ", log)
        assert NO_RESULT in log
    assert statuses == [0, 0]


@in_any_domains
@pytest.mark.parametrize("scenario", ["never_calls", "never_calls_moe", "killed"])
@pytest.mark.full
def test_survivors_name_a_missing_rank_and_exit(job, scenario, domain_size):
    if scenario == "killed" and "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        pytest.skip("killing one MPS client can take down the others")
    statuses, logs = job(
        4, "tests.programs.faults", scenario, grace_s=60, environment=forced(domain_size)
    )
    for rank in (0, 1, 3):
        assert NO_RESULT in logs[rank]
        assert "in time: True" in logs[rank]
        assert re.search(r"check: CommunicationError: .*rank 2 \(process 2\)", logs[rank])
        assert re.search(r"next: JaxRuntimeError: .*rank 2 \(process 2\)", logs[rank])
        assert "shutdown: no error" in logs[rank]
        # JAX itself aborts at exit if a process has died. SIGKILL would be the launcher's doing.
        assert statuses[rank] != -signal.SIGKILL if scenario == "killed" else statuses[rank] == 0


@needs_gpu
@in_any_domains
def test_the_stats_show_the_slow_rank(job, domain_size):
    statuses, logs = job(4, "tests.programs.faults", "slow", environment=forced(domain_size))
    for rank, log in enumerate(logs):
        assert rank == 2 or "latest: 2 True" in log
        assert f"tokens: {[16 * (expert == rank) for expert in range(4)]} then 0" in log
    assert statuses == [0] * 4


@needs_gpu
def test_a_declared_domain_beyond_reach_is_refused_and_the_job_goes_on(job):
    statuses, logs = job(2, "tests.programs.faults", "too_large_a_domain")
    assert all(re.search("ValueError: .* is 3, but no GPU reaches", log) for log in logs)
    assert statuses == [0, 0]


@needs_gpu
def test_a_program_that_outlived_shutdown_is_refused(job):
    statuses, logs = job(2, "tests.programs.faults", "stale_program")
    for log in logs:
        assert re.search(r"compiled before jax_ep.shutdown\(\)|needs jax_ep.initialize\(\)", log)
    assert statuses == [0, 0]


@pytest.mark.full
def test_a_job_can_start_again_and_still_exit_cleanly(job):
    assert job(2, "tests.programs.faults", "restart")[0] == [0, 0]


@pytest.mark.full
def test_a_job_can_use_the_persistent_compilation_cache(job, tmp_path):
    variables = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    assert job(2, "tests.programs.faults", "persistent_cache", environment=variables)[0] == [0, 0]
    assert any((tmp_path / "cache").iterdir())


def test_the_launcher_stops_the_others_when_one_fails():
    program = (
        "import os, time\n"
        "if os.environ['_JAX_EP_LOCAL_JOB'].split()[1] == '1': raise SystemExit(3)\n"
        "time.sleep(600)"
    )
    statuses = launch.run([sys.executable, "-c", program], 3, num_gpus=0, grace_s=0)
    assert statuses == [-signal.SIGKILL, 3, -signal.SIGKILL]


def test_the_launcher_never_mixes_two_processes_in_a_line(capfd):
    program = (
        "import sys, time\n"
        "for piece in [*'one line\\n' * 3, *'the last']:\n"
        "    for stream in sys.stdout, sys.stderr: print(piece, end='', file=stream, flush=True)\n"
        "    time.sleep(0.005)"
    )
    assert launch.run([sys.executable, "-c", program], 3, num_gpus=0) == [0, 0, 0]
    for output in capfd.readouterr():
        assert sorted(output.splitlines()) == ["one line"] * 9 + ["the last"] * 3


def also_in_processes(count):
    several = pytest.param(["--processes", str(count)], marks=pytest.mark.full)
    return pytest.mark.parametrize("arguments", [[], several], ids=["default", "processes"])


@also_in_processes(2)
@pytest.mark.full
def test_the_decode_example(arguments):
    command = [sys.executable, "-m", "examples.decode", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    errors = re.findall(r"without FP8: (\S+)", result.stdout)
    assert len(errors) == (2 if arguments else 1)
    assert all(0 < float(error) < 0.2 for error in errors)


@also_in_processes(2)
@pytest.mark.full
def test_the_rebalancing_example(arguments):
    command = [sys.executable, "-m", "examples.rebalance", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = re.findall(r"busiest rank (\S+) x the mean, and (\S+) after", result.stdout)
    assert len(found) == 3 and all(float(after) <= 1.06 for _, after in found)
    assert any(float(before) > 1.1 for before, _ in found) or jax.device_count() == 1


def test_the_readmes_example():
    readme = pathlib.Path(__file__).parents[1] / "README.md"
    (example,) = re.findall(r"```python\n(.*?)```", readme.read_text(), re.DOTALL)
    # Two experts with a weight of one half, each of which sums 32 eighths.
    command = [sys.executable, "-c", f"{example}\nprint(y.shape, y.min(), y.max())"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.stdout == "(64, 128) 4 4\n", result.stderr


def demo(*arguments, **variables):
    command = [sys.executable, "-m", "jax_ep", "demo", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


@also_in_processes(3)
def test_the_demo_learns(arguments):
    result = demo("--steps", "20", *arguments)
    assert result.returncode == 0, result.stderr
    assert f"backend: {'cuda' if NUM_GPUS else 'xla'}" in result.stdout
    losses = [float(loss) for loss in re.findall(r"loss +(\S+)", result.stdout)]
    assert losses[-1] < losses[0] / 2
    loads = [int(rows) for rows in re.search(r"rows per rank: (.*)", result.stdout)[1].split()]
    assert len(loads) == (3 if arguments else NUM_GPUS or 8)
    assert sum(loads) == len(loads) * 64 * 2
    assert float(re.search(r"dense layer: (\S+)", result.stdout)[1]) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["--processes", "0"], {}, "--processes: must be a whole number from 1 to 64"),
        ([], {"JAX_EP_TIMEOUT_S": "soon"}, "JAX_EP_TIMEOUT_S must be a time"),
    ],
)
@pytest.mark.full
def test_the_demo_refuses_bad_input_in_a_line(arguments, variables, words):
    result = demo(*arguments, **variables)
    assert result.returncode == 2
    assert words in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
