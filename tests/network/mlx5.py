"""Plays NVSHMEM's part in connecting QPs: through its real IBGDA plugin's slot, to a mock NIC."""

import collections
import ctypes
import ipaddress
import itertools
import os
import pathlib
import re
import subprocess

from tests import toolchain

INIT2RTR = bytes.fromhex((toolchain.ROOT / "tests/data/ibgda_init2rtr.hex").read_text())
CONNECT, MAKE_READY, STAY_READY = 0x503, 0x504, 0x505

_MODIFY = ctypes.CFUNCTYPE(
    ctypes.c_int, *[ctypes.c_void_p] * 2, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t
)


def build(folder):
    path = folder / "libmlx5.so.1"
    script = "-Wl,-soname,libmlx5.so.1,--version-script=tests/native/mock_mlx5.map"
    toolchain.compile_with("-shared", "-fPIC", script, "tests/native/mock_mlx5.cc", "-o", path)
    return path


def edited(command, at, new):
    return command[:at] + new + command[at + len(new) :]


def field(command, at, size=2):
    return int.from_bytes(command[at : at + size])


def peer_of(command):
    return ".".join(map(str, command[76:80]))


class Firmware:
    def __init__(self, path):
        self._library = ctypes.CDLL(os.fspath(path))
        self.refuse = self._library.mock_refuse

    def commands(self, opcode=None):
        buffer, commands = ctypes.create_string_buffer(1024), []
        while (size := self._library.mock_command(ctypes.c_size_t(len(commands)), buffer)) >= 0:
            commands.append(buffer.raw[:size])
        return [command for command in commands if opcode in (None, field(command, 0))]

    def ports_by_peer(self):
        ports = collections.defaultdict(list)
        for command in self.commands(CONNECT):
            ports[peer_of(command)].append(field(command, 82))
        return dict(ports)


class Plugin:
    """Opens the plugin, and finds its slot with binutils, independently of the hook."""

    def __init__(self, path):
        self.library = ctypes.CDLL(os.fspath(path))
        listing = subprocess.check_output(["readelf", "-rW", path], text=True)
        maps = pathlib.Path("/proc/self/maps").read_text()
        base = re.search(rf"^(\w+)-.* {re.escape(os.path.realpath(path))}$", maps, re.MULTILINE)

        def find_slot(symbol):
            offset = re.search(rf"^(\w+) .*JUMP_SLOT .* {symbol}@", listing, re.MULTILINE)
            return ctypes.c_void_p.from_address(int(base[1], 16) + int(offset[1], 16))

        self._slot, self._dlsym = find_slot("mlx5dv_devx_obj_modify"), find_slot("dlsym")
        self._numbers = itertools.count(0x111)

    def look_up(self, path, name):
        """As the plugin finds the functions of libibverbs."""
        dlsym = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
        return dlsym(self._dlsym.value)(ctypes.CDLL(os.fspath(path))._handle, name.encode())

    def send(self, command, qp=1):
        """Returns the status and the reply. The caller's copy of the command must be untouched."""
        own, reply = ctypes.create_string_buffer(command, len(command)), ctypes.c_uint64()
        status = _MODIFY(self._slot.value)(qp, own, len(command), ctypes.byref(reply), 8)
        assert own.raw == command
        return status, reply.value

    def connect(self, peer, port=0xC000):
        qp = next(self._numbers)
        command = edited(edited(INIT2RTR, 9, qp.to_bytes(3)), 82, port.to_bytes(2))
        assert self.send(edited(command, 76, ipaddress.IPv4Address(peer).packed), qp) == (0, 0)
        ready = edited(MAKE_READY.to_bytes(2).ljust(272, b"\0"), 9, qp.to_bytes(3))
        assert self.send(ready, qp) == (0, 0)
