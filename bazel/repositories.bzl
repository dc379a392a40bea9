"""What a WORKSPACE calls. See docs/bazel.md."""

load("@bazel_tools//tools/build_defs/repo:utils.bzl", "maybe")

def _find_python(ctx):
    name = ctx.getenv("PYTHON_BIN_PATH") or ctx.attr.python or "python3"
    ctx.getenv("PATH")
    python = ctx.path(name) if name.startswith("/") else None if "/" in name else ctx.which(name)
    if not python or not python.exists:
        fail(("jax_ep: there is no Python at '%s'. Activate an environment, or pass " +
              "--repo_env=PYTHON_BIN_PATH=/absolute/path/to/python.") % name)
    return python

def _environment_impl(ctx):
    # Asking for a variable or a file makes Bazel run this again when it changes.
    for name in ["JAX_EP_CUDA", "CUDACXX", "CUDA_HOME", "PYENV_VERSION"]:
        ctx.getenv(name)
    probe, project, version, template = [
        ctx.path(Label(name))
        for name in [":probe.py", "//:pyproject.toml", "//jax_ep:_version.py", ":environment.BUILD"]
    ]
    for path in [probe, project, version]:
        ctx.watch(path)

    flags = [] if ctx.attr.runs_programs else ["--oldest-jaxlib"]
    result = ctx.execute([_find_python(ctx), "-I", probe, project.dirname] + flags)
    if result.return_code:
        fail("jax_ep: " + result.stderr)
    found = json.decode(result.stdout)

    is_dependency = ctx.workspace_root != project.dirname
    if is_dependency and any([path.startswith("/tmp/") for path in found["links"].values()]):
        # buildifier: disable=print
        print("jax_ep: the sandbox hides Python or CUDA in /tmp, unless you pass " +
              "--noincompatible_sandbox_hermetic_tmp.")

    for folder in found["package_folders"]:
        ctx.path(folder).readdir(watch = "yes")
    for name, path in found["links"].items():
        ctx.symlink(path, name)
        if not ctx.path(path).is_dir:
            ctx.watch(path)
    for name, text in found["files"].items():
        ctx.file(name, text, executable = False)
    settings = ["%s = %r\n" % setting for setting in found["settings"].items()]
    ctx.file("settings.bzl", "".join(settings), executable = False)
    ctx.symlink(template, "BUILD.bazel")

_environment = repository_rule(
    implementation = _environment_impl,
    attrs = {"python": attr.string(), "runs_programs": attr.bool()},
    configure = True,
    local = True,
)

def jax_ep_dependencies(python = "", register_python = True):
    """Finds nvcc and the headers of Python, jaxlib, nanobind and NVSHMEM.

    Args:
        python: The interpreter that has those packages, as an absolute path or a name on PATH.
            The default is `python3`. The variable PYTHON_BIN_PATH beats both.
        register_python: Whether Bazel runs Python programs with it too. Pass False if you have
            your own toolchain or your own jaxlib.
    """
    _environment(name = "jax_ep_environment", python = python, runs_programs = register_python)
    if register_python:
        native.register_toolchains("@jax_ep_environment//:python_toolchain")

def _stand_in_impl(ctx):
    ctx.file("BUILD.bazel")
    ctx.file(ctx.path(ctx.attr.path).dirname.get_child("BUILD.bazel"))
    ctx.file(ctx.attr.path, ctx.attr.text)

_stand_in = repository_rule(
    implementation = _stand_in_impl,
    attrs = {"path": attr.string(), "text": attr.string()},
)

def _forwarding(rules):
    return "".join(["def {0}(**kwargs):\n    native.{0}(**kwargs)\n".format(x) for x in rules])

_RUNTIME_PAIR = """\
load("@bazel_tools//tools/python:toolchain.bzl", _py_runtime_pair = "py_runtime_pair")
py_runtime_pair = _py_runtime_pair
"""

# The Java toolchains that every workspace registers declare one, which nothing builds.
_BZL_LIBRARY = """\
def bzl_library(name, **kwargs):
    native.filegroup(name = name)
"""

def jax_ep_offline_rules():
    """Stands Bazel's built-in rules in for the three rule sets that it would download.

    One that the workspace has already defined is left alone.
    """
    cc = _forwarding(["cc_binary", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"])
    python = _RUNTIME_PAIR + _forwarding(["py_binary", "py_library", "py_runtime", "py_test"])
    maybe(_stand_in, name = "rules_cc", path = "cc/defs.bzl", text = cc)
    maybe(_stand_in, name = "rules_python", path = "python/defs.bzl", text = python)
    maybe(_stand_in, name = "bazel_skylib", path = "bzl_library.bzl", text = _BZL_LIBRARY)
