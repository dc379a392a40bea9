"""Tells which CUDA compiled a library, from its device code and without running any of it.

The build runs this file as a script, so it imports only the standard library.
"""

import mmap
import os
import struct
import sys
from collections.abc import Iterator

# A fat binary's magic number, version and header size. The size of its entries follows.
_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_HEADER = struct.Struct("<8xQ")
# An entry's kind, the sizes of its header and its code, and the major version of its format.
_ENTRY = struct.Struct("<H2xIQ10xH")
_PTX = 1
# Each major version of CUDA has brought one of PTX: 12 brought 8, and 13 brought 9.
_CUDA_MINUS_PTX = 4


def cuda_major_version(path: str | os.PathLike[str]) -> int | None:
    """None if the file cannot be read or holds no PTX. NVIDIA's builds of NVSHMEM hold some."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            versions = (major for kind, major in _entries(data) if kind == _PTX)
            return next((major + _CUDA_MINUS_PTX for major in versions), None)
    except (OSError, ValueError, struct.error):
        return None


def _entries(data: mmap.mmap) -> Iterator[tuple[int, int]]:
    offset = 0
    while (start := data.find(_START, offset)) >= 0:
        offset = start + _HEADER.size
        end = min(offset + _HEADER.unpack_from(data, start)[0], len(data))
        while offset < end:
            kind, header_bytes, code_bytes, major = _ENTRY.unpack_from(data, offset)
            if header_bytes < _ENTRY.size or offset + header_bytes + code_bytes > end:
                break
            yield kind, major
            offset += header_bytes + code_bytes


if __name__ == "__main__":
    print(cuda_major_version(sys.argv[1]) or "")
