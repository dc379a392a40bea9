"""Counts what operations send between NVLink domains, and projects their time. It needs no GPU.

The counts follow from the routing and from the kernels' own choice of passes and chunks.
tests/suite/test_domains.py checks that they are what the kernels send.
"""

import dataclasses
from typing import Any

import numpy as np

import jax_ep
from jax_ep.backends.interface import count_fp8_groups
from jax_ep.network import sizing
from jax_ep.runtime import native

# A 400 Gb/s NIC for each GPU, the NVLink of an H100, and one way through the network.
NIC_GBS, NVLINK_GBS, TRIP_US = 50, 450, 5
DOMAIN_SIZE, HIDDEN, EXPERTS, TOP_K, ALL_SMS = 8, 7168, 256, 8, 132

# Messages in a row that a pass waits for. A dispatch's tables travel beside its rows. Each further
# pass first waits for the receipts of the one before.
_TRIPS = {"plan": 2, "dispatch": 2, "low_latency_dispatch": 2, "combine": 3, "combine_grad": 3}


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Totals over a group's ranks."""

    messages: int
    row_bytes: int
    table_bytes: int


@dataclasses.dataclass(frozen=True)
class Call:
    """One operation of a group whose domains are runs of `domain_size` ranks.

    Attributes:
        owners: [R, T, K]. The rank that serves each entry, or -1.
        row_bytes: A row's size on the wire.
    """

    operation: str
    owners: np.ndarray
    domain_size: int
    num_experts: int
    row_bytes: int
    num_sms: int
    workspace_bytes: int
    is_direct: bool = False

    @property
    def num_ranks(self) -> int:
        return len(self.owners)

    def shape(self) -> Any:
        extension = native.extension()
        shape = extension.Shape(
            getattr(extension.Operation, self.operation),
            *self.owners.shape,
            self.num_experts // self.num_ranks,
            self.row_bytes,
        )
        num_domains = self.num_ranks // self.domain_size
        shape.spread = extension.Spread(num_domains, self.domain_size, self.domain_size)
        shape.is_direct = self.is_direct
        shape.has_weights = self.operation.startswith("combine")
        shape.has_dots = self.operation == "combine_grad"
        return shape

    def passes(self) -> list[tuple[int, int, int, int]]:
        return self.shape().describe_passes(self.num_sms, self.num_ranks, self.workspace_bytes)

    def count_rows(self, target_size: int, *, far: bool) -> int:
        """Pairs of a token and a run of `target_size` ranks, in its home's domain or outside it."""
        homes = np.arange(self.num_ranks)[:, None, None]
        is_far = self.owners // self.domain_size != homes // self.domain_size
        targets = np.sort(np.where(is_far == far, self.owners // target_size, -1), axis=-1)
        return int((np.diff(targets, axis=-1, prepend=-1) > 0).sum())

    def traffic(self) -> Traffic:
        num_far = self.num_ranks - self.domain_size
        num_gateways = num_far // self.domain_size
        num_targets = num_far if self.is_direct else num_gateways
        messages = table_bytes = 0
        for num_chunks, num_slices, forwarded_bytes, dots_bytes in self.passes():
            # Hellos, and for each gateway tables, dot products and a receipt.
            messages += num_far + num_gateways * (num_slices + (dots_bytes > 0) + 1)
            messages += num_targets * num_chunks
            table_bytes += num_gateways * (forwarded_bytes + dots_bytes)
        rows = self.count_rows(1 if self.is_direct else self.domain_size, far=True)
        return Traffic(
            self.num_ranks * messages, rows * self.row_bytes, self.num_ranks * table_bytes
        )

    def project_us(self) -> float:
        """The slower of two links that are always busy, plus the trips. Kernels cost nothing."""
        traffic = self.traffic()
        # All but one in `domain_size` of the rows for each rank come from, or through, a neighbour.
        rows = self.count_rows(1, far=False) + (not self.is_direct) * self.count_rows(1, far=True)
        nvlink_us = rows * self.row_bytes * (1 - 1 / self.domain_size) / NVLINK_GBS / 1e3
        network_us = (traffic.row_bytes + traffic.table_bytes) / NIC_GBS / 1e3
        trips_us = (len(self.passes()) * (_TRIPS[self.operation] + 1) - 1) * TRIP_US
        return max(nvlink_us, network_us) / self.num_ranks + trips_us


def draw_owners(num_ranks: int, num_tokens: int) -> np.ndarray:
    """Each token picks distinct experts, uniformly."""
    random = np.random.default_rng(0)
    picks = [
        np.argpartition(random.random((num_tokens, EXPERTS), np.float32), TOP_K)[:, :TOP_K]
        for _ in range(num_ranks)
    ]
    return np.stack(picks) // (EXPERTS // num_ranks)


def describe(num_ranks: int, num_tokens: int, is_direct: bool) -> None:
    owners = draw_owners(num_ranks, num_tokens)
    fp8_bytes = native.extension().outbox_row_bytes([HIDDEN, 4 * count_fp8_groups(HIDDEN)])
    num_sms = ALL_SMS if is_direct else sizing.sms_to_keep_up(NIC_GBS)
    work = [("plan", 0), ("dispatch", fp8_bytes), ("combine", 2 * HIDDEN)]
    if is_direct:
        work[:2] = [("low_latency_dispatch", fp8_bytes)]
    for operation, row_bytes in work:
        workspace_bytes = jax_ep.Config().workspace_bytes
        call = Call(
            operation, owners, DOMAIN_SIZE, EXPERTS, row_bytes, num_sms, workspace_bytes, is_direct
        )
        traffic, time_us = call.traffic(), call.project_us()
        rows = sum(call.count_rows(DOMAIN_SIZE, far=far) for far in (False, True))
        print(
            f"{num_ranks:5} {num_tokens:6} {operation:<20}"
            f"{call.shape().one_pass_workspace_bytes(num_ranks) / 1e6:12.0f}{len(call.passes()):7}"
            f"{traffic.messages / num_ranks:9.0f}{traffic.row_bytes / num_ranks / 1e6:9.2f}"
            f"{traffic.table_bytes / num_ranks / 1e6:10.2f}{time_us:13.0f}"
            f"{rows * row_bytes / num_ranks / time_us / 1e3:7.0f}"
        )


def main() -> None:
    print("Per rank, with FP8 dispatch. GB/s counts a row for each token and domain, its own too.")
    print(
        "ranks tokens operation            one pass MB passes messages  rows MB tables MB "
        "projected us   GB/s"
    )
    for num_tokens, is_direct in (4096, False), (128, True):
        for num_ranks in (16, 32, 64, 256):
            describe(num_ranks, num_tokens, is_direct)


if __name__ == "__main__":
    main()
