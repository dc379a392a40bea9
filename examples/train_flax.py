"""Trains `jax_ep.nnx.MoE`, routed and balanced as in DeepSeek-V3, with optax.

    python -m examples.train_flax              # 8 CPU devices, or the GPUs
    python -m examples.train_flax --processes 2

The block learns to imitate a random network, from inputs that at first crowd onto a few experts.
The routing is that of the DeepSeek-V3 Technical Report (arXiv:2412.19437), section 2.1.2.
"""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

import jax_ep
from examples import jobs
from jax_ep.nnx import MoE

HIDDEN, WIDTH, NUM_EXPERTS, TOP_K = 64, 64, 64, 8  # DeepSeek-V3 has 7168, 2048, 256 and 8.
BATCH, SEQUENCE = 64, 8
LEARNING_RATE, BALANCE_WEIGHT = 3e-3, 1e-4


@nnx.jit(static_argnums=0)
def create(in_fp8: bool) -> tuple[MoE, nnx.Optimizer]:
    block = MoE(
        HIDDEN,
        WIDTH,
        NUM_EXPERTS,
        TOP_K,
        axis_name="ep",
        rngs=nnx.Rngs(0),
        shared_width=WIDTH,
        score="sigmoid",
        num_groups=8,
        top_groups=4,
        scale=2.5,
        bias_speed=0.01,  # DeepSeek-V3 has 0.001, for a far longer run.
        balance_sequences=True,
        compute_dtype=jnp.float8_e4m3fn if in_fp8 else None,
    )
    return block, nnx.Optimizer(block, optax.adamw(LEARNING_RATE), wrt=nnx.Param)


@nnx.jit
def train_step(
    block: MoE, optimizer: nnx.Optimizer, x: Array, target: Array
) -> tuple[Array, Array]:
    def loss_of(block: MoE) -> tuple[Array, Array]:
        y, aux = block(x, return_aux=True)
        loss = jnp.mean((y - target) ** 2) + BALANCE_WEIGHT * aux.balance_loss
        return loss, aux.load.expert_counts

    (loss, counts), gradients = nnx.value_and_grad(loss_of, has_aux=True)(block)
    optimizer.update(block, gradients)
    block.update_bias(counts)
    return loss, counts.max() / counts.mean()


def make_batches() -> Iterator[tuple[Array, Array]]:
    """The inputs share an offset, which makes some experts popular. All processes draw alike."""
    random = np.random.default_rng(0)
    offset = 0.5 * random.standard_normal(HIDDEN, np.float32)
    teacher = random.standard_normal((HIDDEN, HIDDEN), np.float32) * HIDDEN**-0.5
    # The block also takes a batch that the devices do not divide, if it is whole on each.
    split = P("ep") if BATCH % jax.device_count() == 0 else P()
    while True:
        x = offset + random.standard_normal((BATCH, SEQUENCE, HIDDEN), np.float32)
        yield jax.device_put((x, np.tanh(x @ teacher)), split)


def train(num_steps: int, in_fp8: bool) -> None:
    jobs.say(f"{NUM_EXPERTS} experts, top-{TOP_K}, on {jobs.describe_devices()}")
    block, optimizer = create(in_fp8)
    for step, batch in enumerate(itertools.islice(make_batches(), num_steps), 1):
        loss, imbalance = jax.block_until_ready(train_step(block, optimizer, *batch))
        if step in (1, num_steps) or step % max(num_steps // 10, 1) == 0:
            jax_ep.check()
            jobs.say(f"step {step:4}  loss {loss:.4f}  busiest expert {imbalance:.2f} x the mean")


def main() -> None:
    parser = jobs.make_parser("examples.train_flax", __doc__)
    parser.add_argument("--steps", type=jobs.positive, default=200, metavar="N")
    parser.add_argument("--fp8", action="store_true", help="train the routed experts in FP8")
    arguments = parser.parse_args()
    jobs.start("examples.train_flax", arguments.processes)
    train(arguments.steps, arguments.fp8)


if __name__ == "__main__":
    main()
