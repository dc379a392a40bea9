"""The implementation made of `lax.ragged_dot_general`: its values, and when it is chosen."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep.matmul import any_device, hopper, implementations, xla
from jax_ep.matmul.product import FACTORS, Product
from tests.matmuls import assert_same, biased_passes, draw, draw_bias, passes

BFLOAT16, CPUS = np.dtype(jnp.bfloat16), jax.devices("cpu")


@pytest.mark.parametrize("sums", [np.float32, None], ids=["tpu", "cudnn"])
@pytest.mark.parametrize("name", FACTORS)
def test_values_are_those_of_the_loops(name, sums, monkeypatch):
    def as_in_cudnn(left, right, sizes, *others, ragged_dot=lax.ragged_dot_general):
        return ragged_dot(left, right, sizes.at[-1].add(len(left) - sizes.sum()), *others)

    if sums is None:
        monkeypatch.setattr(lax, "ragged_dot_general", as_in_cudnn)
    product = Product(name, BFLOAT16, zero_tail=True)
    ours = jax.jit(functools.partial(xla.multiply, product, sums=sums))
    loops = jax.jit(functools.partial(any_device.multiply, product, window=8))
    for bounds in np.int32([[0, 9, 9, 40], [0, 0, 7, 21], [5, 11, 30, 33], [6, 6, 6, 6]]):
        # Sums near 450 do not fit bfloat16, so a bias that came after the rounding would show.
        rows, w, cotangent = map(abs, draw(40, 312, 8, 3, BFLOAT16))
        for x in rows, cotangent:
            x[: bounds[0]] = x[bounds[-1] :] = np.nan
        factors = [x for x, y in zip((rows, w, cotangent), FACTORS, strict=True) if y != name]
        bias = [draw_bias(w) - 450] if name == "outputs" and sums else []
        start = 0 if name == "weights" else bounds[0]
        assert_same(*(np.asarray(f(*factors, bounds, *bias))[start:] for f in (ours, loops)))


def count_ragged_dots(platform, run=passes, dtype=BFLOAT16, hidden=16, **options):
    rows, w, cotangent = draw(24, hidden, 8, 2, dtype)
    result = jax.eval_shape(
        functools.partial(jax_ep.grouped_matmul, **options), rows, w, np.int32([3, 5])
    )
    arguments = rows, w, cotangent.astype(result.dtype), np.int32([3, 5])
    arguments += (draw_bias(w),) * (run is biased_passes)
    traced = jax.jit(functools.partial(run, **options)).trace(*arguments)
    return traced.lower(lowering_platforms=(platform,)).as_text().count('chlo.ragged_dot"')


def test_a_tpu_gets_ragged_dot_for_bfloat16_and_float32():
    assert count_ragged_dots("tpu", biased_passes) == 3
    assert count_ragged_dots("tpu", dtype=jnp.float32) == 3
    assert count_ragged_dots("tpu", dtype=jnp.float16) == 0
    eight, sixteen = (jax.ShapeDtypeStruct((8, 8), t) for t in (jnp.float8_e4m3fn, BFLOAT16))
    for find_obstacle in xla.find_tpu_obstacle, xla.find_cudnn_obstacle:
        assert "bfloat16" in find_obstacle(Product("weights", BFLOAT16, True), eight, sixteen)


@pytest.mark.parametrize(
    ("in_cudnn", "options", "count"),
    [
        (FACTORS, {}, 3),
        (("outputs", "inputs"), {"dtype": jnp.float16}, 2),
        ((), {}, 0),
        (FACTORS, {"run": biased_passes}, 2),
        (FACTORS, {"preferred_element_type": jnp.float32}, 0),
        (FACTORS, {"hidden": 12}, 0),
    ],
)
def test_another_gpu_gets_ragged_dot_only_where_cudnn_serves_it(
    in_cudnn, options, count, monkeypatch
):
    gpu = types.SimpleNamespace(compute_capability="8.0", device_kind="A100")
    monkeypatch.setattr(hopper, "_local_gpu", lambda: gpu)
    monkeypatch.setattr(xla, "_has_kernel", lambda platform, name, dtype: name in in_cudnn)
    implementations._warn_once.cache_clear()
    with pytest.warns(jax_ep.FallbackWarning, match="need a Hopper GPU") as caught:
        assert count_ragged_dots("cuda", **options) == count
    assert any("cuDNN" in str(warning.message) for warning in caught) == (count > 0)


@pytest.mark.skipif(len(CPUS) < 4, reason="needs 4 CPU devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_xla_can_be_asked_and_ragged_dot_can_run(axis_type, monkeypatch):
    answers, samples = [], []

    def ask(product, *factors):
        answers.append(xla._has_kernel.__wrapped__("cpu", product.name, product.dtype))

    def compile_sample(*arguments, original=xla._compile_sample):
        samples.append(original(*arguments))
        return samples[-1]

    monkeypatch.setattr(xla, "_compile_sample", compile_sample)
    multiply = functools.partial(xla.multiply, sums=np.float32)
    arrays = *draw(24, 4, 6, 4), np.int32([3, 5, 0, 7])
    specs = P("ep"), P("ep", None, "tp"), P("ep", "tp"), P("ep")
    with jax.set_mesh(jax.make_mesh((2, 2), ("ep", "tp"), (axis_type,) * 2, devices=CPUS[:4])):
        placed = jax.device_put(arrays, specs)
        wanted = jax.jit(functools.partial(passes, axis_name="ep"))(*placed)
        monkeypatch.setattr(
            implementations, "TABLE", [implementations.Implementation("cpu", multiply, ask)]
        )
        assert_same(jax.jit(functools.partial(passes, axis_name="ep"))(*placed), wanted)
    assert answers == [False] * 3  # A CPU multiplies every row by every matrix.
    assert len(samples) == 3 and not any("num_partitions" in text for text in samples)


def test_xla_has_a_kernel_if_it_compiles_a_ragged_dot_and_keeps_it(monkeypatch):
    ask = functools.partial(xla._has_kernel.__wrapped__, name="outputs", dtype=BFLOAT16)
    assert not ask("absent")
    product = jax.jit(functools.partial(xla._ragged_dot, "outputs", BFLOAT16))
    traced = product.trace(*draw(8, 8, 8, 2, BFLOAT16)[:2], np.int32([3, 5]))
    whole = traced.lower(lowering_platforms=("cuda",)).as_text("hlo")
    monkeypatch.setattr(xla, "_compile_sample", lambda *_: whole)
    assert ask("cuda")
