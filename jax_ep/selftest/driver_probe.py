"""Prints, as JSON, the GPUs that CUDA shows this task. It opens none of them.

It runs as a script, without the package, because a sick driver can hang or crash whoever asks.
"""

import ctypes
import json


def ask_driver() -> tuple[list[str], str]:
    """Returns their UUIDs in CUDA's order, and why there are none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return [], "the driver's libcuda.so.1 cannot be loaded"
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    uuids = []
    for ordinal in range(count.value):
        status = status or driver.cuDeviceGet(ctypes.byref(device), ordinal)
        status = status or driver.cuDeviceGetUuid_v2(uuid, device)
        uuids.append(uuid.raw.hex())
    if status or not uuids:
        return [], f"CUDA shows this task none of them (its status is {status})"
    return uuids, ""


if __name__ == "__main__":
    print(json.dumps(ask_driver()))
