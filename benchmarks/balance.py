"""What `spare_experts` lends, which needs no GPU: python -m benchmarks.balance

`python -m benchmarks --only balance` times it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import mlp, models
from benchmarks.timing import in_turns
from benchmarks.workload import over_ranks, report, sharded
from jax_ep.layers.balance.groups import DEFAULT_MAX_IMBALANCE
from jax_ep.layers.balance.lending import Lending

NVLINK_BYTES_PER_US = 370e3
GRANITE_EXPERTS, TOKENS, TOP_K = 32, 4096, 8
DEEPSEEK = mlp.SHAPES[0]
EXPERT_BYTES = 3 * DEEPSEEK.hidden * DEEPSEEK.width * 2


class Outcome(NamedTuple):
    """Each is [R]."""

    rows_before: np.ndarray
    rows_after: np.ndarray
    copies_sent: np.ndarray


def read_granite() -> dict[int, np.ndarray]:
    """Each layer's ids, [tokens, top-k]."""
    with np.load(models.REAL_ROUTING) as data:
        return dict(
            zip(data["layers"].tolist(), data["expert_ids"].reshape(3, -1, TOP_K), strict=True)
        )


def draw_zipf(num_experts: int, is_shuffled: bool) -> np.ndarray:
    """Distinct experts for each token. The n-th most popular is drawn with a weight of 1 / n."""
    random, places = np.random.default_rng(0), np.arange(1, num_experts + 1)
    scores = random.gumbel(size=(4 * TOKENS, num_experts))
    scores -= np.log(random.permutation(places) if is_shuffled else places)
    return np.argpartition(-scores, TOP_K, axis=1)[:, :TOP_K]


@functools.cache
def _decider(lending: Lending) -> Any:
    return jax.jit(lending.decide)


def lend(ids: np.ndarray, num_experts: int, num_ranks: int, num_spare: int) -> Outcome:
    """In one domain, by the layer's own code."""
    per_rank, totals = num_experts // num_ranks, np.bincount(ids.ravel(), minlength=num_experts)
    decide = _decider(Lending(num_ranks, per_rank, num_spare, DEFAULT_MAX_IMBALANCE, num_ranks))
    loans = jax.device_get(decide(np.int32(totals), np.ones((num_ranks, num_ranks), bool)))
    before, is_loan = totals.reshape(num_ranks, -1).sum(axis=1), loans.experts >= 0
    lenders = loans.experts[is_loan] // per_rank
    lent = np.bincount(lenders, loans.sizes[is_loan], num_ranks).astype(int)
    return Outcome(
        before, before + loans.sizes.sum(axis=1) - lent, np.bincount(lenders, None, num_ranks)
    )


def tabulate() -> list[str]:
    """The rows of the table in docs/balance.md."""
    cases: list[tuple[Any, ...]] = [
        (f"Granite, layer {n}", ids, GRANITE_EXPERTS, 8, 1) for n, ids in read_granite().items()
    ]
    cases.append(("Zipf", draw_zipf(256, True), 256, 32, 1))
    cases += [("Zipf, hottest on one rank", draw_zipf(256, False), 256, 32, s) for s in (1, 2)]
    lines = []
    for name, *arguments in cases:
        before, after, copies = lend(*arguments)
        cells = [
            name,
            *arguments[1:],
            *(f"{rows.max() / rows.mean():.2f}" for rows in (before, after)),
            f"{copies.sum() * EXPERT_BYTES / 1e6:,.0f}",
            f"{copies.max() * EXPERT_BYTES / NVLINK_BYTES_PER_US:,.0f}",
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return lines


def shape_for(num_ranks: int) -> mlp.Shape:
    """Granite's experts at DeepSeek-V3's widths."""
    return DEEPSEEK._replace(experts=-(-GRANITE_EXPERTS // num_ranks))


def run() -> None:
    """Forward and backward, with and without a spare expert, on uniform and on real routing."""
    uniform, *others = sharded(shape_for(jax.device_count()).draw)()
    tokens = np.array_split(read_granite()[23].astype(np.int32), jax.device_count())
    real = np.concatenate([np.resize(ids, (TOKENS, TOP_K)) for ids in tokens])
    placed = jax.make_array_from_callback(real.shape, over_ranks(), real.__getitem__)
    layers = [functools.partial(mlp.fused, spare_experts=count) for count in (0, 1)]
    programs = [sharded(functools.partial(mlp.both_passes, layer)) for layer in layers]
    for name, ids in {"uniform routing": uniform, "Granite's layer 23": placed}.items():
        plain, lending = in_turns(programs, jnp.asarray(ids), *others, calls=3)
        report(name, plain)
        report(f"  with spare_experts=1, {lending / plain - 1:+.1%}", lending)


if __name__ == "__main__":
    print("| routing | experts | ranks | spare experts | before | after | MB lent | projected µs |")
    print(*tabulate(), sep="\n")
