"""`grouped_matmul` against NumPy, in one process. On a Hopper GPU this runs the kernels."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep import grouped_matmul
from jax_ep.matmul import implementations
from jax_ep.matmul.grouped_matmul import _group_bounds

CPUS = jax.devices("cpu")
ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
on_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
on_8_cpus = pytest.mark.skipif(len(CPUS) < 8, reason="needs 8 CPU devices")
may_fall_back = pytest.mark.filterwarnings("ignore::jax_ep.FallbackWarning")


def draw(num_rows, hidden, features, num_groups, dtype=np.float32, seed=0):
    """Rows, weights and a cotangent of small integers, whose sums are exact in any order."""
    rng = np.random.default_rng(seed)
    shapes = (num_rows, hidden), (num_groups, hidden, features), (num_rows, features)
    return [rng.integers(-2, 3, shape, np.int8).astype(dtype) for shape in shapes]


def reference(rows, w, cotangent, sizes):
    dtype = rows.dtype
    rows, w, cotangent = (x.astype(np.float32) for x in (rows, w, cotangent))
    result, d_rows, d_w = (np.zeros_like(x) for x in (cotangent, rows, w))
    start = 0
    with np.errstate(invalid="ignore"):
        for group, size in enumerate(sizes):
            own = slice(start, start := start + max(int(size), 0))
            result[own], d_rows[own] = rows[own] @ w[group], cotangent[own] @ w[group].T
            d_w[group] = rows[own].T @ cotangent[own]
    return [x.astype(dtype) for x in (result, d_rows, d_w)]


def passes(rows, w, cotangent, sizes, multiply=grouped_matmul, **options):
    result, backward = jax.vjp(lambda rows, w: multiply(rows, w, sizes, **options), rows, w)
    return result, *backward(cotangent)


jitted_passes = jax.jit(passes, static_argnames=("axis_name", "zero_tail"))


def assert_same(actual, wanted):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(
            *(np.asarray(x).astype(np.float32) for x in (a, b)), strict=True
        )


def awkward_sizes(num_rows, num_groups):
    rng = np.random.default_rng(1)
    yield np.zeros(num_groups)
    yield np.full(num_groups, num_rows // num_groups)
    yield np.ones(num_groups)
    yield np.eye(num_groups)[-1] * num_rows
    yield np.full(num_groups, 2**31 - 1)
    yield np.resize([-7, num_rows // 3, -(2**31), 1], num_groups)
    yield np.resize([0, 0, num_rows // 7], num_groups)
    for used in (num_rows, num_rows * 3 // 4, num_rows // 8):
        yield rng.multinomial(used, rng.dirichlet(np.ones(num_groups)))


def check_all_sizes(shape, dtype):
    for seed, sizes in enumerate(awkward_sizes(shape[0], shape[3])):
        rows, w, cotangent = draw(*shape, dtype, seed)
        sizes = sizes.astype(np.int32)
        used = sum(max(int(size), 0) for size in sizes)
        rows[used:] = cotangent[used:] = w[sizes <= 0] = np.nan
        assert_same(jitted_passes(rows, w, cotangent, sizes), reference(rows, w, cotangent, sizes))


@may_fall_back
@pytest.mark.parametrize(
    ("shape", "dtype"), [((301, 128, 192, 18), jnp.bfloat16), ((5, 7, 1, 3), jnp.float32)]
)
def test_any_sizes_with_nans_in_all_that_is_unused(shape, dtype):
    check_all_sizes(shape, dtype)


@on_hopper
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 64, 64, 1), jnp.bfloat16),
        ((40, 576, 704, 6), jnp.float16),
        ((3000, 320, 704, 5), jnp.float16),
        ((2048, 64, 128, 300), jnp.bfloat16),
        ((4200, 1024, 1280, 2), jnp.bfloat16),
    ],
)
def test_kernels_at_each_kind_of_tiling(shape, dtype, monkeypatch):
    # Small shapes then take several waves too.
    monkeypatch.setattr("jax_ep.matmul.hopper.STEPS_PER_WAVE", 2)
    check_all_sizes(shape, dtype)


@on_hopper
def test_the_last_rows_of_more_than_2_to_the_31_values():
    num_rows, sizes = 300_032, np.array([299_901, 131], np.int32)
    rows, w, cotangent = draw(131, 7168, 64, 2, jnp.bfloat16)
    tall = [jnp.pad(x, ((num_rows - 131, 0), (0, 0))) for x in (rows, cotangent)]
    result, d_rows, d_w = jitted_passes(tall[0], w, tall[1], sizes)
    assert_same([result[-131:], d_rows[-131:], d_w], reference(rows, w, cotangent, [0, 131]))


@may_fall_back
def test_nans_stay_in_their_group():
    rows, w, cotangent = draw(301, 128, 192, 18, jnp.bfloat16)
    sizes = np.resize(np.array([13, 3, 30], np.int32), 18)
    rows[13:16] = cotangent[13:16] = w[1] = np.nan
    wanted = reference(rows, w, cotangent, sizes)
    assert_same(jitted_passes(rows, w, cotangent, sizes), wanted)
    result, d_rows, d_w = jitted_passes(rows, w, cotangent, sizes, zero_tail=False)
    used = sizes.sum()
    assert_same(
        [result[:used], d_rows[:used], d_w], [wanted[0][:used], wanted[1][:used], wanted[2]]
    )


def test_sizes_whose_sum_overflows():
    sizes = np.array([5, 2**32 - 1, 2**31, 2**30], np.uint32)
    bounds = jax.jit(_group_bounds, static_argnums=1)(sizes, 2**30)
    assert bounds.tolist() == [0, 5, 2**30, 2**30, 2**30]


@pytest.mark.parametrize("shape", [(0, 4, 3, 2), (5, 0, 3, 2), (5, 4, 0, 2), (5, 4, 3, 0)])
def test_empty_arrays(shape):
    arrays, sizes = draw(*shape), np.ones(shape[3], np.int8)
    assert_same(jitted_passes(*arrays, sizes), reference(*arrays, sizes))


@pytest.mark.parametrize(
    "dtypes",
    [("bfloat16", "float32"), ("float16", "bfloat16"), ("float8_e4m3fn", "float16")],
    ids=str,
)
def test_dtypes_are_promoted_as_by_ragged_dot(dtypes):
    rows, w, _ = draw(8, 4, 3, 2)
    arguments = rows.astype(dtypes[0]), w.astype(dtypes[1]), np.array([3, 4])
    wanted = jax.eval_shape(lax.ragged_dot, *arguments).dtype
    cotangent = jax.ShapeDtypeStruct((8, 3), wanted)
    actual = jax.eval_shape(passes, *arguments[:2], cotangent, arguments[2])
    assert [x.dtype for x in actual] == [wanted, *dtypes]


@may_fall_back
def test_second_derivatives_under_vmap_and_checkpoint():
    rows, w, _ = draw(12, 4, 3, 3)
    stack, sizes = np.stack([w, w[::-1]], axis=1), np.array([[5, 0, 4], [1, 8, 3]])

    def derivatives(multiply, w, sizes):
        loss = jax.checkpoint(lambda rows, w: (multiply(rows, w, sizes) ** 2).sum())
        return jax.jvp(jax.grad(loss, (0, 1)), (rows, w), (rows[::-1], w[::-1]))

    def dense(rows, w, sizes):
        groups = (jnp.arange(12)[:, None] >= jnp.cumsum(sizes)).sum(1)
        return jnp.einsum("mg,mh,ghf->mf", jax.nn.one_hot(groups, 3), rows, w)

    actual, wanted = (
        jax.jit(jax.vmap(functools.partial(derivatives, multiply), (1, 0)))(stack, sizes)
        for multiply in (grouped_matmul, dense)
    )
    assert_same(actual, wanted)


def cube(axis_type):
    return jax.make_mesh((2, 2, 2), ("data", "ep", "tp"), (axis_type,) * 3, devices=CPUS[:8])


def reference_by_halves(*arrays):
    halves = [reference(*half) for half in zip(*(np.split(x, 2) for x in arrays), strict=True)]
    return [np.concatenate(pair) for pair in zip(*halves, strict=True)]


@on_8_cpus
def test_weights_shared_by_an_axis_get_the_sum_of_its_gradients():
    rows, w, cotangent = draw(24, 4, 6, 2)
    sizes = np.array([3, 5, 0, 7])
    specs = P("data"), P(), P("data")
    with jax.set_mesh(cube(AxisType.Auto)):
        sharded = jax.shard_map(passes, in_specs=(*specs, P("data")), out_specs=(*specs[::2], P()))
        actual = jax.jit(sharded)(rows, w, cotangent, sizes)
    result, d_rows, d_w = reference_by_halves(rows, np.concatenate([w, w]), cotangent, sizes)
    assert_same(actual, [result, d_rows, d_w[:2] + d_w[2:]])


@on_8_cpus
@pytest.mark.parametrize(
    ("axis_type", "hidden", "features"),
    [(AxisType.Auto, None, None), (AxisType.Explicit, "tp", "data")],
)
def test_global_arrays_are_multiplied_shard_by_shard(axis_type, hidden, features):
    arrays = *draw(24, 4, 6, 4), np.array([3, 5, 0, 7])
    specs = P("ep", hidden), P("ep", hidden, features), P("ep", features), P("ep")
    with jax.set_mesh(cube(axis_type)):
        placed = jax.device_put(arrays, specs)
        compiled = jitted_passes.lower(*placed, axis_name="ep").compile()
        assert_same(compiled(*placed), reference_by_halves(*arrays))
    assert "all-gather" not in compiled.as_text()


@on_8_cpus
def test_an_explicit_tensor_axis_inside_a_shard_map_over_the_experts():
    arrays = *draw(24, 4, 6, 4), np.array([3, 5, 0, 7])
    specs = P("ep"), P("ep", None, "tp"), P("ep", "tp"), P("ep")
    with jax.set_mesh(cube(AxisType.Explicit)):
        multiply = jax.shard_map(
            grouped_matmul, in_specs=P("ep"), out_specs=P("ep"), axis_names={"ep"}
        )
        actual = jax.jit(functools.partial(passes, multiply=multiply))(
            *jax.device_put(arrays, specs)
        )
    assert_same(actual, reference_by_halves(*arrays))


@on_8_cpus
def test_wrong_axes_are_refused():
    rows, w, _ = draw(24, 4, 6, 2)
    sizes = np.array([3, 5])
    with pytest.raises(ValueError, match=r"set one with jax\.set_mesh"):
        grouped_matmul(rows, w, sizes, axis_name="ep")
    with jax.set_mesh(cube(AxisType.Explicit)):
        for axis_name in (None, "tp"):
            with pytest.raises(ValueError, match=r"pass axis_name=\('ep',\)"):
                grouped_matmul(jax.device_put(rows, P("ep")), w, sizes, axis_name=axis_name)
        wrong = {"pe": "use one of", ("ep", "ep"): "distinct", ("ep", "tp"): "of the 4 shards"}
        for axis_name, message in wrong.items():
            with pytest.raises(ValueError, match=message):
                grouped_matmul(rows, w, sizes, axis_name=axis_name)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rows": np.zeros(8)}, ValueError, "rows must have shape"),
        ({"w": np.zeros((2, 3, 4))}, ValueError, r"w must have shape \[groups, 4,"),
        ({"group_sizes": np.ones(3, int)}, ValueError, r"group_sizes must have shape \[2\]"),
        ({"group_sizes": np.ones(2)}, TypeError, "group_sizes must have an integer dtype"),
        ({"w": np.zeros((2, 4, 3), int)}, TypeError, "w must have a floating-point dtype"),
        ({"rows": None}, TypeError, "rows must be an array"),
        ({"zero_tail": 0}, TypeError, "zero_tail must be True or False"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    rows, w, _ = draw(8, 4, 3, 2)
    with pytest.raises(error, match=message):
        grouped_matmul(**{"rows": rows, "w": w, "group_sizes": np.ones(2, int)} | change)


@pytest.fixture
def lower_for(monkeypatch):
    """Lowers both passes for a made-up GPU, and counts the kernels."""

    def lower(capability="9.0", hidden=64, dtype=jnp.bfloat16, **options):
        gpu = types.SimpleNamespace(compute_capability=capability, core_count=3, device_kind="X")
        monkeypatch.setattr(implementations, "_local_gpu", lambda: gpu)
        implementations._warn_once.cache_clear()
        arguments = *draw(600, hidden, 128, 2, dtype), np.array([3, 5])
        traced = jax.jit(functools.partial(passes, **options)).trace(*arguments)
        return len(re.findall("@mosaic_gpu", traced.lower(lowering_platforms=("cuda",)).as_text()))

    return lower


@on_8_cpus
def test_all_three_products_lower_to_kernels(lower_for):
    repeats = pytest.warns(jax_ep.FallbackWarning, match=r"Auto axes \('data', 'tp'\) and repeats")
    with jax.set_mesh(cube(AxisType.Auto)), jax.enable_x64(), repeats:
        assert lower_for(axis_name="ep") == 3


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"capability": "8.0"}, "need a Hopper GPU"),
        ({"dtype": jnp.float32}, "is in float32"),
        ({"hidden": 72}, "a side of 72"),
    ],
)
def test_the_slow_path_on_a_gpu_warns_once(lower_for, options, reason):
    with pytest.warns(jax_ep.FallbackWarning, match=reason) as caught:
        assert lower_for(**options) == 0
    assert len(caught) == 1
