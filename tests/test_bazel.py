"""Bazel's build: that it has what CMake's has, forgets no file, and says what it lacks."""

import collections
import ctypes
import json
import pathlib
import re
import subprocess
import sys

import pytest

from jax_ep.runtime import native, nvshmem
from tests.toolchain import ROOT

SOURCE_LISTS = ROOT / "tests/sources.json"
in_bazel = pytest.mark.skipif(not SOURCE_LISTS.exists(), reason="needs Bazel's build, with CUDA")


def read_cmake():
    return re.sub(r"#.*", "", (ROOT / "CMakeLists.txt").read_text())


def cmake_sources():
    """For each library and program, its own sources and those of all that it links."""
    names, body = collections.defaultdict(set), re.compile(r"function\(.*?endfunction", re.S)
    (network_library,) = body.findall(read_cmake())
    commands = r"set|add_library|add_executable|nanobind_add_module|add_network_library"
    commands += "|target_sources|target_link_libraries"
    for command, text in re.findall(rf"\b({commands})\((.*?)\)", body.sub("", read_cmake()), re.S):
        target, *words = re.findall(r"[\w./]+", text)
        if command == "add_network_library":
            words += re.search(r"target_link_libraries\((.*?)\)", network_library)[1].split()
        names[target].update(words)

    def expand(name):
        if name.endswith((".cc", ".cu")):
            return {name}
        return set().union(*map(expand, names.get(name, ())))

    return {name: expand(name) for name in names}


@in_bazel
def test_each_target_has_cmakes_sources():
    ours, cmakes = json.loads(SOURCE_LISTS.read_text()), cmake_sources()
    final = r"(?:add_executable|nanobind_add_module|add_network_library)\((\w+)"
    assert sorted(ours) == sorted(re.findall(final, read_cmake()))
    for target, sources in ours.items():
        assert {x for x in sources if "nb_combined" not in x} == cmakes[target], target


def test_cmakes_definitions_and_options_are_in_the_rules():
    paths = [*ROOT.glob("bazel/*.bzl"), *ROOT.glob("xla_ffi/**/BUILD.bazel")]
    rules = "".join(path.read_text() for path in paths)
    definitions = " ".join(re.findall(r"target_compile_definitions\((.*?)\)", read_cmake(), re.S))
    wanted = re.findall(r"JAX_EP_\w+", definitions)
    wanted += re.findall(r"--(?:maxrregcount|wrap|exclude-libs)=\w+", read_cmake())
    assert len(wanted) >= 5
    assert [word for word in wanted if word not in rules] == []


def test_no_folder_is_forgotten():
    """Within these, the rules glob."""
    named = re.findall(r'"//(\w+):files"', (ROOT / "BUILD.bazel").read_text())
    packages = [path.parent for path in ROOT.glob("*/__init__.py")]
    assert {x.name for x in packages if not x.is_symlink()} <= set(named)  # bazel-bin is a link.
    patterns = "**/*.py", "**/*.cc", "**/*.cu", "**/*.h"
    folders = {path.parent for top in named for x in patterns for path in (ROOT / top).glob(x)}
    assert [folder for folder in folders if not (folder / "BUILD.bazel").exists()] == []


def test_every_folder_of_tests_has_a_target_that_runs_it_all():
    folders = {path.parent for path in ROOT.glob("tests/*/**/test_*.py")}
    assert folders
    for folder in folders:
        assert "paths = [package_name()]" in (folder / "BUILD.bazel").read_text(), folder


@in_bazel
def test_the_libraries_that_are_loaded_are_bazels():
    nvshmem.load()
    nvshmem.load_kernels()
    maps = pathlib.Path("/proc/self/maps").read_text()
    loaded = set(re.findall(r"/\S*/(?:_jax_ep_native|libjax_ep_network)\S*", maps))
    assert loaded == {str(path.resolve()) for path in ROOT.glob("xla_ffi/*.so")}
    assert len(loaded) == 2 and all("/bazel-out/" in path for path in loaded)
    # Their CUDA runtimes must not answer JAX's calls, or each other's.
    assert not any(hasattr(ctypes.CDLL(path), "cudaMalloc") for path in loaded)
    assert re.fullmatch(r"(\d+[af]?(-real|-virtual)? ?)+", native.extension().architectures)


@pytest.fixture
def probe(tmp_path):
    """Returns the last words of bazel/probe.py, in a Python that has only these packages."""

    def run(packages, *arguments, nvcc=None, **variables):
        for name, version in packages.items():
            folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        if nvcc:
            (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho release {nvcc}\n")
            (tmp_path / "nvcc").chmod(0o755)
        command = [sys.executable, "-S", ROOT / "bazel/probe.py", ROOT, *arguments]
        variables |= {"PATH": tmp_path, "PYTHONPATH": tmp_path}
        result = subprocess.run(command, capture_output=True, text=True, env=variables)
        assert "Traceback" not in result.stderr
        return result.stderr if result.returncode else json.loads(result.stdout)

    return run


FOR_12 = {"jaxlib": "0.11.2", "nanobind": "2.5.0", "nvidia-nvshmem-cu12": "3.4.5"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the cuda backend")
@pytest.mark.parametrize(
    ("packages", "arguments", "options", "words"),
    [
        ({}, [], {}, r"pip install jaxlib==\S+ .nanobind\S+ nvidia-nvshmem-cu13\S+ .cuda-toolkit"),
        (FOR_12, [], {"nvcc": "13.0"}, r"pip install nvidia-nvshmem-cu13==3.4.5\n"),
        (FOR_12 | {"jaxlib": "0.9.0"}, [], {"JAX_EP_CUDA": "12"}, r"pip install jaxlib==\S+\n"),
        (FOR_12, ["--oldest-jaxlib"], {"JAX_EP_CUDA": "12"}, "headers of 0.11.2 would break"),
        (FOR_12, [], {"JAX_EP_CUDA": "12"}, "no nvcc for CUDA 12 on PATH. .*CUDACXX"),
        (FOR_12, [], {"JAX_EP_CUDA": "12", "nvcc": "13.0"}, "is 12, but .*nvcc is release 13.0"),
        (FOR_12, [], {"JAX_EP_CUDA": "12", "nvcc": "12.4"}, "12.6 is the oldest"),
        (FOR_12, [], {"JAX_EP_CUDA": "12", "CUDA_HOME": "/none"}, "/none, which has no bin/nvcc"),
        (FOR_12 | {"nvidia-nvshmem-cu13": "3.4.5"}, [], {"nvcc": "13.0"}, "overwritten each other"),
        ({}, [], {"JAX_EP_CUDA": "11"}, "must be 13, 12 or off, not '11'"),
    ],
)
def test_what_the_build_lacks_is_named(probe, packages, arguments, options, words):
    assert re.search(words, probe(packages, *arguments, **options))


def test_without_cuda_the_build_needs_no_package(probe):
    found = probe({}, JAX_EP_CUDA="off")
    assert (found["settings"]["CUDA"], found["links"]) == ("off", {})
