"""Tokens a second and peak memory for training a few layers of Qwen3-30B-A3B's shape on one GPU.

    python -m benchmarks.end_to_end

A step is both passes and AdamW, with parameters and moments in bfloat16, on random tokens. The
embedding and the head are left out, since they would outweigh so few layers. Each variant runs in
a process of its own, for the sake of its peak. It needs the `examples` extra and transformers.
"""

import argparse
import dataclasses
import importlib
import subprocess
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from benchmarks import decoder, timing

OURS = {"bfloat16": None, "fp8": jnp.float8_e4m3fn}
THEIRS = ["grouped_mm", "grouped_mm+compile"]
LEARNING_RATE, STEPS_IN_A_RUN, RUNS = 1e-5, 4, 3

# Runs some steps and waits for them, and reads the peak of allocated bytes, if the device has one.
Trainer = tuple[Callable[[], object], Callable[[], int | None]]


def prepare_ours(variant: str, sizes: decoder.Sizes, shape: tuple[int, ...]) -> Trainer:
    device = jax.devices()[0]
    jax.set_mesh(jax.make_mesh((1,), ("ep",), (jax.sharding.AxisType.Auto,), devices=[device]))
    rngs, count = nnx.Rngs(0), sizes.num_hidden_layers
    layers = (
        decoder.Layer(sizes, jnp.bfloat16, rngs, compute_dtype=OURS[variant]) for _ in range(count)
    )
    graph, params = nnx.split(nnx.Sequential(*layers))
    optimizer = optax.adamw(LEARNING_RATE)
    state, x = (params, optimizer.init(params)), jax.random.normal(rngs(), shape, jnp.bfloat16)

    def loss(params: nnx.State, x: Array) -> Array:
        return jnp.square(nnx.merge(graph, params)(x).astype(jnp.float32)).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(params: nnx.State, moments: optax.OptState, x: Array) -> tuple:
        updates, moments = optimizer.update(jax.grad(loss)(params, x), moments, params)
        return optax.apply_updates(params, updates), moments

    def run() -> None:
        nonlocal state
        for _ in range(STEPS_IN_A_RUN):
            state = step(*state, x)
        jax.block_until_ready(state)

    return run, lambda: (device.memory_stats() or {}).get("peak_bytes_in_use")


def prepare_theirs(variant: str, sizes: decoder.Sizes, shape: tuple[int, ...]) -> Trainer:
    torch = importlib.import_module("torch")
    experts, is_compiled, _ = variant.partition("+compile")
    has_gpu = torch.cuda.is_available()
    with torch.device("cuda" if has_gpu else "cpu"):
        model = decoder.make_theirs(sizes, torch.bfloat16, experts)
        x = torch.randn(shape, dtype=torch.bfloat16)
    for layer in model.layers if is_compiled else ():
        layer.compile()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def run() -> float:
        for _ in range(STEPS_IN_A_RUN):
            loss = model(inputs_embeds=x).last_hidden_state.float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()  # It is read after all that is queued.

    return run, lambda: torch.cuda.max_memory_allocated() if has_gpu else None


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.end_to_end",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[*OURS, *THEIRS],
        metavar="VARIANT",
        help="%(default)s, or another of transformers' experts, such as sonicmoe",
    )
    defaults = {"batch": 4, "sequence": 4096} | dataclasses.asdict(decoder.Sizes())
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, metavar="N")
    arguments = vars(parser.parse_args())
    variants = arguments.pop("only")
    if len(variants) > 1:
        command = [sys.executable, "-m", "benchmarks.end_to_end", *sys.argv[1:], "--only"]
        sys.exit(any([subprocess.run([*command, variant]).returncode for variant in variants]))

    (variant,), batch, sequence = variants, arguments.pop("batch"), arguments.pop("sequence")
    sizes = decoder.Sizes(**arguments)
    library, prepare = (
        ("jax_ep", prepare_ours) if variant in OURS else ("transformers", prepare_theirs)
    )
    run, read_peak = prepare(variant, sizes, (batch, sequence, sizes.hidden_size))
    seconds = timing.microseconds(run, calls=1, runs=RUNS) / 1e6 / STEPS_IN_A_RUN
    peak = f"{size / 1e9:.2f} GB at the peak" if (size := read_peak()) else "no peak off a GPU"
    print(f"{library}, {variant}: {batch * sequence / seconds:,.0f} tokens/s, {peak}")


if __name__ == "__main__":
    main()
