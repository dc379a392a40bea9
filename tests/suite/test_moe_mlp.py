"""`moe_mlp` on several ranks and axes, in several rounds. tests/test_mlp.py has its activations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ep
from tests.harness import assert_close, assert_same_bits, place
from tests.suite.test_global_arrays import (
    compile_unmerged,
    moves_added_by_xla,
)
from tests.suite.test_moe import jit, on_one_device
from tests.suite.test_moe_shapes import both_axis_types, make_mesh

HIDDEN, WIDTH, TOP_K, TOKENS = 24, 16, 2, P(("fsdp", "ep"))
# Off Hopper, the products are loops.
pytestmark = pytest.mark.filterwarnings("ignore:jax_ep.grouped_matmul .* need a Hopper")


class Case:
    """Sparse small integers and `relu2`, so that every sum is exact in float16."""

    def __init__(self, backend, mesh):
        random, num_experts = np.random.default_rng(0), 2 * mesh.shape["ep"]
        self.mesh, leading = mesh, (mesh.size, 5)
        self.where = {"num_experts": num_experts, "axis_name": "ep", "backend": backend}

        def draw(*shape, dtype=np.float32, density=0.2):
            signs = random.choice([-1, 1], shape)
            return (signs * (random.random(shape) < density)).astype(dtype)

        self.ids = random.integers(-1, min(3, num_experts), (*leading, TOP_K), np.int32)
        self.x, self.cotangent = draw(2, *leading, HIDDEN, dtype=np.float16)
        self.weights = draw(*self.ids.shape, density=1)
        self.params = {
            "up": draw(num_experts, HIDDEN, WIDTH),
            "down": draw(num_experts, WIDTH, HIDDEN, dtype=np.float16),
            "up_bias": draw(num_experts, WIDTH),
            "down_bias": draw(num_experts, HIDDEN, density=0.6),
        }

    def layer(self, ids, x, weights, params, **options):
        options = {"activation": "relu2", "capacity_factor": 0.5} | options
        return jax_ep.moe_mlp(x, ids, weights, params, **self.where, **options)

    def dense(self, ids, x, weights, params):
        own = jax.tree.map(lambda array: array.astype(jnp.float32)[ids], params)
        up = jnp.einsum("bth,btkhf->btkf", x.astype(jnp.float32), own["up"]) + own["up_bias"]
        rows = jnp.einsum("btkf,btkfh->btkh", jax.nn.relu(up) ** 2, own["down"]) + own["down_bias"]
        return jnp.einsum("btk,btkh->bth", weights * (ids >= 0), rows).astype(x.dtype)

    def check(self, layer, specs):
        """Returns the compiled program."""

        def passes(layer, ids, x, weights, cotangent, params):
            y, undo = jax.vjp(functools.partial(layer, ids), x, weights, params)
            return y, undo(cotangent)

        arrays = self.ids, self.x, self.weights, self.cotangent
        placed = [place(array, self.mesh, TOKENS) for array in arrays]
        params = {key: place(array, self.mesh, specs[key]) for key, array in self.params.items()}
        with jax.set_mesh(self.mesh):
            compiled = compile_unmerged(functools.partial(passes, layer), *placed, params)
            actual = compiled(*placed, params)
        wanted = on_one_device(jit(functools.partial(passes, self.dense)), *arrays, self.params)
        assert all(0 < np.abs(array).max() < 2048 for array in jax.tree.leaves(wanted))
        assert_close(actual, wanted)
        assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, actual, wanted))
        return compiled


def split_over(fsdp, tensor):
    matrices = {"up": P("ep", fsdp, tensor), "down": P("ep", tensor, fsdp)}
    return matrices | {"up_bias": P("ep", tensor), "down_bias": P("ep")}


@both_axis_types
@pytest.mark.full
def test_matrices_are_gathered_along_fsdp_and_stay_split_along_tensor(backend, axis_type):
    mesh = make_mesh(("tensor", "fsdp", "ep"), axis_type)
    case = Case(backend, mesh)
    compiled = case.check(case.layer, split_over("fsdp", "tensor"))
    width = WIDTH // mesh.shape["tensor"]
    gathers = [line for line in moves_added_by_xla(compiled) if " all-gather" in line]
    shapes = f"[2,{HIDDEN},{width}]", f"[2,{width},{HIDDEN}]"
    assert all(any(shape in line.split(" all-gather")[0] for shape in shapes) for line in gathers)
    assert len(gathers) == 2 * (mesh.shape["fsdp"] > 1)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.full
def test_feature_axes_inside_shard_map_under_scan_and_checkpoint(backend, check_vma):
    case = Case(backend, make_mesh(("tensor", "fsdp", "ep"), AxisType.Auto))
    specs = split_over(None, "tensor")

    def layer(ids, x, weights, params):
        @jax.checkpoint
        def step(total, share):
            return total + share * case.layer(ids, x, weights, params, feature_axes="tensor"), None

        return jax.lax.scan(step, 0 * x, np.float16([2, -1]))[0]

    in_specs = TOKENS, TOKENS, TOKENS, specs
    case.check(
        jax.shard_map(layer, in_specs=in_specs, out_specs=TOKENS, check_vma=check_vma), specs
    )


@pytest.mark.parametrize(
    ("axis_type", "capacity_factor"),
    [(AxisType.Explicit, None), (AxisType.Auto, 0.5)],
    ids=["one exchange", "rounds"],
)
@pytest.mark.full
def test_copies_and_borrowed_experts_beside_fsdp_and_tensor_axes(
    backend, axis_type, capacity_factor
):
    mesh = make_mesh(("tensor", "fsdp", "ep"), axis_type)
    case = Case(backend, mesh)
    case.ids %= 2  # So the first rank is the busiest, even with a copy elsewhere.
    slots = np.append(np.arange(2 * mesh.shape["ep"]), [-1] * (mesh.shape["ep"] - 1) + [1])

    def layer(ids, x, weights, params):
        moved = jax_ep.move_experts(params, slots, axis_name="ep", backend=backend)
        options = {"slots": slots, "spare_experts": 1, "capacity_factor": capacity_factor}
        return case.layer(ids, x, weights, moved, **options)

    case.check(layer, split_over("fsdp", "tensor"))


@pytest.mark.full
def test_borrowed_experts_under_vmap_over_an_explicit_axis(backend):
    case = Case(backend, make_mesh(("fsdp", "ep"), AxisType.Explicit))
    if (members := case.mesh.shape["fsdp"]) == 1:  # JAX cannot index in such a batch.
        pytest.skip("needs a multiple of 4 devices")

    def layer(ids, x, weights, params):
        def member(*arrays):
            return case.layer(*arrays, params, spare_experts=1, capacity_factor=1e9)

        batch = [
            jnp.reshape(a, (members, -1, a.shape[-1]), out_sharding=P("fsdp", "ep"))
            for a in (ids, x, weights)
        ]
        return jnp.reshape(jax.vmap(member)(*batch), x.shape, out_sharding=TOKENS)

    case.check(layer, split_over(None, None))


@pytest.mark.full
def test_a_tokens_bits_do_not_depend_on_the_rounds_also_in_fp8_on_the_wire(backend):
    mesh, random = make_mesh(("ep",), AxisType.Auto), np.random.default_rng(0)
    case = Case(backend, mesh)
    shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    params = {k: random.standard_normal((2 * mesh.size, *s), np.float32) for k, s in shapes.items()}
    x = random.standard_normal(case.x.shape).astype(jnp.bfloat16)

    def run(ids, x, weights, params):
        def passes(**options):
            layer = functools.partial(case.layer, ids, activation="swiglu", **options)
            y, undo = jax.vjp(lambda x, weights: layer(x, weights, params), x, weights)
            return y, *undo(x)

        in_fp8 = functools.partial(passes, wire_dtype=jnp.float8_e4m3fn)
        return in_fp8(), in_fp8(capacity_factor=1e9), passes(capacity_factor=1e9)

    arrays = case.ids, x, case.weights, params
    with jax.set_mesh(mesh):
        several, one, exact = jit(run)(*jax.tree.map(lambda a: place(a, mesh, P("ep")), arrays))
    assert_same_bits(several[0], one[0])
    assert_close(several, one)
    for ours, theirs in zip(one, exact, strict=True):
        ours, theirs = (np.float32(array.addressable_data(0)) for array in (ours, theirs))
        assert 0 < np.abs(ours - theirs).max() < 0.25 * np.abs(theirs).max()


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.full
def test_fp8_products_in_rounds_under_scan_give_the_bits_of_one_device(backend, check_vma):
    mesh, random = make_mesh(("ep",), AxisType.Auto), np.random.default_rng(0)
    case = Case(backend, mesh)
    ids = case.ids[..., :1]  # With one expert for each token, no sum depends on the ranks.
    x = random.standard_normal((*ids.shape[:2], 144)).astype(jnp.bfloat16)
    up, down = random.standard_normal((2, 2 * mesh.size, 144, WIDTH), np.float32)
    params = {"up": up, "down": (down.mT.astype(jnp.float8_e4m3fn), abs(down[:, :1, :2]))}

    def passes(ids, x, params, **options):
        def step(x, _):
            return case.layer(
                ids, x, None, params, compute_dtype=jnp.float8_e4m3fn, **options
            ), None

        y, undo = jax.vjp(lambda x: jax.lax.scan(step, x, length=1)[0], x)
        return y, *undo(x * 2.0**-40)

    mapped = jax.shard_map(passes, in_specs=P("ep"), out_specs=P("ep"), check_vma=check_vma)
    with jax.set_mesh(mesh):
        actual = jit(mapped)(*jax.tree.map(lambda a: place(a, mesh, P("ep")), (ids, x, params)))
    with jax.set_mesh(jax.sharding.Mesh(jax.local_devices()[:1], ("ep",))):
        case.where["backend"] = "xla"
        wanted = jax.device_get(jit(functools.partial(passes, capacity_factor=1))(ids, x, params))
    assert all(np.float32(array).any() for array in wanted)
    assert_close(actual, wanted)
