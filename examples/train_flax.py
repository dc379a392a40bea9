"""Trains a Flax NNX mixture-of-experts block, routed as in DeepSeek-V3, with optax.

    python -m examples.train_flax              # 8 CPU devices, or the GPUs
    python -m examples.train_flax --processes 2

The block learns to imitate a random network, from inputs that at first crowd onto a few experts.
The routing is that of the DeepSeek-V3 Technical Report (arXiv:2412.19437), section 2.1.2, without
its small sequence-wise loss.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

import jax_ep
from examples import jobs

BATCH_TOKENS, LEARNING_RATE = 512, 3e-3


@dataclasses.dataclass(frozen=True)
class Config:
    hidden: int = 64  # DeepSeek-V3 has 7168.
    expert_width: int = 64  # It has 2048.
    num_experts: int = 64  # It has 256.
    bias_speed: float = 0.01  # It has 0.001, for a far longer run.
    num_groups: int = 8
    groups_per_token: int = 4
    top_k: int = 8
    routed_scale: float = 2.5
    expert_dtype: DTypeLike = jnp.bfloat16  # Of the routed experts' arithmetic and traffic.
    compute_dtype: DTypeLike | None = None  # With FP8, of their products and of the tokens sent.


def route(logits: Array, bias: Array, config: Config) -> tuple[Array, Array]:
    """Returns each token's experts and their weights. The bias sways the choice alone.

    A group is a run of consecutive experts. Make it a host's, and a token visits few hosts.
    """
    scores = jax.nn.sigmoid(logits)
    by_group = (scores + bias).reshape(len(scores), config.num_groups, -1)
    group_scores = lax.top_k(by_group, 2)[0].sum(axis=2)
    groups = lax.top_k(group_scores, config.groups_per_token)[1]
    is_open = jax.nn.one_hot(groups, config.num_groups, dtype=bool).any(axis=1)
    # Not zero, which would beat an open expert whose bias is below minus its score.
    candidates = jnp.where(is_open[:, :, None], by_group, -jnp.inf).reshape(scores.shape)
    expert_ids = lax.top_k(candidates, config.top_k)[1]
    chosen = jnp.take_along_axis(scores, expert_ids, axis=1)
    return expert_ids, config.routed_scale * chosen / chosen.sum(axis=1, keepdims=True)


class RoutingBias(nnx.Variable):
    """Not a `Param`, so it gets no gradient and the optimizer leaves it alone."""


class MoEBlock(nnx.Module):
    """Needs a mesh with an Explicit axis "ep", over which the tokens and the experts are split."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        def matrices(*shape: int, split: str | None = None) -> nnx.Param:
            values = jax.random.normal(rngs.params(), shape, out_sharding=P(split))
            return nnx.Param(values * shape[-2] ** -0.5)

        hidden, width, num_experts = config.hidden, config.expert_width, config.num_experts
        self.config = config
        self.router = matrices(hidden, num_experts)
        self.bias = RoutingBias(jnp.zeros(num_experts))
        self.routed_gate = matrices(num_experts, hidden, width, split="ep")
        self.routed_up = matrices(num_experts, hidden, width, split="ep")
        self.routed_down = matrices(num_experts, width, hidden, split="ep")
        self.shared_gate = matrices(hidden, width)
        self.shared_up = matrices(hidden, width)
        self.shared_down = matrices(width, hidden)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """Returns the output for `x` [tokens, hidden], with no residual, and each expert's load."""
        expert_ids, weights = route(x @ self.router[...], self.bias[...], self.config)
        experts = {"gate": self.routed_gate, "up": self.routed_up, "down": self.routed_down}
        routed, load = jax_ep.moe_mlp(
            x.astype(self.config.expert_dtype),  # The float32 parameters are cast to match.
            expert_ids,
            weights,
            {name: matrices[...] for name, matrices in experts.items()},
            num_experts=self.config.num_experts,
            axis_name="ep",
            compute_dtype=self.config.compute_dtype,
            return_load=True,
        )
        inner = jax.nn.silu(x @ self.shared_gate[...]) * (x @ self.shared_up[...])
        shared = inner @ self.shared_down[...]
        return routed.astype(x.dtype) + shared, load.expert_counts

    def balance(self, load: Array) -> None:
        """Takes the place of an auxiliary loss. `load` counts a whole step's batch."""
        self.bias[...] += self.config.bias_speed * jnp.sign(load.mean() - load)


def make_batches(hidden: int) -> Iterator[tuple[Array, Array]]:
    """The inputs share an offset, which makes some experts popular. All processes draw alike."""
    random = np.random.default_rng(0)
    offset = 0.5 * random.standard_normal(hidden, np.float32)
    teacher = random.standard_normal((hidden, hidden), np.float32) * hidden**-0.5
    while True:
        x = offset + random.standard_normal((BATCH_TOKENS, hidden), np.float32)
        yield jax.device_put((x, np.tanh(x @ teacher)), P("ep"))


@nnx.jit(static_argnums=0)
def create(config: Config) -> tuple[MoEBlock, nnx.Optimizer]:
    """Under `jit`, each device makes only its own experts and their optimizer state."""
    block = MoEBlock(config, nnx.Rngs(0))
    return block, nnx.Optimizer(block, optax.adamw(LEARNING_RATE), wrt=nnx.Param)


@nnx.jit
def train_step(
    block: MoEBlock, optimizer: nnx.Optimizer, x: Array, target: Array
) -> tuple[Array, Array]:
    def loss_of(block: MoEBlock) -> tuple[Array, Array]:
        y, load = block(x)
        return jnp.mean((y - target) ** 2), load

    (loss, load), gradients = nnx.value_and_grad(loss_of, has_aux=True)(block)
    optimizer.update(block, gradients)
    block.balance(load)
    return loss, load.max() / load.mean()


def train(config: Config, num_steps: int) -> None:
    jobs.say(f"{config.num_experts} experts, top-{config.top_k}, on {jobs.describe_devices()}")
    block, optimizer = create(config)
    for step, batch in enumerate(itertools.islice(make_batches(config.hidden), num_steps), 1):
        loss, imbalance = jax.block_until_ready(train_step(block, optimizer, *batch))
        if step in (1, num_steps) or step % max(num_steps // 10, 1) == 0:
            jax_ep.check()
            jobs.say(f"step {step:4}  loss {loss:.4f}  busiest expert {imbalance:.2f} x the mean")


def main() -> None:
    parser = jobs.make_parser("examples.train_flax", __doc__)
    parser.add_argument("--steps", type=jobs.positive, default=200, metavar="N")
    parser.add_argument("--fp8", action="store_true", help="train the routed experts in FP8")
    arguments = parser.parse_args()
    config = Config(compute_dtype=jnp.float8_e4m3fn if arguments.fp8 else None)
    jobs.start("examples.train_flax", arguments.processes)
    if config.num_experts % jax.device_count():
        parser.error(
            f"{config.num_experts} experts cannot be split over {jax.device_count()} devices; "
            "pick fewer with --processes or CUDA_VISIBLE_DEVICES"
        )
    train(config, arguments.steps)


if __name__ == "__main__":
    main()
