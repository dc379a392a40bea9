"""The code in the docs."""

import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ep

ROOT = pathlib.Path(__file__).parents[1]
EP = jax.P("ep")

# Optimising these small programs takes longer than running them.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
# Close comparisons need float32, for which a GPU has no fast grouped matmul.
in_float32 = pytest.mark.filterwarnings("ignore:.*grouped_matmul")


@pytest.fixture
def mesh():
    # The docs' experts come in powers of two.
    size = min(2 ** (jax.device_count().bit_length() - 1), 8)
    mesh = jax.make_mesh((size,), ("ep",), devices=jax.devices()[:size])
    with jax.set_mesh(mesh):
        yield mesh


@in_float32
def test_the_code_in_the_migration_guide(mesh):
    guide = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.S):
        exec(code, guide)
    random = np.random.default_rng(2)
    x = random.standard_normal((16, 4), np.float32)
    w = random.standard_normal((8, 4, 3), np.float32)
    is_routed = random.random((16, 8)).argsort(axis=1) < random.integers(0, 3, (16, 1))
    probs = is_routed * random.random((16, 8), np.float32)

    @quick_jit
    @jax.shard_map(in_specs=EP, out_specs=EP)
    def layers(x, is_routed, probs, w):
        expert_ids, weights = guide["from_routing_map"](is_routed, probs, 2)
        plan = jax_ep.plan(expert_ids, num_experts=8, axis_name="ep")
        rows = jax_ep.dispatch(x, plan)
        row_weights = guide["weights_by_row"](weights, expert_ids, plan, 8)
        rows = jax_ep.grouped_matmul(jnp.tanh(rows * row_weights[:, None]), w, plan.group_sizes)
        return guide["layer"](x, expert_ids, weights, w, 8), jax_ep.combine(rows, plan)

    late, early = layers(*jax.device_put((x, is_routed, probs, w), EP))
    np.testing.assert_allclose(late, np.einsum("te,th,ehf->tf", probs, x, w), atol=1e-5)
    scaled = np.tanh(probs[:, :, None] * x[:, None])
    np.testing.assert_allclose(early, np.einsum("teh,ehf->tf", scaled, w), atol=1e-5)
