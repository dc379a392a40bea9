"""Finds the tests and the benchmarks that belong to this copy of the package."""

import importlib
import os
import pathlib
import sys
from typing import Any

# Links stay unresolved, since Bazel's runfiles are made of them.
_PACKAGE = pathlib.Path(__file__).absolute().parents[1]


def root() -> pathlib.Path:
    """The folder from which `tests` and `benchmarks` import."""
    found = _PACKAGE / "kit" if (_PACKAGE / "kit").is_dir() else _PACKAGE.parent
    for needed in "tests/suite", "benchmarks":
        if not (found / needed).is_dir():
            raise ValueError(f"{found / needed} is missing; install jax_ep again")
    return found


def benchmarks() -> Any:
    """The module with the table of parts."""
    if sys.path[0] != str(root()):
        sys.path.insert(0, str(root()))
    return importlib.import_module("benchmarks.__main__")


def python_path() -> str:
    """For a worker, which does not import from the current folder unless this package is there."""
    folders = [root(), *[_PACKAGE.parent] * _PACKAGE.parent.samefile(os.curdir)]
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
