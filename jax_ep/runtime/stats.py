"""`stats`: the running totals that the kernels keep on this process's GPUs."""

import dataclasses

import numpy as np

from jax_ep.runtime import session

_NUM_TRAFFIC_TOTALS = 3

# The totals at the last reset, and the workspace to which they belong.
_baseline = (0, np.zeros(0, np.int64))


@dataclasses.dataclass(frozen=True, eq=False)
class Stats:
    """Totals for one process, over its exchanges with other ranks.

    Only the kernels count, and only in groups of several ranks. A wait is counted in steps of 32
    polls, so one of a few microseconds does not show. If the process drives several GPUs, their
    totals are summed, and [processes] means the GPUs of `jax.devices()`.

    Attributes:
        is_recorded: False until the kernels have connected several GPUs, and so always on CPU. The
            other fields are then zero or empty.
        wait_s: [processes]. How long this rank's kernels waited for each process.
        late_s: [processes]. The part of that before the process had begun the operation. A rank
            that holds the others up stands out here, and a slow link only in `wait_s`.
        expert_tokens: [experts]. Tokens routed to each expert of this rank, dropped ones included,
            over all plans. Other ranks' experts have 0, so sum over the processes. A layer that
            balances its load counts by slot, with each rank's spare slots last.
        network_messages: Puts and flags sent to other NVLink domains.
        network_row_bytes: Their payload.
        network_table_bytes: Their routing tables, weights and weight gradients.
    """

    is_recorded: bool
    wait_s: np.ndarray
    late_s: np.ndarray
    expert_tokens: np.ndarray
    network_messages: int
    network_row_bytes: int
    network_table_bytes: int


def stats(*, reset: bool = False, wait: bool = True) -> Stats:
    """The totals since `initialize` or the last reset. It involves no other process.

    Args:
        reset: Count from now on.
        wait: First wait for the work that is queued on this process's GPUs. With False, it also
            answers while a kernel is waiting for a peer, and shows for whom.
    """
    global _baseline
    transport = session.current().transport
    num_peers = transport.count_endpoints()
    if not transport.devices_in_use:
        zeros = np.zeros(_NUM_TRAFFIC_TOTALS + 2 * num_peers, np.int64)
        return dataclasses.replace(unpack(zeros, num_peers), is_recorded=False)
    if wait:
        transport.wait_for_queued_work()
    totals = np.array(transport.extension.read_stats(), np.int64)
    generation, earlier = _baseline
    if reset:
        _baseline = transport.generation, totals.copy()
    if generation == transport.generation:
        totals[: len(earlier)] -= earlier
    return unpack(totals, num_peers)


def unpack(totals: np.ndarray, num_processes: int) -> Stats:
    """Takes the list of `list_stats`, in xla_ffi/protocol/report.h."""
    ends = _NUM_TRAFFIC_TOTALS + num_processes * np.arange(3)
    traffic, wait_ns, late_ns, expert_tokens = np.split(totals, ends)
    return Stats(True, wait_ns / 1e9, late_ns / 1e9, expert_tokens, *traffic.tolist())
