"""How Granite's predictions change with FP8 experts: python -m examples.granite.compare

The float32 model writes some answers. Each other precision then reads the same tokens, and its
predictions for them are compared with the float32 model's.
"""

from collections.abc import Sequence

import jax
import numpy as np

from examples import jobs
from examples.granite import checkpoint
from examples.granite.__main__ import as_chat
from examples.granite.model import Model, Sequencer

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a lighthouse.",
    "Explain how a bill becomes law in the United States.",
]
NEW_TOKENS, CHUNK_TOKENS = 96, 64


def write(model: Model, prompt: list[int]) -> list[int]:
    sequencer, tokens = Sequencer(model, len(prompt) + NEW_TOKENS, CHUNK_TOKENS), list(prompt)
    while len(tokens) < len(prompt) + NEW_TOKENS and tokens[-1] != model.config.eos_token_id:
        *_, logits = sequencer.feed(tokens[sequencer.length :])
        tokens.append(int(logits.argmax()))
    return tokens


def predict(model: Model, prompts: Sequence[list[int]], texts: Sequence[list[int]]) -> np.ndarray:
    """Log-probabilities [all answers' tokens, vocabulary]."""
    logits = []
    for prompt, text in zip(prompts, texts, strict=True):
        found = list(Sequencer(model, len(text), CHUNK_TOKENS).feed(text[:-1]))
        logits += found[len(prompt) - 1 :]
    wide = np.array(logits, np.float64)
    return wide - np.logaddexp.reduce(wide, axis=1, keepdims=True)


def main() -> None:
    folder = checkpoint.find(checkpoint.DEFAULT_MODEL)
    config, tokenizer = checkpoint.read_config(folder), checkpoint.read_tokenizer(folder)
    jobs.start("examples.granite.compare", None)
    jax.config.update("jax_default_matmul_precision", "highest")
    prompts = [tokenizer.encode(as_chat(prompt)).ids for prompt in PROMPTS]
    model = checkpoint.load(folder, config, "float32")
    texts = [write(model, prompt) for prompt in prompts]
    wanted = predict(model, prompts, texts)
    print(f"{len(wanted)} tokens, on {jobs.describe_devices()}")

    for name, in_fp8 in {"bfloat16": False, "with FP8 experts": True}.items():
        model = checkpoint.load(folder, config, "bfloat16", in_fp8)
        found = predict(model, prompts, texts)
        agreement = np.mean(found.argmax(axis=1) == wanted.argmax(axis=1))
        divergence = np.mean(np.sum(np.exp(wanted) * (wanted - found), axis=1))
        print(f"{name}: the same first choice {agreement:.1%}, KL divergence {divergence:.4f}")


if __name__ == "__main__":
    main()
