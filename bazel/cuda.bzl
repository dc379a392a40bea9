"""Compiles and device-links with nvcc. Linking the objects is left to the C++ rules."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load("@jax_ep_environment//:settings.bzl", "GPU_CODES", "NVCC", "NVCC_VERSION")

_FlagInfo = provider(doc = "What a setting means to nvcc.", fields = ["options"])

# As in CMake: machine code for `-real`, PTX for `-virtual`, and otherwise both.
_CODES = {"": "[compute_{0},sm_{0}]", "real": "sm_{0}", "virtual": "compute_{0}"}

def _architectures_impl(ctx):
    architectures = ";".join(ctx.build_setting_value).split(";")
    known = [code for code in GPU_CODES if int(code.rstrip("af")) >= 80]
    flags = []
    for architecture in architectures:
        number, _, kind = architecture.partition("-")
        if known and (number.rstrip("af") not in known or kind not in _CODES):
            fail(("jax_ep: cuda_architectures has '%s'. With nvcc %d.%d, each must be one of %s, " +
                  "alone or followed by -real or -virtual.") %
                 tuple([architecture] + NVCC_VERSION + [", ".join(known)]))
        flags.append(("--generate-code=arch=compute_{0},code=" + _CODES.get(kind, "")).format(number))
    variables = platform_common.TemplateVariableInfo({"ARCHITECTURES": " ".join(architectures)})
    return [_FlagInfo(options = flags), variables]

architectures_flag = rule(
    doc = "A list in CMake's notation. Gives nvcc's options for it, and $(ARCHITECTURES).",
    implementation = _architectures_impl,
    build_setting = config.string_list(flag = True),
)

def _optimize_impl(ctx):
    if ctx.build_setting_value:
        return [_FlagInfo(options = ["-O3", "-DNDEBUG"])]
    return [_FlagInfo(options = ["--Ofast-compile=max"] if NVCC_VERSION >= [12, 9] else [])]

optimize_flag = rule(implementation = _optimize_impl, build_setting = config.bool(flag = True))

def _run_nvcc(ctx, arguments, inputs, output, verb):
    host = find_cpp_toolchain(ctx)
    common = ["-ccbin", host.compiler_executable, "-Xcompiler=-fPIC,-fvisibility=hidden"]
    only = getattr(ctx.attr, "only_architecture", "")
    if only:
        common.append("--generate-code=arch=compute_{0},code=sm_{0}".format(only))
    else:
        common += ctx.attr._architectures[_FlagInfo].options
    ctx.actions.run(
        executable = NVCC,  # It finds the rest of its toolkit by its own path.
        arguments = common + arguments + ["-o", output.path],
        inputs = depset(ctx.files._compiler, transitive = [inputs, host.all_files]),
        outputs = [output],
        mnemonic = "Cuda" + verb,
        progress_message = "Running nvcc for %{output}",
        execution_requirements = {"no-remote-exec": ""},
        use_default_shell_env = True,
    )

def _cuda_objects_impl(ctx):
    contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps]
    headers = cc_common.merge_compilation_contexts(compilation_contexts = contexts)
    flags = ["-std=c++17", "-I" + (ctx.label.workspace_root or ".")] + ctx.attr._optimize[_FlagInfo].options
    for folder in headers.system_includes.to_list():
        # A second path to nvcc's own headers would only reorder them.
        if not folder.endswith("/cuda/include"):
            flags += ["-isystem", folder]
    objects = []
    for source in ctx.files.srcs:
        output = ctx.actions.declare_file("%s/%s.pic.o" % (ctx.label.name, source.basename))
        inputs = depset([source], transitive = [headers.headers])
        _run_nvcc(ctx, flags + ctx.attr.copts + ["-c", source.path], inputs, output, "Compile")
        objects.append(output)
    return [DefaultInfo(files = depset(objects))]

def _cuda_device_link_impl(ctx):
    output = ctx.actions.declare_file(ctx.label.name + ".pic.o")
    inputs = ctx.files.srcs + ctx.files._device_runtime
    arguments = ["-dlink", "--cudadevrt=none"] + [file.path for file in inputs]
    _run_nvcc(ctx, arguments, depset(inputs), output, "DeviceLink")
    return [DefaultInfo(files = depset([output]))]

_COMMON = {
    "_architectures": attr.label(default = ":cuda_architectures"),
    "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    "_compiler": attr.label(default = "@jax_ep_environment//:compiler"),
    "_optimize": attr.label(default = ":optimize"),
}

cuda_objects = rule(
    doc = "An object for each source. `deps` give only their headers.",
    implementation = _cuda_objects_impl,
    attrs = _COMMON | {
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "only_architecture": attr.string(doc = "Such as 90a. It overrides cuda_architectures."),
        "srcs": attr.label_list(allow_files = [".cu"]),
    },
    toolchains = use_cpp_toolchain(),
)

cuda_device_link = rule(
    doc = "The object that joins the device code of relocatable objects and archives.",
    implementation = _cuda_device_link_impl,
    attrs = _COMMON | {
        "srcs": attr.label_list(allow_files = [".a", ".o"]),
        "_device_runtime": attr.label(default = "@jax_ep_environment//:device_runtime"),
    },
    toolchains = use_cpp_toolchain(),
)
