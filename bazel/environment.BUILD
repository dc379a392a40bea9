# The BUILD file of @jax_ep_environment, whose folders are the links that probe.py asks for.
# A build without CUDA has no links, and nothing in it depends on them.

load("@rules_cc//cc:defs.bzl", "cc_library")
load("@rules_python//python:defs.bzl", "py_runtime", "py_runtime_pair")
load(":settings.bzl", "PYTHON")

package(default_visibility = ["//visibility:public"])

exports_files(["packages.txt"])

py_runtime(
    name = "interpreter",
    interpreter_path = PYTHON,
    python_version = "PY3",
    stub_shebang = "#!" + PYTHON,
)

py_runtime_pair(
    name = "runtimes",
    py3_runtime = ":interpreter",
)

toolchain(
    name = "python_toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)

filegroup(
    name = "compiler",
    srcs = ["compiler.txt"] + glob(["nvcc"], allow_empty = True),
)

cc_library(
    name = "cuda_runtime",
    srcs = glob(["cuda/*.a"], allow_empty = True),
    hdrs = glob(["cuda/include/*.h", "cuda/include/*.hpp", "cuda/include/crt/*"], allow_empty = True),
    includes = ["cuda/include"],
    linkopts = ["-ldl", "-lrt", "-pthread"],
)

filegroup(
    name = "device_runtime",
    srcs = glob(["cuda/libcudadevrt.a"], allow_empty = True),
)

# They include parts of the toolkit that none of our own host code does.
cc_library(
    name = "nvshmem_headers",
    hdrs = glob(["nvshmem/include/**", "cuda/include/nv/**"], allow_empty = True),
    includes = ["nvshmem/include"],
    deps = [":cuda_runtime"],
)

filegroup(
    name = "nvshmem_device",
    srcs = glob(["nvshmem/*.a"], allow_empty = True),
)

cc_library(
    name = "xla_headers",
    hdrs = glob(["xla/**/*.h"], allow_empty = True),
    includes = ["xla"],
)

cc_library(
    name = "nanobind_headers",
    hdrs = glob(["nanobind/include/**", "python/**/*.h"], allow_empty = True),
    includes = ["nanobind/include", "python"],
)

cc_library(
    name = "nanobind_internals",
    includes = ["nanobind/ext/robin_map/include"],
    textual_hdrs = glob(["nanobind/src/*", "nanobind/ext/robin_map/include/**"], allow_empty = True),
    deps = [":nanobind_headers"],
)

filegroup(
    name = "nanobind_sources",
    srcs = glob(["nanobind/src/nb_combined.cpp"], allow_empty = True),
)
