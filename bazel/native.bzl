"""The C++ and CUDA rules with this project's options, which follow CMakeLists.txt.

The options are here and not in .bazelrc, which a workspace that depends on us does not read.
"""

load("@jax_ep_environment//:settings.bzl", "CUDA")
load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load(":cuda.bzl", "cuda_device_link", "cuda_objects")

HAS_CUDA = CUDA != "off"

# For `target_compatible_with`: patterns such as //... skip what cannot be built.
NEEDS_CUDA = [] if HAS_CUDA else [Label(":built_with_cuda")]

CUDA_RUNTIME = Label("@jax_ep_environment//:cuda_runtime")

# Optimised in every compilation mode, because Bazel's default one would be slow without a word.
_COPTS = ["-std=c++17", "-fvisibility=hidden", "-Wall", "-Wextra"] + select({
    Label(":optimized"): ["-O3", "-DNDEBUG"],
    "//conditions:default": [],
})

def _with_options(rule, copts = [], needs_cuda = True, **attributes):
    rule(
        copts = _COPTS + copts,
        linkstatic = True,
        target_compatible_with = NEEDS_CUDA if needs_cuda else [Label("@platforms//os:linux")],
        **attributes
    )

def native_library(name, **attributes):
    _with_options(cc_library, name = name, **attributes)

def native_binary(name, **attributes):
    _with_options(cc_binary, name = name, **attributes)

def native_test(name, **attributes):
    _with_options(cc_test, name = name, **attributes)

def shared_library(name, **attributes):
    """Exports nothing from its archives, which keeps our CUDA runtime apart from JAX's."""
    native_binary(name, linkopts = ["-Wl,--exclude-libs=ALL"], linkshared = True, **attributes)

def kernel_objects(name, deps = [], **attributes):
    cuda_objects(
        name = name,
        deps = deps + [Label("//xla_ffi/kernels:headers")],
        target_compatible_with = NEEDS_CUDA,
        **attributes
    )

def network_objects(name, **attributes):
    """For groups that span NVLink domains."""

    # Functions that are not inlined must fit the registers that a block of 16 warps leaves to a thread.
    copts = ["-rdc=true", "-DJAX_EP_WITH_NETWORK", "--maxrregcount=128"]
    kernel_objects(name, copts = copts, **attributes)

def network_library(name, srcs, archives = [], deps = []):
    """Links the kernels that span domains to `srcs`, which define protocol/network.h."""
    stem = name.removesuffix(".so")
    network_objects(stem + "_objects", srcs = srcs, deps = deps)
    objects = [
        stem + "_objects",
        Label("//xla_ffi/kernels:network_objects"),
        Label("//xla_ffi/network:exports"),
    ]
    cuda_device_link(name = stem + "_device_link", srcs = objects + archives)
    shared_library(name, srcs = objects + [stem + "_device_link"] + archives, deps = [CUDA_RUNTIME])
