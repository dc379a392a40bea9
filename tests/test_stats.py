"""`stats` on the host's side. The kernels' counting is tested in tests/suite and tests/native."""

import types

import jax
import pytest

import jax_ep
from jax_ep.runtime import session
from jax_ep.runtime.transport import Transport, generations


class TwoEndpoints(Transport):
    extension = types.SimpleNamespace()

    def open(self, config):
        self.generation, self.devices_in_use = next(generations), jax.local_devices()[:1]

    def count_endpoints(self):
        return 2


def test_without_kernels_there_are_no_domains_and_the_stats_say_so():
    with session.using(Transport):
        stats = jax_ep.stats(reset=True)
        assert (stats.is_recorded, jax_ep.nvlink_domains()) == (False, None)
    assert (stats.late_s.tolist(), stats.expert_tokens.size, stats.network_messages) == ([0], 0, 0)


@pytest.fixture
def read():
    """Returns the stats of a transport whose kernels have counted these totals."""

    def read(totals, **options):
        TwoEndpoints.extension.read_stats = lambda: totals
        return jax_ep.stats(**options)

    with session.using(TwoEndpoints):
        jax_ep.initialize()
        yield read


def test_a_reset_lasts_until_the_workspace_is_opened_again(read):
    stats = read([1, 2, 3, 0, 5e9, 0, 4e9, 7, 0], reset=True)
    assert (stats.network_messages, stats.network_row_bytes, stats.network_table_bytes) == (1, 2, 3)
    assert (stats.wait_s.tolist(), stats.late_s.tolist()) == ([0, 5], [0, 4])
    assert (stats.is_recorded, stats.expert_tokens.tolist()) == (True, [7, 0])

    with_more_experts = [2, 2, 3, 0, 6e9, 0, 4e9, 9, 1, 0, 0]
    stats = read(with_more_experts)
    assert (stats.network_messages, stats.wait_s[1], stats.late_s[1]) == (1, 1, 0)
    assert stats.expert_tokens.tolist() == [2, 1, 0, 0]

    jax_ep.shutdown()
    jax_ep.initialize()
    assert read(with_more_experts).expert_tokens.tolist() == [9, 1, 0, 0]
