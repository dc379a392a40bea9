workspace(name = "jax_ep")

load("//bazel:repositories.bzl", "jax_ep_dependencies", "jax_ep_offline_rules")

jax_ep_offline_rules()

jax_ep_dependencies()
