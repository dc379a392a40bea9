"""The part of test_hook.py that runs in a process of its own, without JAX."""

import ctypes
import types

from tests.network import mlx5


def run(
    mock, plugin_path, ports, num_lag_ports=0, qps_per_peer=8, refuse=(0, 0), commands=(), peers=()
):
    import _jax_ep_native as extension

    firmware = mlx5.Firmware(mock)
    firmware.refuse(*refuse)
    if ports is not None:
        extension.install_qp_hook(str(plugin_path), ports, num_lag_ports, qps_per_peer)
    plugin = mlx5.Plugin(plugin_path)
    replies = [plugin.send(command) for command in commands]
    for peer in peers:
        plugin.connect(peer)
    return types.SimpleNamespace(
        replies=replies,
        commands=firmware.commands(),
        ports_by_peer=firmware.ports_by_peer(),
        counts=extension.count_hooked_qps(),
    )


def create_address_handle(mock, plugin_path, attributes):
    """Before the hook and with it: whether that succeeded, and the attributes afterwards."""
    import _jax_ep_native as extension

    mlx5.Firmware(mock)
    plugin, outcomes = mlx5.Plugin(plugin_path), []
    for _ in range(2):
        own = ctypes.create_string_buffer(attributes, len(attributes))
        create = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 3)(plugin.look_up(mock, "ibv_create_ah"))
        others = [plugin.look_up(mock, name) for name in ("mock_refuse", "no_such_function")]
        outcomes.append((create(7, own) == 7, own.raw, others))
        extension.install_ah_hook(str(plugin_path))
    return outcomes
