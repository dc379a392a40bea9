"""Rules that gather and place files."""

# .bazelignore does not hide it from `subpackages`.
_OTHER_WORKSPACE = "examples/bazel"

def below(name):
    """The target of this name in each package directly below this one, so that none is forgotten."""
    folders = native.subpackages(include = ["**"], allow_empty = True)
    packages = [native.package_name() + "/" + folder for folder in folders]
    return ["//%s:%s" % (package, name) for package in packages if package != _OTHER_WORKSPACE]

def folder_files(name = "files"):
    """Everything in this folder and below it, for the tests that read or compile sources."""
    own = native.glob(["**"], exclude = ["**/__pycache__/**"])
    native.filegroup(name = name, srcs = own + below(name), visibility = ["//:__subpackages__"])

def _link_impl(ctx):
    link = ctx.outputs.out
    ctx.actions.symlink(output = link, target_file = ctx.file.src)
    return [DefaultInfo(files = depset([link]), runfiles = ctx.runfiles([link]))]

link = rule(
    doc = "Puts another package's file beside this one's outputs.",
    implementation = _link_impl,
    attrs = {"out": attr.output(), "src": attr.label(allow_single_file = True)},
)

def _text_file_impl(ctx):
    ctx.actions.write(ctx.outputs.out, ctx.attr.text)

text_file = rule(
    implementation = _text_file_impl,
    attrs = {"out": attr.output(), "text": attr.string()},
)

_SourcesInfo = provider(doc = "Our C++ and CUDA files that a target compiles.", fields = ["files"])

def _sources_impl(_target, ctx):
    own = [x for x in getattr(ctx.rule.files, "srcs", []) if x.extension in ["cc", "cu"]]
    inputs = getattr(ctx.rule.attr, "srcs", []) + getattr(ctx.rule.attr, "deps", [])
    inherited = [x[_SourcesInfo].files for x in inputs if _SourcesInfo in x]
    return [_SourcesInfo(files = depset(own, transitive = inherited))]

_sources = aspect(implementation = _sources_impl, attr_aspects = ["deps", "srcs"])

def _source_lists_impl(ctx):
    lists = {}
    for target, name in ctx.attr.targets.items():
        files = target[_SourcesInfo].files.to_list()
        lists[name] = [file.owner.package + "/" + file.owner.name for file in files]
    ctx.actions.write(ctx.outputs.out, json.encode(lists))

source_lists = rule(
    doc = "Writes which sources go into each target, as JSON, without compiling them.",
    implementation = _source_lists_impl,
    attrs = {
        "out": attr.output(),
        "targets": attr.label_keyed_string_dict(aspects = [_sources]),
    },
)
