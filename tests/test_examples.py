"""The examples that need the `examples` extra."""

import functools
import json
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from huggingface_hub import errors

from examples import train_flax
from examples.granite import checkpoint

ROOT = pathlib.Path(__file__).parents[1]
EP = jax.P("ep")
CONFIG = train_flax.Config(expert_dtype=jnp.float32)

# Optimising these small programs takes longer than running them.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
# Close comparisons need float32, for which a GPU has no fast grouped matmul.
in_float32 = pytest.mark.filterwarnings("ignore:.*grouped_matmul")


@pytest.fixture
def mesh():
    # The examples' experts and heads come in powers of two.
    size = min(2 ** (jax.device_count().bit_length() - 1), 8)
    mesh = jax.make_mesh((size,), ("ep",), devices=jax.devices()[:size])
    with jax.set_mesh(mesh):
        yield mesh


def run(*arguments, cpu_optimization_level):
    flags = os.environ.get("XLA_FLAGS", "").split()
    if jax.default_backend() == "cpu":
        flags.append(f"--xla_backend_optimization_level={cpu_optimization_level}")
    variables = {"XLA_FLAGS": " ".join(flags)}
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=os.environ | variables
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def reference_gates(logits, bias):
    """DeepSeek-V3's gate values, [tokens, experts], one token at a time."""
    gates = np.zeros(logits.shape)
    for token, scores in enumerate(1 / (1 + np.exp(-logits.astype(np.float64)))):
        biased = scores + bias
        groups = np.split(np.arange(len(scores)), 8)
        groups.sort(key=lambda members: sum(sorted(biased[members])[-2:]))
        chosen = sorted(np.concatenate(groups[-4:]), key=biased.__getitem__)[-8:]
        gates[token, chosen] = 2.5 * scores[chosen] / scores[chosen].sum()
    return gates


def test_the_routing_is_deepseek_v3s():
    random = np.random.default_rng(0)
    logits = random.standard_normal((200, CONFIG.num_experts), np.float32)
    route = quick_jit(train_flax.route, static_argnums=2)
    uneven = 0.2 * random.standard_normal(CONFIG.num_experts, np.float32)
    for bias in 0 * uneven, uneven, uneven - 2:  # The last makes every biased score negative.
        expert_ids, weights = route(logits, bias, CONFIG)
        gates = np.zeros_like(logits)
        np.put_along_axis(gates, np.asarray(expert_ids), weights, axis=1)
        np.testing.assert_allclose(gates, reference_gates(logits, bias), rtol=1e-5)


def dense_expert(x, w_gate, w_up, w_down):
    gate, up = x @ w_gate, x @ w_up
    return (gate / (1 + np.exp(-gate)) * up) @ w_down


@in_float32
def test_the_block_agrees_with_a_dense_layer(mesh):
    random = np.random.default_rng(1)
    x = random.standard_normal((32, CONFIG.hidden), np.float32)
    # This crowds one rank beyond its capacity.
    bias = np.where(np.arange(CONFIG.num_experts) < 5, 1, 0).astype(np.float32)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: train_flax.MoEBlock(CONFIG, nnx.Rngs(0))))
    w = {
        name: random.standard_normal(variable.shape, np.float32) / 8
        for name, variable in shapes.items()
    } | {"bias": bias}
    placed = {name: jax.device_put(a, EP if "routed" in name else jax.P()) for name, a in w.items()}
    nnx.replace_by_pure_dict(shapes, placed)
    block = nnx.merge(graph, shapes)

    @quick_jit
    def step(block, x):
        y, load = block(x)
        block.balance(load)
        return y, load, block.bias[...]

    y, load, new_bias = step(block, jax.device_put(x, EP))

    gates = reference_gates(x @ w["router"], bias)
    expected = dense_expert(x, w["shared_gate"], w["shared_up"], w["shared_down"])
    routed = w["routed_gate"], w["routed_up"], w["routed_down"]
    for gate, *matrices in zip(gates.T, *routed, strict=True):
        expected += gate[:, None] * dense_expert(x, *matrices)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    counts = np.count_nonzero(gates, axis=0)
    np.testing.assert_array_equal(load, counts)
    nudges = np.select([counts > 4, counts < 4], [-CONFIG.bias_speed, CONFIG.bias_speed])
    np.testing.assert_allclose(new_bias, bias + nudges, rtol=1e-6)


@pytest.mark.full
def test_training_lowers_the_loss_and_evens_the_load():
    output = run("examples.train_flax", "--steps=20", cpu_optimization_level=0)
    progress = np.array(re.findall(r"loss (\S+) +busiest expert (\S+)", output), float)
    assert len(progress) == 11
    assert np.all(progress[-1] < progress[0] / 2), output


@pytest.fixture
def granite_folder():
    try:
        return checkpoint.find(checkpoint.DEFAULT_MODEL)
    except checkpoint.CheckpointError as error:
        cause = error.__cause__
        # The client also raises this when the hub answers with a refusal, which must not skip.
        if isinstance(cause, errors.LocalEntryNotFoundError) and not isinstance(
            cause.__cause__, errors.HfHubHTTPError | errors.FileMetadataError
        ):
            pytest.skip(f"Hugging Face cannot be reached: {cause.__cause__}")
        raise


@pytest.mark.full
def test_granite_agrees_with_transformers(granite_folder, tmp_path):
    with np.load(ROOT / "tests/data/granite_logits.npz") as file:
        expected = dict(file)
    # The prompt takes three chunks, the last padded. On 8 devices, decoding reuses their program.
    text = run(
        "examples.granite",
        str(expected["prompt"]),
        f"--model={granite_folder}",
        f"--max-new-tokens={expected['num_new_tokens']}",
        "--chunk-tokens=8",
        "--dtype=float32",
        f"--save={tmp_path / 'result.npz'}",
        cpu_optimization_level=1,
    )
    with np.load(tmp_path / "result.npz") as result:
        np.testing.assert_array_equal(result["tokens"], expected["tokens"])
        logits = result["logits"][:, expected["columns"]]
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-3)
    assert text == f"{expected['text']}\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("config.json", b"{", "is not valid JSON"),
        ("config.json", b'{"model_type": "llama"}', "model_type='llama'.*only 'granitemoe'"),
        ("config.json", json.dumps(checkpoint.IMPLEMENTED).encode(), "lacks hidden_size"),
        ("model.safetensors", b"cut short", "is damaged"),
        ("model.safetensors", safetensors.numpy.save({}), "holds model.embed_tokens.weight"),
    ],
    ids=["missing", "json", "architecture", "settings", "damaged", "tensors"],
)
def test_granite_says_what_is_wrong_with_a_folder(tmp_path, name, content, message):
    settings = dict.fromkeys(checkpoint.Config.__annotations__, 1) | checkpoint.IMPLEMENTED
    files = {
        "config.json": json.dumps(settings).encode(),
        "tokenizer.json": b"",
        "model.safetensors": b"",
    }
    for file, data in (files | {name: content}).items():
        if data is not None:
            (tmp_path / file).write_bytes(data)
    with pytest.raises(checkpoint.CheckpointError, match=message):
        folder = checkpoint.find(str(tmp_path))
        checkpoint.load(folder, checkpoint.read_config(folder), "float32")
