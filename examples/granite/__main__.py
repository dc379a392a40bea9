"""Answers a prompt with IBM's Granite 3.1 1B-A400M, its 32 experts spread over the devices.

    python -m examples.granite "Why is the sky blue?"      # 8 CPU devices, or the GPUs
    python -m examples.granite --model ./my-granite --processes 2 "Why is the sky blue?"

The first run downloads 2.7 GB from Hugging Face. Decoding is greedy.
"""

import argparse
import pathlib
import sys
import time
from typing import Any

import jax
import numpy as np

from examples import jobs
from examples.granite import checkpoint
from examples.granite.model import Config, Model, Sequencer

SYSTEM_PROMPT = "You are a helpful AI assistant."


def parse_arguments() -> argparse.Namespace:
    parser = jobs.make_parser("examples.granite", __doc__)
    add = parser.add_argument
    add("prompt")
    add("--model", default=checkpoint.DEFAULT_MODEL, help="a folder, or a name on Hugging Face")
    add("--max-new-tokens", type=jobs.positive, default=64, metavar="N", help="default: 64")
    add("--chunk-tokens", type=jobs.positive, default=64, metavar="N", help="per step of prefill")
    add("--dtype", choices=["bfloat16", "float32"], help="default: float32 on CPU, else bfloat16")
    add("--fp8", action="store_true", help="store and multiply the experts in FP8")
    add("--save", type=pathlib.Path, metavar="FILE.npz", help="write `tokens` and `logits` there")
    arguments = parser.parse_args()
    if arguments.save and not arguments.save.parent.is_dir():
        parser.error(f"--save: there is no folder {arguments.save.parent}")
    return arguments


def as_chat(prompt: str) -> str:
    def header(role: str) -> str:
        return f"<|start_of_role|>{role}<|end_of_role|>"

    end = "<|end_of_text|>\n"
    return (
        f"{header('system')}{SYSTEM_PROMPT}{end}{header('user')}{prompt}{end}{header('assistant')}"
    )


def check_fit(config: Config, max_length: int) -> None:
    num_devices = jax.device_count()
    if config.num_key_value_heads % num_devices:
        sys.exit(
            f"error: {config.num_key_value_heads} key-value heads cannot be split over "
            f"{num_devices} devices; pick fewer with --processes or CUDA_VISIBLE_DEVICES"
        )
    if max_length > config.max_position_embeddings:
        sys.exit(
            f"error: the prompt and --max-new-tokens make {max_length} tokens, but the model "
            f"takes at most {config.max_position_embeddings}"
        )


def answer(model: Model, tokenizer: Any, prompt: list[int], arguments: argparse.Namespace) -> None:
    sequencer = Sequencer(model, len(prompt) + arguments.max_new_tokens, arguments.chunk_tokens)
    tokens, saved, shown = list(prompt), [], ""
    for _ in range(arguments.max_new_tokens):
        for logits in sequencer.feed(tokens[sequencer.length :]):
            if arguments.save:
                saved.append(logits)
        tokens.append(int(logits.argmax()))
        if tokens[-1] == model.config.eos_token_id:
            break
        # A character can take several tokens, and is U+FFFD until it is whole.
        text = tokenizer.decode(tokens[len(prompt) :]).rstrip("\ufffd")
        jobs.say(text[len(shown) :], end="")
        shown = text
    jobs.say("")
    if arguments.save and jax.process_index() == 0:
        np.savez(arguments.save, tokens=tokens, logits=saved)


def main() -> None:
    arguments = parse_arguments()
    # Before the job starts, so that its processes do not wait for each other's downloads.
    folder = checkpoint.find(arguments.model)
    config = checkpoint.read_config(folder)
    jobs.start("examples.granite", arguments.processes)
    tokenizer = checkpoint.read_tokenizer(folder)
    prompt = tokenizer.encode(as_chat(arguments.prompt)).ids
    check_fit(config, len(prompt) + arguments.max_new_tokens)
    dtype = arguments.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    if dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")  # A GPU would use TF32.
    jobs.say(f"loading {arguments.model} in {dtype} onto {jobs.describe_devices()}", aside=True)
    began = time.monotonic()
    model = checkpoint.load(folder, config, dtype, arguments.fp8)
    jobs.say(f"loaded in {time.monotonic() - began:.0f} s", aside=True)
    answer(model, tokenizer, prompt, arguments)


if __name__ == "__main__":
    try:
        main()
    except checkpoint.CheckpointError as error:
        sys.exit(f"error: {error}")
