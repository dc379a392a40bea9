"""Which code `grouped_matmul` is lowered to for a made-up GPU, and what it says otherwise."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_ep
from jax_ep.matmul import hopper, implementations, xla
from jax_ep.matmul.product import Product
from jax_ep.runtime import native
from tests.matmuls import (
    biased_passes,
    cube,
    draw,
    on_8_cpus,
    passes,
)


@pytest.fixture
def lower_for(monkeypatch):
    """Lowers both passes for a made-up GPU, and counts the kernels."""

    def lower(capability="9.0", hidden=64, dtype=jnp.bfloat16, run=passes, extra=(), **options):
        gpu = types.SimpleNamespace(compute_capability=capability, device_kind="X")
        monkeypatch.setattr(hopper, "_local_gpu", lambda: gpu)
        monkeypatch.setattr(hopper, "_load_kernels", lambda gpu: None)
        monkeypatch.setattr(xla, "_has_kernel", lambda *_: False)
        implementations._warn_once.cache_clear()
        rows, w, cotangent = draw(600, hidden, 128, 2, dtype)
        cotangent = cotangent.astype(options.get("preferred_element_type", dtype))
        arguments = rows, w, cotangent, np.array([3, 5]), *extra
        traced = jax.jit(functools.partial(run, **options)).trace(*arguments)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        return len(re.findall("custom_call @jax_ep_grouped_", text))

    return lower


@on_8_cpus
def test_all_three_products_lower_to_kernels(lower_for):
    repeats = pytest.warns(jax_ep.FallbackWarning, match=r"Auto axes \('data', 'tp'\) and repeats")
    with jax.set_mesh(cube(AxisType.Auto)), jax.enable_x64(), repeats:
        assert lower_for(axis_name="ep") == 3


def test_a_bias_and_strict_promotion_lower_to_kernels_too(lower_for):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert lower_for(run=biased_passes, extra=[np.ones((2, 128), np.float32)]) == 3


def test_a_float32_result_lowers_to_kernels_and_its_gradient_to_two_for_each(lower_for):
    assert lower_for(hidden=72, preferred_element_type=jnp.float32) == 5
    with pytest.warns(jax_ep.FallbackWarning, match="float16 cannot hold the gradient"):
        assert lower_for(dtype=jnp.float16, preferred_element_type=jnp.float32) == 1


def test_a_missing_extension_is_an_obstacle(monkeypatch):
    def refuse():
        raise native.KernelsUnavailable("its compiled extension could not be imported")

    gpu, x = types.SimpleNamespace(compute_capability="9.0"), jnp.ones((8, 8), jnp.bfloat16)
    monkeypatch.setattr(hopper, "_local_gpu", lambda: gpu)
    monkeypatch.setattr(native, "extension", refuse)
    assert "could not be imported" in hopper.find_obstacle(Product("weights", x.dtype, True), x, x)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"capability": "8.0"}, "need a Hopper GPU"),
        ({"dtype": jnp.float32}, "is in float32"),
        ({"hidden": 68}, "a side of 68"),
    ],
)
def test_the_slow_path_on_a_gpu_warns_once(lower_for, options, reason):
    with pytest.warns(jax_ep.FallbackWarning, match=reason) as caught:
        assert lower_for(**options) == 0
    assert len(caught) == 1
