"""The examples that need the `examples` extra."""

import json
import os
import pathlib
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import errors

from examples.granite import checkpoint

ROOT = pathlib.Path(__file__).parents[1]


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
        ("model.safetensors", safetensors.numpy.save({}), "model.embed_tokens.weight is missing"),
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
