"""Tells Bazel, as JSON, what the Python that runs this has to build with. Imports none of it.

usage: probe.py CHECKOUT [--oldest-jaxlib]
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import os
import pathlib
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from typing import Any, NoReturn

OLDEST_NVSHMEM = (3, 4, 5)
OLDEST_NANOBIND = (2, 5)
OLDEST_NVCC = (12, 6)
_TOOLKIT = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
_WITHOUT_CUDA = "To build without the cuda backend, pass --repo_env=JAX_EP_CUDA=off."


def refuse(problem: str, *requirements: str) -> NoReturn:
    command = shlex.join([sys.executable, "-m", "pip", "install", *requirements])
    fix = f" Run\n  {command}" if requirements else ""
    sys.exit(f"{problem}{fix}\n{_WITHOUT_CUDA}")


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def installed(distribution: str) -> tuple[int, ...]:
    """Its version, or ()."""
    try:
        return numbers(importlib.metadata.version(distribution))
    except importlib.metadata.PackageNotFoundError:
        return ()


def in_package(package: str, name: str = "") -> pathlib.Path | None:
    spec = importlib.util.find_spec(package)
    roots = (spec and spec.submodule_search_locations) or []
    return next((path for root in roots if (path := pathlib.Path(root, name)).exists()), None)


def chosen_cuda() -> str:
    choice = os.environ.get("JAX_EP_CUDA", "").strip().lower()
    choice = choice or ("13" if sys.platform == "linux" else "off")
    if choice not in ("13", "12", "off"):
        sys.exit(f"JAX_EP_CUDA must be 13, 12 or off, not {choice!r}.")
    if choice != "off" and sys.platform != "linux":
        refuse("The cuda backend needs Linux.")
    return choice


def check_packages(cuda: str, oldest_jaxlib: str, needs_oldest: bool) -> None:
    """Names all that are missing or too old at once."""
    nvshmem = f"nvidia-nvshmem-cu{cuda}"
    is_met = {
        f"jaxlib=={oldest_jaxlib}": installed("jaxlib") >= numbers(oldest_jaxlib),
        f"nanobind>={dotted(OLDEST_NANOBIND)}": installed("nanobind") >= OLDEST_NANOBIND,
        f"{nvshmem}=={dotted(OLDEST_NVSHMEM)}": installed(nvshmem) >= OLDEST_NVSHMEM,
        _TOOLKIT: cuda != "13" or find_nvcc(cuda) is not None,
    }
    if missing := [requirement for requirement, met in is_met.items() if not met]:
        refuse(f"{sys.executable} lacks packages that the build needs.", *missing)
    if installed("nvidia-nvshmem-cu12") and installed("nvidia-nvshmem-cu13"):
        refuse(
            "nvidia-nvshmem-cu12 and nvidia-nvshmem-cu13 have overwritten each other. Uninstall "
            "both, and then install one.",
            f"{nvshmem}=={dotted(OLDEST_NVSHMEM)}",
        )
    if needs_oldest and installed("jaxlib") != numbers(oldest_jaxlib):
        refuse(
            f"With register_python = False, your programs may run on any jaxlib, and the headers "
            f"of {dotted(installed('jaxlib'))} would break an older one.",
            f"jaxlib=={oldest_jaxlib}",
        )


def find_nvcc(cuda: str) -> str | None:
    if named := os.environ.get("CUDACXX"):
        return shutil.which(named) or refuse(f"CUDACXX is {named}, which is no program.")
    if cuda == "13" and (from_pip := in_package("nvidia", "cu13/bin/nvcc")):
        return str(from_pip)
    if home := os.environ.get("CUDA_HOME"):
        nvcc = shutil.which("nvcc", path=os.path.join(home, "bin"))
        return nvcc or refuse(f"CUDA_HOME is {home}, which has no bin/nvcc.")
    return shutil.which("nvcc")


def ask(nvcc: str, *arguments: str) -> str:
    result = subprocess.run([nvcc, *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        refuse(f"{shlex.join(result.args)} failed: {result.stderr.strip()}")
    return result.stdout + result.stderr


def describe_toolkit(cuda: str) -> dict[str, Any]:
    advice = f"Pass --repo_env=CUDACXX=/path/to/nvcc or --repo_env=CUDA_HOME=/path/to/cuda-{cuda}."
    nvcc = find_nvcc(cuda) or refuse(f"There is no nvcc for CUDA {cuda} on PATH. {advice}")
    banner = ask(nvcc, "--version")
    release = re.search(r"release (\d+)\.(\d+)", banner)
    if not release or release[1] != cuda:
        name = release[0] if release else "no release of CUDA"
        refuse(f"JAX_EP_CUDA is {cuda}, but {nvcc} is {name}. {advice}")
    if numbers(release[0]) < OLDEST_NVCC:
        refuse(f"{nvcc} is {release[0]}, and {dotted(OLDEST_NVCC)} is the oldest. {advice}")

    # Toolkits differ in layout, and nvcc may be a script, but each knows its own headers.
    steps = ask(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
    folders = [pathlib.Path(x).resolve() for x in re.findall(r'INCLUDES=\s*"-I([^"]+)"', steps)]
    include = next((x for x in folders if (x / "cuda_runtime_api.h").exists()), None)
    if include is None:
        refuse(f"The toolkit of {nvcc} has no include folder with cuda_runtime_api.h. {advice}")
    links = {"nvcc": nvcc, "cuda/include": include}
    for name in "libcudart_static.a", "libcudadevrt.a":
        paths = (include.parent / folder / name for folder in ("lib", "lib64"))
        links[f"cuda/{name}"] = next(filter(os.path.exists, paths), None) or refuse(
            f"The toolkit of {nvcc} has no {name}. {advice}"
        )
    settings = {
        "NVCC": nvcc,
        "NVCC_VERSION": [int(release[1]), int(release[2])],
        "GPU_CODES": re.findall(r"sm_(\w+)", ask(nvcc, "--list-gpu-code")),
    }
    return {"links": links, "settings": settings, "banner": banner}


def header_links() -> dict[str, pathlib.Path | None]:
    python = pathlib.Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        refuse(f"{python} has no Python.h. Install Python's headers, such as Debian's python3-dev.")
    return {
        "python": python,
        "xla": in_package("jaxlib", "include"),
        "nanobind": in_package("nanobind"),
        "nvshmem/include": in_package("nvidia", "nvshmem/include"),
        "nvshmem/libnvshmem_device.a": in_package("nvidia", "nvshmem/lib/libnvshmem_device.a"),
    }


def read(path: pathlib.Path, pattern: str) -> str:
    match = re.search(pattern, path.read_text())
    return match[1] if match else sys.exit(f"{path} has nothing like {pattern}.")


def describe(checkout: pathlib.Path, needs_oldest_jaxlib: bool) -> dict[str, Any]:
    cuda = chosen_cuda()
    packages = sorted(f"{x.name}=={x.version}\n" for x in importlib.metadata.distributions())
    links: dict[str, Any] = {}
    absent = {"NVCC": "", "NVCC_VERSION": [], "GPU_CODES": []}
    toolkit: dict[str, Any] = {"settings": absent, "banner": ""}
    if cuda != "off":
        oldest_jaxlib = read(checkout / "pyproject.toml", r'"jax>=([\d.]+)"')
        check_packages(cuda, oldest_jaxlib, needs_oldest_jaxlib)
        toolkit = describe_toolkit(cuda)
        links = toolkit["links"] | header_links()
    if lost := [name for name, path in links.items() if path is None]:
        refuse(f"{sys.executable} has the package for {lost[0]}, but not its files. Reinstall it.")
    settings = {
        "CUDA": cuda,
        "PYTHON": sys.executable,
        "EXTENSION_SUFFIX": sysconfig.get_config_var("EXT_SUFFIX"),
        "VERSION": read(checkout / "jax_ep/_version.py", r'__version__ = "(.+)"'),
    }
    compiler = [x for x in packages if re.match("nvidia.(cuda.(nvcc|crt|cccl)|nvvm)", x)]
    return {
        "settings": settings | toolkit["settings"],
        "links": {name: str(path) for name, path in links.items()},
        # What Bazel cannot see for itself, as inputs: a change repeats the tests, or the build.
        "files": {
            "packages.txt": "".join([sys.version, "\n", *packages]),
            "compiler.txt": "".join([toolkit["banner"], *compiler]),
        },
        "package_folders": list(filter(os.path.isdir, site.getsitepackages())),
    }


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"{sys.executable} is older than Python 3.11. Activate a later one.")
    print(json.dumps(describe(pathlib.Path(sys.argv[1]), "--oldest-jaxlib" in sys.argv[2:])))
