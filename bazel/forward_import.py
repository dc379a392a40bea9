"""Becomes the __init__.py of a repository named jax_ep, in the runfiles of a program that uses it.

By default Bazel would put an empty one there, and `import jax_ep` would find that first.
"""

import importlib.util
import pathlib
import sys

_spec = importlib.util.spec_from_file_location(
    __name__, pathlib.Path(__file__).parent / "jax_ep/__init__.py"
)
assert _spec is not None and _spec.loader is not None
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
