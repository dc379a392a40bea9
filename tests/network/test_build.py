"""Whether JAX's plugin, NVSHMEM and the GPU fit the build. CI runs it with CUDA 12 and with 13."""

import contextlib
import importlib.metadata
import struct
import subprocess
import sys
import types
import warnings

import jax
import pytest

import jax_ep
from jax_ep.backends import selection
from jax_ep.runtime import build, fatbin, native, nvshmem, rendezvous, session
from tests.test_lowering import assert_falls_back, calls, layer, lower

OTHER_CUDA = {12: 13, 13: 12}
MACHINE_CODE, PTX = 2, 1


def gpu(cuda, capability="9.0"):
    client = types.SimpleNamespace(platform_version=f"PJRT C API\ncuda {cuda}090")
    return types.SimpleNamespace(client=client, compute_capability=capability, device_kind="a GPU")


@pytest.fixture
def built_for(monkeypatch):
    def pretend(cuda, *architectures):
        monkeypatch.setattr(build, "cuda_version", lambda: (cuda, 0))
        monkeypatch.setattr(build, "architectures", lambda: list(architectures))

    return pretend


@pytest.fixture
def lower_for(monkeypatch):
    """Shows this device to the check at lowering, in place of the mesh's CPU."""

    def pretend(device):
        monkeypatch.setattr(jax.sharding.Mesh, "local_devices", [device])
        selection._warn_once.cache_clear()
        jax.clear_caches()

    return pretend


@pytest.mark.parametrize(("built", "plugin"), OTHER_CUDA.items())
def test_a_plugin_for_another_cuda_is_found_at_first_use(built_for, lower_for, built, plugin):
    built_for(built)
    lower_for(gpu(plugin))
    assert_falls_back(
        f"built for CUDA {built}, but JAX's plugin is for CUDA {plugin}.*JAX_EP_CUDA={plugin} pip "
        rf".*uninstall -y jax-cuda{plugin}-plugin .*jax\[cuda{built}\]"
    )
    lower_for(gpu(built))
    assert len(calls(lower(layer))) == 3


def test_no_build_is_advised_for_a_cuda_that_we_lack(built_for):
    built_for(13)
    with pytest.raises(build.Mismatch, match=r"for CUDA 14\. To change JAX's"):
        build.check_device(gpu(14))


def test_a_gpu_that_the_build_left_out_is_found_at_first_use(built_for, lower_for):
    built_for(13, "80-real")
    lower_for(gpu(13, "9.0"))
    assert_falls_back("80-real, but a GPU has compute capability 9.0.*ARCHITECTURES=90-real")


def test_a_gpu_that_is_too_old_for_any_build_is_named(built_for, lower_for):
    built_for(13, "80")
    lower_for(gpu(13, "7.5"))
    assert_falls_back(r"need compute capability 8\.0, and a GPU has 7\.5")


@pytest.mark.parametrize(
    ("architectures", "served"),
    [
        ("80 90-real 100-real", "8.0 8.9 9.0 10.0 10.3 12.0"),
        ("80-real", "8.0 8.9"),
        ("86-real 100-real", "8.9 10.0 10.3"),
        ("90-virtual", "9.0 10.0 10.3 12.0"),
        ("90a 100a-real", "9.0 10.0"),
        ("100f", "10.0 10.3"),
        ("native", "8.0 8.9 9.0 10.0 10.3 12.0"),
    ],
)
def test_which_gpus_an_architecture_serves(built_for, architectures, served):
    built_for(13, *architectures.split())
    for capability in "8.0", "8.9", "9.0", "10.0", "10.3", "12.0":
        if capability in served.split():
            build.check_device(gpu(13, capability))
        else:
            with pytest.raises(build.Mismatch, match=f"capability {capability}"):
                build.check_device(gpu(13, capability))


@pytest.fixture
def start(monkeypatch):
    """Calls `initialize` as the first of several like processes. It must not get as far as CUDA."""

    def run(device, num_processes):
        monkeypatch.setattr(jax, "local_devices", lambda: [device])
        monkeypatch.setattr(jax, "local_device_count", lambda: 1)
        monkeypatch.setattr(jax, "process_count", lambda: num_processes)
        monkeypatch.setattr(rendezvous, "all_gather", lambda _, own, __: [own] * num_processes)
        monkeypatch.setattr(native.extension(), "describe_device", pytest.fail)
        stack.enter_context(session.using(session.choose_transport))
        jax_ep.initialize()

    with contextlib.ExitStack() as stack:
        yield run


