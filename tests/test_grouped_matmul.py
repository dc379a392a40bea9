"""`grouped_matmul` against NumPy, in one process. On a Hopper GPU this runs the kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_ep import grouped_matmul, row_groups
from jax_ep.matmul import groups
from tests.matmuls import (
    assert_same,
    awkward_sizes,
    biased_passes,
    biased_reference,
    cube,
    draw,
    draw_bias,
    jitted_passes,
    may_fall_back,
    on_8_cpus,
    on_hopper,
    passes,
    reference,
    reference_groups,
)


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
        ((5, 8, 8, 3), jnp.float16),
        ((40, 576, 704, 6), jnp.float16),
        ((700, 2312, 232, 32), jnp.bfloat16),
        ((3000, 320, 704, 5), jnp.float16),
        ((2048, 64, 128, 300), jnp.bfloat16),
        ((4200, 1024, 1280, 2), jnp.bfloat16),
    ],
)
def test_kernels_at_each_kind_of_tiling(shape, dtype):
    check_all_sizes(shape, dtype)


@on_hopper
@pytest.mark.parametrize("preferred", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_kernels_add_a_bias_before_rounding_to_any_result(preferred):
    rows, w, cotangent = draw(900, 2056, 392, 3, jnp.bfloat16)
    # Neither these sums nor the float32 cotangent fit in bfloat16.
    cotangent = (np.float32(cotangent) * (1 + 2**-9)).astype(preferred)
    arguments = abs(rows), abs(w), cotangent, np.array([300, 0, 555]), draw_bias(w) - 2900
    actual = jax.jit(functools.partial(biased_passes, preferred_element_type=preferred))(*arguments)
    assert_same(actual, biased_reference(*arguments))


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
    bounds = jax.jit(groups.find_bounds, static_argnums=1)(sizes, 2**30)
    assert bounds.tolist() == [0, 5, 2**30, 2**30, 2**30]


@pytest.mark.parametrize("shape", [(0, 4, 3, 2), (5, 0, 3, 2), (5, 4, 0, 2), (5, 4, 3, 0)])
def test_empty_arrays(shape):
    arrays, sizes = draw(*shape), np.ones(shape[3], np.int8)
    assert_same(jitted_passes(*arrays, sizes), reference(*arrays, sizes))
    biased = *arrays, sizes, draw_bias(arrays[1])
    assert_same(jax.jit(biased_passes)(*biased), biased_reference(*biased))
    assert_same(row_groups(sizes, shape[0]), reference_groups(sizes, shape[0]))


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


@may_fall_back
@pytest.mark.parametrize(
    ("shape", "dtype", "bias_dtype"),
    [((301, 64, 128, 18), jnp.bfloat16, jnp.float32), ((5, 7, 1, 3), jnp.float32, jnp.float16)],
)
def test_a_bias_with_any_sizes_and_nans_in_all_that_is_unused(shape, dtype, bias_dtype):
    run = jax.jit(biased_passes)
    for seed, sizes in enumerate(awkward_sizes(shape[0], shape[3])):
        rows, w, cotangent = draw(*shape, dtype, seed)
        sizes, bias = sizes.astype(np.int32), draw_bias(w, bias_dtype)
        own = reference_groups(sizes, len(rows))
        assert_same(row_groups(sizes, len(rows)), own)
        rows[own < 0] = cotangent[own < 0] = bias[~np.isin(range(len(w)), own)] = np.nan
        cotangent[own == 1] = np.nan
        arguments = rows, w, cotangent, sizes, bias
        assert_same(run(*arguments), biased_reference(*arguments))


@may_fall_back
def test_a_bias_is_added_before_rounding_and_its_gradient_is_summed_in_float32():
    rows, cotangent = np.ones((4099, 257), jnp.bfloat16), np.ones((4099, 1), jnp.bfloat16)
    arguments = rows, rows[:1, :, None], cotangent, np.array([4099]), np.float32([[-256]])
    result, _, _, d_bias = jax.jit(biased_passes)(*arguments)
    assert_same([result, d_bias], [cotangent, np.float32([[4099]])])
    assert "scatter" not in jax.jit(biased_passes).lower(*arguments).as_text()


@may_fall_back
def test_a_bias_has_second_derivatives_under_vmap():
    rows, w, _ = draw(12, 4, 3, 3)
    biases, sizes = np.stack([draw_bias(w), w[:, 0]]), np.array([5, 0, 4])
    members = np.float32(reference_groups(sizes, 12)[:, None] == range(3))

    def derivatives(multiply, bias):
        gradient = jax.grad(lambda *args: (jax.checkpoint(multiply)(*args) ** 2).sum(), (0, 1))
        primals, backward = jax.vjp(gradient, w, bias)
        return jax.jvp(gradient, (w, bias), (w[::-1], bias[::-1])), backward(primals)

    def ours(w, bias):
        return grouped_matmul(rows, w, sizes, bias=bias)

    def dense(w, bias):
        return jnp.einsum("mg,mh,ghf->mf", members, rows, w) + members @ bias

    actual, wanted = (
        jax.jit(jax.vmap(functools.partial(derivatives, f)))(biases) for f in (ours, dense)
    )
    assert_same(actual, wanted)
    assert_same(*(jax.linear_transpose(f, w, biases[0])(rows[:, :3]) for f in (ours, dense)))


@may_fall_back
@pytest.mark.parametrize(
    ("dtypes", "value", "preferred", "wanted"),
    [
        (("float8_e4m3fn", "float8_e4m3fn"), 16, None, "bfloat16"),
        (("float8_e4m3fn", "float8_e5m2"), 15, None, "bfloat16"),
        (("float8_e4m3fn", "float8_e4m3fn"), 16, "float32", "float32"),
        (("float16", "float8_e8m0fnu"), -1025, None, "float32"),
        (("bfloat16", "float8_e8m0fnu"), -3, None, "bfloat16"),
        (("float16", "bfloat16"), 1025, "float32", "float32"),
        (("float32", "float32"), 3, "bfloat16", "bfloat16"),
    ],
    ids=str,
)
def test_no_factor_loses_range_or_precision(dtypes, value, preferred, wanted):
    rows, w = np.full((3, 128), value).astype(dtypes[0]), np.ones((1, 128, 64), dtypes[1])
    result = grouped_matmul(rows, w, np.array([2]), preferred_element_type=preferred)
    assert_same(result, np.outer([value, value, 0], np.full(64, 128)).astype(wanted))


@may_fall_back
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn])
def test_float32_results_are_not_rounded_even_under_strict_promotion(dtype):
    rows, w, cotangent = draw(40, 2049, 3, 2, dtype)
    arguments = abs(rows), abs(w), np.float32(cotangent), np.array([3, 35]), draw_bias(w, dtype)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        run = functools.partial(biased_passes, preferred_element_type=jnp.float32)
        actual = jax.jit(run)(*arguments)
        assert_same(row_groups(np.uint8([1, 2]), 4), np.int32([0, 1, 1, -1]))
    assert_same(actual, biased_reference(*arguments))
    assert (actual[0] != np.float32(actual[0].astype(jnp.bfloat16))).any()


@may_fall_back
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_rows_bits_depend_on_no_other_row(dtype):
    rng = np.random.default_rng(0)
    rows, cotangent, w, bias = (
        rng.standard_normal(shape, np.float32).astype(dtype)
        for shape in [(700, 1024), (700, 320), (3, 1024, 320), (3, 320)]
    )
    run = jax.jit(lambda *arguments: biased_passes(*arguments)[:2])
    wanted = [np.asarray(x) for x in run(rows, w, cotangent, np.array([0, 700, 0]), bias)]
    for num_rows, before, size in [(1, 0, 1), (32, 3, 29), (45, 7, 33), (700, 301, 390)]:
        chosen, sizes = rng.permutation(700)[:num_rows], np.array([before, size, 2])
        actual = run(rows[chosen], w, cotangent[chosen], sizes, bias)
        own = slice(before, before + size)
        assert_same([np.asarray(x)[own] for x in actual], [x[chosen[own]] for x in wanted])


def reference_by_halves(*arrays, reference=reference):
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
@pytest.mark.parametrize(
    ("axis_type", "hidden", "features"),
    [(AxisType.Auto, None, None), (AxisType.Explicit, "tp", "data")],
)
def test_each_shard_adds_its_bias_once_and_knows_its_groups(axis_type, hidden, features):
    rows, w, cotangent = draw(24, 4, 6, 4)
    arrays = rows, w, cotangent, np.array([3, 5, -1, 70]), draw_bias(w)
    specs = P("ep", hidden), P("ep", hidden, features), P("ep", features), P("ep"), P("ep")
    with jax.set_mesh(cube(axis_type)):
        placed = jax.device_put(arrays, specs)
        actual = jax.jit(functools.partial(biased_passes, axis_name="ep"))(*placed)
        assert_same(actual, reference_by_halves(*arrays, reference=biased_reference))
        whole = row_groups(placed[3], 24, axis_name="ep")
        own = functools.partial(row_groups, num_rows=12, axis_name="ep")
        local = jax.jit(jax.shard_map(own, in_specs=P("ep"), out_specs=P("ep")))(placed[3])
    assert whole.tolist() == [0] * 3 + [1] * 5 + [-1] * 4 + [3] * 12
    assert local.tolist() == [0] * 3 + [1] * 5 + [-1] * 4 + [1] * 12
    assert whole.sharding.spec == P("ep")


@on_8_cpus
@pytest.mark.parametrize("shared", [(), (1, 4), (0, 1, 2, 4)], ids=str)
@pytest.mark.full
def test_global_arrays_under_vmap_with_an_spmd_axis(shared):
    stages = [[*draw(24, 4, 6, 4, seed=i), np.array([3, 5, i, 7])] for i in range(2)]
    stages = [[*stage, stage[1][:, 0]] for stage in stages]
    stages[1] = [stages[i not in shared][i] for i in range(5)]
    dims = [None if i in shared else 0 for i in range(5)]
    stacks = [
        a if dim is None else np.stack([a, b]) for dim, a, b in zip(dims, *stages, strict=True)
    ]
    stacks[2], dims[2] = np.stack([stage[2] for stage in stages]), 0
    wanted = [reference_by_halves(*stage, reference=biased_reference) for stage in stages]
    wanted = [np.stack(pair) for pair in zip(*wanted, strict=True)]

    @jax.jit
    def layer(rows, w, sizes, bias):
        return grouped_matmul(rows, w, sizes, bias=bias, axis_name="ep")

    def pipeline(rows, w, cotangent, sizes, bias):
        mapped = jax.vmap(layer, dims[:2] + dims[3:], spmd_axis_name="data")
        result, backward = jax.vjp(
            lambda rows, w, bias: mapped(rows, w, sizes, bias), rows, w, bias
        )
        return result, *backward(cotangent)

    with jax.set_mesh(cube(AxisType.Auto)):
        jax.jit(lambda *arrays: layer(*arrays)).trace(*stages[0][:2], *stages[0][3:])
        actual = jax.jit(pipeline)(*stacks)
        each = jax.vmap(
            functools.partial(biased_passes, axis_name="ep"), dims, spmd_axis_name="data"
        )
        assert_same(jax.jit(each)(*stacks), wanted)
    sums = [x.sum(0) if i in shared else x for i, x in zip((0, 1, 4), wanted[1:], strict=True)]
    assert_same(actual, [wanted[0], *sums])


@on_8_cpus
def test_wrong_arguments_of_row_groups_are_named():
    sizes = np.array([3, 5])
    with jax.set_mesh(cube(AxisType.Explicit)):
        for arguments, error, message in [
            ((sizes[None], 4), ValueError, "group_sizes must have shape"),
            ((sizes / 2, 4), TypeError, "integer dtype"),
            ((sizes, -1), ValueError, "num_rows must be at least 0"),
            ((sizes, 2**31), ValueError, "num_rows must be less than"),
            ((jax.device_put(sizes, P("ep")), 4), ValueError, r"pass axis_name=\('ep',\)"),
        ]:
            with pytest.raises(error, match=message):
                row_groups(*arguments)
        with pytest.raises(ValueError, match="num_rows must be a multiple of the 2 shards"):
            row_groups(sizes, 5, axis_name="ep")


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
        ({"bias": np.zeros(3)}, ValueError, r"bias must have shape \[2, 3\]"),
        ({"bias": np.zeros((2, 3), int)}, TypeError, "bias must have a floating-point dtype"),
        ({"preferred_element_type": int}, TypeError, "preferred_element_type must be a signed"),
        ({"preferred_element_type": "float8_e8m0fnu"}, TypeError, "must be a signed"),
        ({"preferred_element_type": "wide"}, TypeError, "preferred_element_type must be a dtype"),
        ({"zero_tail": 0}, TypeError, "zero_tail must be True or False"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    rows, w, _ = draw(8, 4, 3, 2)
    with pytest.raises(error, match=message):
        grouped_matmul(**{"rows": rows, "w": w, "group_sizes": np.ones(2, int)} | change)
