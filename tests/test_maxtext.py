"""examples/maxtext_moe.py against MaxText's own layer, on MaxText's mesh. `.ci/peers` runs this.

XLA has no `ragged_all_to_all` for CPUs, so MaxText's layer runs with `use_ring_of_experts`.
"""

import collections
import contextlib
import functools
import importlib.util
import os
import pathlib
import re
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ep

HAS_MAXTEXT = importlib.util.find_spec("maxtext") is not None
if HAS_MAXTEXT:
    os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # MaxText then calls no cloud service.
    with warnings.catch_warnings(action="ignore"):
        from flax import linen, nnx
        from maxtext.configs import pyconfig
        from maxtext.layers import initializers, moe
        from maxtext.models import qwen3
        from maxtext.trainers.pre_train import train
        from maxtext.utils import maxtext_utils, model_creation_utils, sharding

        from examples import maxtext_moe

# The tests skip one by one, because pytest fails a run that collects none.
pytestmark = [
    pytest.mark.skipif(not HAS_MAXTEXT, reason="needs MaxText: see .ci/peers"),
    pytest.mark.skipif(len(jax.local_devices()) != 8, reason="needs 8 devices"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the HLO for CPUs"),
    pytest.mark.filterwarnings(r"ignore::DeprecationWarning:(maxtext|flax)\."),
]

# No two are alike, whole or split, so that a shape in the HLO tells which array it is.
BATCH, HIDDEN, WIDTH, EXPERTS = 16, 48, 40, 8
SETTINGS = {
    "run_name": "test",
    "base_output_directory": "unused",
    "override_model_config": True,
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "log_config": False,
    "jax_cache_dir": "",
    "hardware": "cpu",
    "attention": "dot_product",
    "megablox": False,
    "use_ring_of_experts": True,
    "dtype": "float32",
    "per_device_batch_size": BATCH // 8,
    "max_target_length": 28,
    "max_prefill_predict_length": 4,
    "base_emb_dim": HIDDEN,
    "base_mlp_dim": WIDTH,
    "base_moe_mlp_dim": WIDTH,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 3,
    "load_balance_loss_weight": 1.0,
    "ici_fsdp_parallelism": 1,
}
QWEN3 = {"model_name": "qwen3-30b-a3b"}
MIXTRAL = {"decoder_block": "mixtral"}
GPT_OSS = {"model_name": "gpt-oss-20b"}
DEEPSEEK = {
    "model_name": "deepseek3-tiny",
    "n_routing_groups": 4,
    "topk_routing_group": 2,
    "routed_bias_update_rate": 0.01,
}


def on(**sizes):
    return {f"ici_{name}_parallelism": size for name, size in sizes.items()}


# The meshes, on which the collectives are checked too.
MESHES = {
    "fsdp": MIXTRAL | on(expert=4, fsdp=2),
    "tensor": GPT_OSS | on(expert=4, tensor=2),
    "context": DEEPSEEK | on(expert=4, context=2),
    # With over 256 tokens a rank, the layer has its loop of rounds.
    "mixed_long": QWEN3 | on(expert=2, fsdp=2, tensor=2) | {"max_target_length": 72},
    "mixed_explicit": QWEN3 | on(expert=2, context=2, tensor=2) | {"shard_mode": "explicit"},
}


def make_config(settings):
    base = pathlib.Path(pyconfig.__file__).with_name("base.yml")
    return pyconfig.initialize(["", str(base)], **SETTINGS | settings)


@contextlib.contextmanager
def as_in_the_trainer(config):
    mesh = maxtext_utils.get_mesh_from_config(config)
    flag = "jax_remove_size_one_mesh_axis_from_type"
    before = getattr(jax.config, flag)
    jax.config.update(flag, config.remove_size_one_mesh_axis_from_type)
    try:
        with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
            yield mesh
    finally:
        jax.config.update(flag, before)


def make_layer(cls, config, mesh):
    init = initializers.nd_dense_init(1.0, "fan_in", "normal")
    top_k, axes = config.num_experts_per_tok, ("embed_router", None)
    return cls(config, EXPERTS, top_k, mesh, init, axes, nnx.Rngs(0), WIDTH, dtype=config.dtype)


def place(array, mesh, *logical_axes):
    spec = sharding.logical_to_mesh_axes(logical_axes, mesh)
    return jax.device_put(array, jax.NamedSharding(mesh, spec))


def randomize(make, mesh, scale):
    """The module's definition, its parameters and its other variables, with no bias left at 0."""
    definition, *states = nnx.split(nnx.eval_shape(make), nnx.Param, ...)
    random = np.random.default_rng(0)

    def fill(variable):
        shape, dtype = variable.shape, variable.dtype
        if isinstance(variable, nnx.RngKey):
            value = jax.random.split(jax.random.key(0), shape)
        else:
            value = (scale * random.normal(size=shape)).astype(dtype)
        axes = variable.get_metadata().get("out_sharding") or ()
        return variable.replace(place(value, mesh, *axes))

    return definition, *jax.tree.map(fill, states, is_leaf=lambda x: isinstance(x, nnx.Variable))


def run_layer(cls, config, inputs=None):
    """The layer's results and gradients, and its HLO."""
    with as_in_the_trainer(config) as mesh:
        make = functools.partial(make_layer, cls, config, mesh)
        # This is large enough for gpt-oss's clipping to act.
        definition, params, others = randomize(make, mesh, scale=0.5)
        shape = 2, BATCH, config.max_target_length, HIDDEN
        x, dy = (
            place(array, mesh, "activation_batch", "activation_norm_length", "activation_embed")
            for array in np.random.default_rng(1).normal(size=shape).astype(np.float32)
        )

        def objective(params, x, others, dy):
            layer = nnx.merge(definition, params, others, copy=True)
            y, loss, updates = layer(x, model_mode="train", **inputs or {})
            # The factor gives the load-balance loss a good share of the router's gradient.
            total = jnp.sum(y * dy) + (0 if loss is None else 1e4 * loss)
            return total, {"y": y, "loss": loss, "updates": updates}

        shardings = jax.tree.map(lambda array: array.sharding, (params, x))
        step = jax.jit(jax.grad(objective, (0, 1), has_aux=True), out_shardings=(shardings, None))
        compiled = step.lower(params, x, others, dy).compile()
        (dparams, dx), results = compiled(params, x, others, dy)
    return results | {"dx": dx, "dparams": dparams}, compiled.as_text()


def assert_same(ours, stock, tolerance=5e-6):
    """Each element, to within `tolerance` of its array's largest."""
    if stock["loss"] is not None:  # MaxText calls it replicated, but each device has its own.
        losses = [np.float32(shard.data) for shard in stock["loss"].addressable_shards]
        stock = stock | {"loss": np.mean(losses).astype(stock["loss"].dtype)}
    ours, stock = (dict(jax.tree.leaves_with_path(tree)) for tree in (ours, stock))
    assert ours.keys() == stock.keys()
    for path, wanted in stock.items():
        name = jax.tree_util.keystr(path)
        assert (ours[path].shape, ours[path].dtype) == (wanted.shape, wanted.dtype), name
        got, wanted = np.float64(ours[path]), np.float64(wanted)
        bound = tolerance * np.abs(wanted).max()
        np.testing.assert_allclose(got, wanted, 0, bound, equal_nan=False, err_msg=name)


def compare(settings, inputs=None):
    config = make_config(settings)
    ours, hlo = run_layer(maxtext_moe.RoutedMoE, config, inputs)
    stock, stock_hlo = run_layer(moe.RoutedMoE, config, inputs)
    assert "jax_ep_combine" in hlo and "jax_ep_combine" not in stock_hlo
    assert_same(ours, stock)
    return config, ours, hlo


def find_collectives(hlo):
    """Counts (operation, shape of a result, whether it is one of jax_ep's exchanges)."""
    pattern = r" = (.*) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-\w+)\((.*)"
    return collections.Counter(
        (operation, tuple(map(int, re.findall(r"\d+", sizes))), "jax_ep_" in rest)
        for results, operation, rest in re.findall(pattern, hlo)
        for sizes in re.findall(r"\[([\d,]*)\]", results)
    )


def assert_moves_only_what_it_must(config, hlo):
    ranks, fsdp, context, tensor = (
        getattr(config, f"ici_{name}_parallelism")
        for name in ("expert", "fsdp", "context", "tensor")
    )
    batch, length = BATCH // ranks // fsdp, config.max_target_length // context
    tokens, top_k = batch * length, config.num_experts_per_tok
    up = EXPERTS // ranks, HIDDEN, WIDTH // tensor
    down = EXPERTS // ranks, WIDTH // tensor, HIDDEN
    found = find_collectives(hlo)

    # The `xla` backend's exchanges carry the tokens of one expert group, and of no other.
    exchanged = {(operation, shape) for operation, shape, is_ours in found if is_ours}
    assert {key for key in exchanged if key[1][-1:] == (HIDDEN,)} == {
        ("all-gather", (ranks * tokens, HIDDEN)),
        ("all-to-all", (1, tokens, HIDDEN)),
    }, "exchanges"

    expected = collections.Counter()
    if fsdp * context > 1:  # A device's own experts and share of F, once for both passes.
        for operation in "all-gather", "all-reduce":
            expected.update([(operation, up), (operation, up), (operation, down)])
    if tensor > 1:  # A device's own tokens: x and dy are made whole, and y and dx are summed.
        own = batch, length, HIDDEN
        expected["all-gather", own] = expected["all-reduce", own] = 2
    # What is left may be no larger than the router's matrix, or come from its logits.
    small = {(batch, length, EXPERTS), (batch, length, top_k)}
    large = {
        (operation, shape): count
        for (operation, shape, is_ours), count in found.items()
        if not is_ours and np.prod(shape) > HIDDEN * EXPERTS
        if not (operation == "all-reduce" and shape in small)
    }
    assert large == expected, "other collectives"


@pytest.mark.parametrize("name", MESHES)
def test_results_gradients_and_collectives(name):
    config, results, hlo = compare(MESHES[name])
    assert results["loss"] > 0
    assert (results["updates"] is not None) == (name == "context")
    assert_moves_only_what_it_must(config, hlo)


@pytest.mark.parametrize(
    ("name", "mistake", "words"),
    [
        ("tensor", {"feature_axes": ()}, "other collectives"),
        ("context", {"token_axes": "expert"}, "exchanges"),
    ],
)
def test_needless_gathers_are_noticed(monkeypatch, name, mistake, words):
    moe_mlp = jax_ep.moe_mlp
    monkeypatch.setattr(jax_ep, "moe_mlp", lambda *args, **kw: moe_mlp(*args, **kw | mistake))
    config = make_config(MESHES[name])
    _, hlo = run_layer(maxtext_moe.RoutedMoE, config)
    with pytest.raises(AssertionError, match=words):
        assert_moves_only_what_it_must(config, hlo)


@pytest.mark.parametrize(
    ("settings", "name"),
    [(DEEPSEEK, "swiglu"), (GPT_OSS, "swiglu_oai"), ({"model_name": "gemma4-26b"}, "geglu")],
)
def test_the_usual_activations_are_fused(monkeypatch, settings, name):
    spy = mock.Mock(side_effect=lambda x, *args, **keywords: x)
    monkeypatch.setattr(jax_ep, "moe_mlp", spy)
    config = make_config(settings | on(expert=8))
    with as_in_the_trainer(config) as mesh:
        x = jnp.ones((BATCH, 1, HIDDEN))
        jax.eval_shape(lambda: make_layer(maxtext_moe.RoutedMoE, config, mesh)(x))
    assert spy.call_args.kwargs["activation"] == name


def make_mask():
    """Sequences of many lengths, and some of none."""
    return np.arange(SETTINGS["max_target_length"]) < 3 * np.arange(-2, BATCH - 2)[:, None]


def test_megatrons_loss_accumulated_counts_and_an_unfused_activation():
    settings = DEEPSEEK | on(expert=2, context=2, tensor=2)
    settings |= {"moe_use_megatron_seq_aux_loss": True, "gradient_accumulation_steps": 2}
    settings |= {"mlp_activations_limit": 2.0, "shard_mode": "explicit"}
    config, results, hlo = compare(settings, {"token_mask": make_mask()})
    assert_moves_only_what_it_must(config, hlo)
    assert results["updates"].sum() == make_mask().sum() * SETTINGS["num_experts_per_tok"]


def test_gemmas_scales_with_padding_and_replayed_routing():
    forced = np.random.default_rng(2).integers(-1, EXPERTS, (*make_mask().shape, 3), np.int32)
    inputs = {"token_mask": make_mask(), "forced_routed_experts": forced}
    compare({"model_name": "gemma4-26b"} | on(expert=2, fsdp=2, context=2), inputs)


def test_llama4_weights_the_inputs():
    compare({"model_name": "llama4-17b-16e", "num_experts_per_tok": 1} | on(expert=8))


def test_bfloat16_stays_near_the_float32_result():
    # Both then choose the same experts.
    settings = QWEN3 | on(expert=2, fsdp=2, tensor=2) | {"float32_gate_logits": True}
    ours, _ = run_layer(maxtext_moe.RoutedMoE, make_config(settings | {"dtype": "bfloat16"}))
    exact, _ = run_layer(moe.RoutedMoE, make_config(settings))
    assert ours["y"].dtype == jnp.bfloat16
    ours["y"] = ours["y"].astype(jnp.float32)
    assert_same(ours, exact, tolerance=2 * float(jnp.finfo(jnp.bfloat16).eps))


def test_decoding_one_token_with_no_mesh_set():
    """MaxText's dense path is the reference, since its sparse one cannot split this token."""
    settings = GPT_OSS | on(expert=2, context=2, tensor=2)
    config, dense = make_config(settings), make_config(settings | {"sparse_matmul": False})
    x = np.random.default_rng(1).normal(size=(1, 1, HIDDEN)).astype(np.float32)

    def decode(cls, config):
        with as_in_the_trainer(config) as mesh:
            parts = randomize(functools.partial(make_layer, cls, config, mesh), mesh, scale=0.5)
        with linen.logical_axis_rules(config.logical_axis_rules):
            y = jax.jit(lambda *parts: nnx.merge(*parts)(x)[0])(*parts)
        return {"y": y, "loss": None}

    assert_same(decode(maxtext_moe.RoutedMoE, config), decode(moe.RoutedMoE, dense))


def run_decoder(config):
    """The trainer's loss and its gradients, and the class of each MoE layer."""
    with as_in_the_trainer(config) as mesh:

        def make():
            return model_creation_utils.from_config(config, mesh=mesh, rngs=nnx.Rngs(0))

        definition, params, others = randomize(make, mesh, scale=0.3)
        shape = BATCH, config.max_target_length
        text = np.random.default_rng(1).integers(config.vocab_size, size=(2, *shape))
        data = {"inputs": text[0], "targets": text[1], "inputs_position": np.indices(shape)[1]}
        data["inputs_segmentation"] = data["targets_segmentation"] = np.ones(shape, np.int32)

        def objective(params, others, data):
            model = nnx.merge(definition, params, others, copy=True)
            return train.loss_fn(model, config, data, None, None)[0]

        loss, gradients = jax.jit(jax.value_and_grad(objective))(params, others, data)
    nodes = nnx.iter_graph(nnx.merge(definition, params, others))
    classes = {type(node) for _, node in nodes if type(node).__name__ == "RoutedMoE"}
    return {"loss": loss, "gradients": gradients}, classes


def test_a_whole_decoder_after_install(monkeypatch):
    tiny = {"base_num_decoder_layers": 2, "vocab_size": 64, "head_dim": 8}
    tiny |= {"base_num_query_heads": 2, "base_num_kv_heads": 2}
    config = make_config(QWEN3 | tiny | on(expert=2, fsdp=2, tensor=2))
    stock_class = moe.RoutedMoE
    stock, classes = run_decoder(config)
    assert classes == {stock_class}
    for module in moe, qwen3:
        monkeypatch.setattr(module, "RoutedMoE", stock_class)  # So that it is put back.
    maxtext_moe.install()
    ours, classes = run_decoder(config)
    assert classes == {maxtext_moe.RoutedMoE}
    assert moe.RoutedMoE is maxtext_moe.RoutedMoE  # Where the other families look.
    assert_same(ours, stock)


@pytest.mark.parametrize(
    "setting",
    [
        {"quantization": "int8"},
        {"sparse_matmul": False},
        {"use_random_routing": True},
        {"num_moe_token_chunks": 2},
        {"custom_mesh_and_rule": "tp-as-ep", "use_ring_of_experts": False} | on(fsdp=1, tensor=2),
        on(tensor_sequence=2, fsdp=1),
        {"ragged_buffer_factor": 1.5, "use_ring_of_experts": False},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_refusals_name_the_setting(setting):
    config = make_config(MESHES["fsdp"] | setting)
    name, value = next(iter(setting.items()))
    with pytest.raises(ValueError, match=f"^{name}=.*{value}.* is not supported"):
        make_layer(maxtext_moe.RoutedMoE, config, mesh=None)
