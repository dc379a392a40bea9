import json
import os

import pytest

from jax_ep.__main__ import main
from jax_ep.network import sysfs
from jax_ep.runtime import build, nvshmem
from jax_ep.runtime.native import KernelsUnavailable
from tests.network import mlx5
from tests.network.hosts import Host


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    """The made-up host's /dev, /etc and /proc lie in its sysfs tree."""
    for name in os.environ:
        if name.startswith(("JAX_EP_", "NVSHMEM_", "HybridEP_", "NCCL_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(sysfs, "SYSTEM_ROOT", tmp_path)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "own.conf"))


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.fixture
def doctor(host, monkeypatch, capsys):
    """Runs `doctor --json` on `host`, with these variables."""
    monkeypatch.setattr("jax_ep.launch.count_gpus", lambda: 0)  # Saves starting JAX each time.

    def run(*arguments, **variables):
        with monkeypatch.context() as scope:
            for name, value in variables.items():
                scope.setenv(name, value)
            assert main(["doctor", "--json", f"--sysfs-root={host.root}", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(doctor, capsys):
    """The one line with which the doctor gives up."""

    def run(*arguments, **variables):
        with pytest.raises(SystemExit, match="2"):
            doctor(*arguments, **variables)
        output, (line,) = (text.splitlines() for text in capsys.readouterr())
        assert not output
        return line

    return run


@pytest.fixture(scope="session")
def library():
    """The real NVSHMEM. One that is installed but does not load is a failure."""
    try:
        return nvshmem.load()
    except KernelsUnavailable as error:
        if "libnvshmem_host.so.3: cannot open shared object file" not in str(error):
            raise
    pytest.skip(f"needs nvidia-nvshmem-cu{build.cuda_version()[0]}")


@pytest.fixture(scope="session")
def mock_mlx5(tmp_path_factory, library):
    """For NVSHMEM's own plugin to call."""
    return mlx5.build(tmp_path_factory.mktemp("mlx5"))
