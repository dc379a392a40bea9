"""`Config(overlap=True)`: the same bits, and work that is scheduled during the exchanges."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ep
from jax_ep.runtime import build
from jax_ep.runtime.native import KernelsUnavailable
from tests import host_kernels
from tests.harness import (
    Ranks,
    assert_same_bits,
    check_all_passes,
    draw_ids,
    draw_integers,
    find_neighbours,
)

# Off Hopper, the products are loops.
pytestmark = pytest.mark.filterwarnings("ignore:jax_ep.grouped_matmul .* need a Hopper")


def skip_without_overlap(backend):
    if backend != "cuda" or jax.default_backend() != "gpu" or jax.__version_info__ < (0, 11, 1):
        pytest.skip("overlap needs the kernels, a GPU and jax 0.11.1")


def test_overlapping_calls_of_every_kind_are_exact(backend, configure):
    if not host_kernels.is_installed():
        skip_without_overlap(backend)
    configure(overlap=True)
    ranks = Ranks.all(backend)
    ids = draw_ids(np.random.default_rng(0), ranks, 37, 3, 2 * ranks.size)
    check_all_passes(ranks, ids, 2 * ranks.size, hidden=128)


@pytest.mark.parametrize("commands", ["", "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,COLLECTIVES"])
@pytest.mark.parametrize("hides_latency", [False, True])
def test_overlapping_micro_batches_changes_no_bit(backend, configure, hides_latency, commands):
    skip_without_overlap(backend)
    ranks = Ranks.all(backend)
    random = np.random.default_rng(0)
    ids = [ranks.place(draw_ids(random, ranks, 256, 4, 2 * ranks.size)) for _ in "ABC"]
    xs = [ranks.place(draw_integers(random, (ranks.size, 256, 512))) for _ in "ABC"]

    def micro_batch(ids, x):
        plan = ranks.plan(ids, 2 * ranks.size, capacity_factor=1.5)
        y, undo = jax.vjp(lambda x: jax_ep.combine(jnp.sin(jax_ep.dispatch(x, plan)), plan), x)
        return y, undo(y)

    def compile_step():
        options = {
            "xla_gpu_enable_latency_hiding_scheduler": hides_latency,
            "xla_gpu_enable_command_buffer": commands,
            "xla_gpu_graph_min_graph_size": 1,
        }
        step = ranks.shard(lambda ids, xs: list(map(micro_batch, ids, xs)))
        return jax.jit(step).lower(ids, xs).compile(options)

    wanted = jax.block_until_ready(compile_step()(ids, xs))
    configure(overlap=True)
    step = compile_step()
    called, main = step.as_text().split("\nENTRY ")
    assert called.count('target="jax_ep_') == 3 * 5
    assert 'target="jax_ep_' not in main
    assert '_xla_stream_annotation="collective"' in main
    for results in [step(ids, xs) for _ in range(20)]:
        assert_same_bits(results, wanted)


def test_overlapping_work_is_scheduled_during_an_exchange(backend, configure):
    """The work frees memory, so a scheduler that only saves memory would do it first."""
    skip_without_overlap(backend)
    configure(overlap=True)
    ranks = Ranks.all(backend)

    def step(ids, x):
        x, copies, plan = lax.optimization_barrier((x, x.repeat(9, 0), ranks.plan(ids, ranks.size)))
        return copies.max(axis=1), jax_ep.dispatch(x, plan)

    arrays = np.zeros((ranks.size, 64, 2), np.int32), np.ones((ranks.size, 64, 512), np.float32)
    lowered = jax.jit(ranks.shard(step)).lower(*map(ranks.place, arrays))
    compiled = lowered.compile({"xla_gpu_enable_latency_hiding_scheduler": True})
    schedule = compiled.as_text().split("\nENTRY ")[1]
    start, done = (schedule.rindex(f" call-{end}(") for end in ("start", "done"))
    assert '/reduce_max"' in schedule[start:done]


def draw_mlp(ranks):
    """Enough rows for three chunks, and more of them for the first ranks."""
    random, size = np.random.default_rng(0), ranks.size
    ids = np.minimum(*(draw_ids(random, ranks, 800, 4, 2 * size) for _ in "AB"))
    shapes = {"gate": (32, 16), "up": (32, 16), "down": (16, 32), "up_bias": (16,)}
    params = {key: random.standard_normal((size, 2, *s), np.float32) for key, s in shapes.items()}
    x = random.standard_normal((size, 800, 32)).astype(jnp.bfloat16)
    return jax.tree.map(ranks.place, (ids, x, random.random(ids.shape, np.float32), params))


def lower_mlp(ranks, arrays, **options):
    def passes(ids, x, weights, params):
        where = {"num_experts": 2 * ranks.size, "axis_name": "ep", "backend": ranks.backend}
        layer = functools.partial(jax_ep.moe_mlp, **where, **options)
        y, undo = jax.vjp(lambda x, *others: layer(x, ids, *others), x, weights, params)
        return y, undo(y)

    return jax.jit(ranks.shard(passes)).lower(*arrays)


@pytest.mark.parametrize(
    "options",
    [
        {"capacity_factor": 1e9},
        {"capacity_factor": 0.9, "alignment": 8},
        {"capacity_factor": 1e9, "compute_dtype": jnp.float8_e4m3fn, "spare_experts": 1},
    ],
    ids=["one round", "padded rounds", "fp8 and lending"],
)
def test_overlap_changes_no_bit_of_moe_mlp(backend, configure, options):
    if backend == "cuda" and not host_kernels.is_installed():
        skip_without_overlap(backend)
    ranks = Ranks.all(backend)
    arrays = draw_mlp(ranks)
    wanted = jax.block_until_ready(lower_mlp(ranks, arrays, **options).compile()(*arrays))
    configure(overlap=True)
    assert_same_bits(lower_mlp(ranks, arrays, **options).compile()(*arrays), wanted)
    assert all(
        np.isfinite(np.float32(x.addressable_data(0))).all() for x in jax.tree.leaves(wanted)
    )


@pytest.mark.filterwarnings("ignore:jax_ep.* because a test says so")
def test_overlap_and_lending_go_on_without_the_kernels(backend, configure, monkeypatch):
    """XLA could not schedule its own collectives in a step that is on its communication stream."""
    skip_without_overlap(backend)

    def refuse(*arguments, **options):
        raise KernelsUnavailable("a test says so")

    monkeypatch.setattr(build, "check_device", refuse)
    ranks, options = Ranks.all("auto"), {"capacity_factor": 1e9, "spare_experts": 1}
    arrays = draw_mlp(ranks)
    wanted = jax.block_until_ready(lower_mlp(ranks, arrays, **options).compile()(*arrays))
    configure(overlap=True)
    assert_same_bits(lower_mlp(ranks, arrays, **options).compile()(*arrays), wanted)


@pytest.mark.parametrize("dtype", [None, jnp.float8_e4m3fn])
@pytest.mark.parametrize("spare", [0, 1])
def test_moe_mlp_has_a_product_during_all_but_three_exchanges(backend, configure, spare, dtype):
    skip_without_overlap(backend)
    ranks = Ranks.all(backend)
    if ranks.size == 1 or jax.local_devices()[0].compute_capability != "9.0":
        pytest.skip("needs several ranks on Hopper")
    if spare and find_neighbours(ranks.mesh).sum() == ranks.size:
        pytest.skip("needs two ranks in one NVLink domain")
    configure(overlap=True)
    options = {"capacity_factor": 1e9, "spare_experts": spare, "compute_dtype": dtype}
    text = lower_mlp(ranks, draw_mlp(ranks), **options).compile().as_text()
    spans = re.findall(r" call-start\((.*?) call-done\(", text.split("\nENTRY ")[1], re.DOTALL)
    are_hidden = ["jax_ep_grouped" in span for span in spans]
    # With a spare expert, the rows are too few for a third chunk.
    forward = [False, *[True] * (3 if spare else 4), False]
    backward = [False, *[True] * (3 + spare)]
    assert are_hidden[1 + spare :] == forward + backward  # The counts and plan come first.
