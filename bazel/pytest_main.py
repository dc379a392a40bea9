"""Runs pytest in a Bazel test, after making sure that it will test Bazel's own build."""

import importlib.metadata
import importlib.util
import os
import pathlib
import re
import shlex
import sys
import tomllib
from collections.abc import Iterator
from typing import Any

ROOT = pathlib.Path(__file__).absolute().parents[1]  # Not resolved: runfiles are links.


def requirements(project: dict[str, Any], extra: str) -> Iterator[str]:
    for requirement in project["optional-dependencies"][extra]:
        if own := re.fullmatch(r"jax_ep\[(\w+)]", requirement):
            yield from requirements(project, own[1])
        else:
            yield requirement


def is_installed(requirement: str) -> bool:
    return any(importlib.metadata.distributions(name=re.split(r"[^\w.-]", requirement)[0]))


def check_requirements() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *requirements(project, "test")]
    if missing := [requirement for requirement in needed if not is_installed(requirement)]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        sys.exit(f"{sys.executable} lacks packages that the tests need. Run\n  {command}")


def check_origins() -> None:
    """Child processes inherit the path, so this holds for them too."""
    for name in "jax_ep", "_jax_ep_native":
        spec = importlib.util.find_spec(name)
        origin = spec and spec.origin
        if not origin or not pathlib.Path(origin).is_relative_to(ROOT):
            sys.exit(
                f"{name} would come from {origin}, and not from Bazel's build in {ROOT}. "
                "If that is an editable install, use an environment without it."
            )


class ExpectsGpu:
    """Without a GPU, JAX would turn to the CPU, and the tests would pass or skip."""

    def pytest_sessionstart(self) -> None:
        import jax
        import pytest

        if jax.default_backend() != "gpu":
            pytest.exit("JAX finds no GPU. Is jax[cuda13] or jax[cuda12] installed?", returncode=1)


def main() -> int:
    check_requirements()
    check_origins()
    import pytest

    os.chdir(ROOT)
    arguments = ["--full", "-p", "no:cacheprovider", f"--junitxml={os.environ['XML_OUTPUT_FILE']}"]
    arguments += [f"--basetemp={os.environ['TEST_TMPDIR']}/pytest", *sys.argv[1:]]
    if keywords := os.environ.get("TESTBRIDGE_TEST_ONLY"):  # From --test_filter.
        arguments += ["-k", keywords]
    plugins = [ExpectsGpu()] if os.environ.get("EXPECTED_PLATFORM") == "gpu" else []
    return pytest.main(arguments, plugins)


if __name__ == "__main__":
    sys.exit(main())
