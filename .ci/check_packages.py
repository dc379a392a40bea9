"""The checks of .ci/packages. Each is a command, and runs in the environment that it checks."""

import importlib.metadata
import os
import pathlib
import re
import subprocess
import sys
import tarfile
from unittest import mock

CHECKOUT = pathlib.Path(__file__).resolve().parents[1]
KIT = ["benchmarks/*.py", "tests/suite/*.py", "tests/data/README.md", "tests/data/*routing.npz"]
KIT += [f"tests/{name}.py" for name in ("__init__", "conftest", "harness", "reference")]
KIT += ["tests/host_kernels.py", "tests/toolchain.py"]
# Where builds happen, whichever folders this one was given.
BUILD_PATH = re.compile(rb"(?:/(?:tmp|home|root|opt|usr/local)/|/site-packages/)[ -~]*")


def sdist(path: str) -> None:
    """It holds all that git tracks, and nothing that git ignores."""
    with tarfile.open(path) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()} - {"PKG-INFO"}
    missing = _list_files() - held
    assert not missing, f"pyproject.toml's sdist.include leaves out {sorted(missing)}"
    junk = held - _list_files("--cached", "--others", "--exclude-standard")
    assert not junk, f"pyproject.toml's sdist.exclude lets in {sorted(junk)}"


def _list_files(*options: str) -> set[str]:
    listed = subprocess.check_output(["git", "ls-files", "-z", *options], cwd=CHECKOUT, text=True)
    return set(listed.split("\0")) - {""}


def installed(setting: str, *build_folders: str) -> None:
    distribution = importlib.metadata.distribution("jax_ep")
    files = {
        str(file): pathlib.Path(file.locate())
        for file in distribution.files or ()
        # The installer writes these.
        if file.suffix != ".pyc" and file.name not in ("direct_url.json", "uv_cache.json")
    }
    kit = [path for pattern in KIT for path in CHECKOUT.glob(pattern)]
    wanted = {"jax_ep/py.typed", *(f"jax_ep/kit/{path.relative_to(CHECKOUT)}" for path in kit)}
    assert wanted <= files.keys(), f"the wheel lacks {sorted(wanted - files.keys())}"
    assert distribution.metadata["License-Expression"] == "Apache-2.0"
    assert any(name.endswith("/licenses/LICENSE") for name in files), "the wheel lacks LICENSE"
    for name, path in files.items():
        for folder in *build_folders, sys.prefix:
            assert os.fsencode(f"{folder}/") not in path.read_bytes(), f"{name} names {folder}"

    libraries = [path for path in files.values() if path.suffix == ".so"]
    is_pure = "Tag: py3-none-any" in (distribution.read_text("WHEEL") or "")
    assert (is_pure, len(libraries)) == ((True, 0) if setting == "off" else (False, 2)), libraries
    for library in libraries:
        _check_library(library)
    if setting == "13":  # Its nvlink records folders, which compression would hide from the search.
        assert b" -cpu-arch " in files["libjax_ep_network.so"].read_bytes()
    if libraries:
        import _jax_ep_native as extension

        assert pathlib.Path(extension.__file__) in libraries, extension.__file__
        assert extension.cuda_version // 1000 == int(setting), extension.cuda_version


def _check_library(path: pathlib.Path) -> None:
    found = BUILD_PATH.findall(path.read_bytes())
    assert not found, f"{path.name} holds the paths {found[:5]}"
    dynamic = subprocess.check_output(["readelf", "--dynamic", path], text=True)
    # Nor may it need a CUDA library: the runtime is linked in, and NVSHMEM is found later.
    assert not re.search(r"RPATH|RUNPATH|NEEDED.*(/|libcuda|nvshmem)", dynamic), dynamic


def import_first() -> None:
    _import_all()
    import jax

    jax.config.update("jax_num_cpu_devices", 2)  # An error once the backend has started.
    _exchange()


def backend_first() -> None:
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    jax.devices()
    _import_all()
    _exchange()


def _import_all() -> None:
    import jax_ep
    from jax_ep.runtime import native

    assert pathlib.Path(jax_ep.__file__).is_relative_to(sys.prefix), jax_ep.__file__
    if any(file.suffix == ".so" for file in importlib.metadata.files("jax_ep") or ()):
        native.extension()


def _exchange() -> None:
    import jax
    import numpy as np

    import jax_ep

    def swap(ids: jax.Array) -> jax.Array:
        return jax_ep.dispatch(ids, jax_ep.plan(ids, num_experts=2, axis_name="ep", capacity=1))

    jax_ep.initialize()
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("ep",)), jax.P("ep")
    rows = jax.jit(jax.shard_map(swap, mesh=mesh, in_specs=spec, out_specs=spec))(
        np.array([[1], [0]], np.int32)
    )
    assert rows.tolist() == [[0], [1]], rows


def requirements() -> None:
    """What each setting makes pip download, here and on macOS."""
    from scikit_build_core.settings.skbuild_read_settings import SettingsReader

    os.chdir(CHECKOUT)
    common = {"nanobind", "jaxlib"}
    cuda12 = common | {"nvidia-nvshmem-cu12"}
    cuda13 = common | {"nvidia-nvshmem-cu13", "cuda-toolkit"}
    refused = None
    cases: dict[str, dict] = {
        "linux": {None: cuda13, "": cuda13, " 13": cuda13, "12 ": cuda12, "oFF\t": set()}
        | dict.fromkeys(["11", "123", "12.9", "on", "off 12"], refused),
        "darwin": {None: set(), "OFF": set(), "12": refused, "13": refused, "x": refused},
    }
    for system, outcomes in cases.items():
        for value, wanted in outcomes.items():
            variables = {} if value is None else {"JAX_EP_CUDA": value}
            with mock.patch("sys.platform", system), mock.patch.dict(os.environ, variables):
                chosen = SettingsReader.from_file("pyproject.toml", state="wheel")
            settings = chosen.settings
            names = {re.split(r"[\[=>]", text)[0] for text in settings.build.requires}
            assert (refused if settings.fail else names) == wanted, (system, value, names)
            assert settings.fail or settings.wheel.cmake == bool(wanted), (system, value)


if __name__ == "__main__":
    commands = sdist, installed, import_first, backend_first, requirements
    by_name = {command.__name__.replace("_", "-"): command for command in commands}
    by_name[sys.argv[1]](*sys.argv[2:])
