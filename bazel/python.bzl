"""The Python rules with this project's options. They glob, so that no file can be forgotten."""

load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")
load(":files.bzl", "below", "folder_files")

# Outside the sandbox, for the sake of MPS and the NICs, and one at a time, because ranks spin.
GPU_TAGS = ["exclusive", "gpu", "local"]
GPU_VARIABLES = ["CUDA_MPS_PIPE_DIRECTORY", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"]

_MAIN = Label(":pytest_main.py")
_JAX_EP = Label("//jax_ep:library")

def python_package(name = "package"):
    """This folder and those below it, whether or not they have a BUILD file yet."""
    py_library(
        name = name,
        srcs = native.glob(["**/*.py"]),
        data = native.glob(
            ["**"],
            exclude = ["**/*.bazel", "**/*.cc", "**/*.py", "**/__pycache__/**"],
            allow_empty = True,
        ),
        visibility = ["//:__subpackages__"],
        deps = below(name),
    )
    folder_files()

def python_program(name, main, deps = [], **attributes):
    py_binary(
        name = name,
        srcs = [main],
        main = main,
        legacy_create_init = False,
        deps = deps + [_JAX_EP],
        **attributes
    )

def pytest(name, paths, on_gpu = False, keywords = "", args = [], data = [], tags = [], **attributes):
    """Runs pytest on `paths`, which start at the root of the checkout."""
    py_test(
        name = name,
        srcs = [_MAIN],
        main = _MAIN,
        args = paths + args + (["-k", "'%s'" % keywords] if keywords else []),
        data = data + [Label("//:files"), Label("@jax_ep_environment//:packages.txt")],
        env = {"EXPECTED_PLATFORM": "gpu"} if on_gpu else {"JAX_PLATFORMS": "cpu"},
        env_inherit = GPU_VARIABLES if on_gpu else [],
        legacy_create_init = False,
        tags = tags + (GPU_TAGS if on_gpu else []),
        deps = [_JAX_EP],
        **attributes
    )