@pytest.mark.parametrize("num_processes", [1, 2])
def test_initialize_names_a_plugin_for_another_cuda(start, built_for, num_processes):
    built_for(12)
    words = "built for CUDA 12, but JAX's plugin is for CUDA 13"
    with pytest.warns(jax_ep.SetupWarning, match=words):
        start(gpu(13), num_processes)
    assert (words in session.current().transport.obstacle) == (num_processes > 1)


def test_initialize_names_an_nvshmem_for_another_cuda_if_it_needs_one(start, built_for, library):
    other = OTHER_CUDA[build.cuda_version()[0]]
    built_for(other)
    with warnings.catch_warnings(action="error"):
        start(gpu(other), 1)
    words = f"built for CUDA {other}, but the NVSHMEM at"
    with pytest.warns(jax_ep.SetupWarning, match=words):
        start(gpu(other), 2)
    assert f"on process 0, jax_ep was {words}" in session.current().transport.obstacle


def test_the_library_itself_tells_its_cuda(library):
    wheels = importlib.metadata.distributions(path=[str(library.path.parents[3])])
    names = {wheel.name for wheel in wheels if wheel.name.startswith("nvidia-nvshmem")}
    if not names:
        pytest.skip("needs an NVSHMEM from a wheel")
    for path in library.path, library.path.with_name("libnvshmem_device.a"):
        assert names == {f"nvidia-nvshmem-cu{fatbin.cuda_major_version(path)}"}


@pytest.mark.parametrize("is_from_pip", [True, False])
def test_an_nvshmem_for_another_cuda_is_refused(library, built_for, monkeypatch, is_from_pip):
    real = build.cuda_version()[0]
    built_for(OTHER_CUDA[real])
    if is_from_pip:
        monkeypatch.setattr(nvshmem, "_find", lambda: str(library.path))
        monkeypatch.setattr(native.extension(), "load_nvshmem", pytest.fail)
    else:
        monkeypatch.setattr(nvshmem, "_find", lambda: library.path.name)
    words = f"at {library.path} is for CUDA {real}.*install nvidia-nvshmem-cu{OTHER_CUDA[real]}=="
    with pytest.raises(build.Mismatch, match=words):
        nvshmem.load()


def test_the_network_library_finds_its_symbols_in_this_nvshmem(library):
    # In a process of its own, because it cannot be unloaded.
    program = "from jax_ep.runtime import nvshmem; nvshmem.load(); nvshmem.load_kernels(); "
    program += "print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "libjax_ep_network.so" in maps


def fat_binary(*entries):
    body = b"".join(
        struct.pack("<HHIQ8xHH4x", kind, 0x101, 32, 4, 0, major) + b"code"
        for kind, major in entries
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


@pytest.mark.parametrize(
    ("data", "cuda"),
    [
        (b"ELF" + fat_binary((MACHINE_CODE, 1)) + fat_binary((MACHINE_CODE, 1), (PTX, 8)), 12),
        (fat_binary((PTX, 9)), 13),
        (fat_binary((MACHINE_CODE, 1)), None),
        (fat_binary((PTX, 9))[:-1], None),
        (fat_binary((PTX, 9))[:12], None),
        (fat_binary((PTX, 9))[:16] + bytes(36), None),
        (b"", None),
    ],
    ids=["later_entry", "first", "no_ptx", "cut_code", "cut_header", "empty_entry", "empty"],
)
def test_reading_device_code(tmp_path, data, cuda):
    (tmp_path / "library").write_bytes(data)
    assert fatbin.cuda_major_version(tmp_path / "library") == cuda


def test_the_build_setting_is_no_unknown_variable(monkeypatch):
    monkeypatch.setenv("JAX_EP_CUDA", "12")
    monkeypatch.setenv("JAX_EP_CUDAS", "12")
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax_ep.Config()
    assert ["JAX_EP_CUDAS is not" in str(warning.message) for warning in caught] == [True]
