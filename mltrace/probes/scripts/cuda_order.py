"""Print the UUIDs of the visible GPUs in CUDA's order, or exit with status 1 if CUDA fails.

This runs as a process of its own, so that mltrace itself never initialises CUDA.
"""

import ctypes
import uuid


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device, uuid_buffer = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    # Each driver call returns 0 on success, and otherwise an error code.
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        raise SystemExit(1)
    # For a MIG slice, the first version of this call gives the UUID of its whole card.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    for ordinal in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(uuid_buffer, device):
            raise SystemExit(1)
        print(f"GPU-{uuid.UUID(bytes=uuid_buffer.raw)}")


if __name__ == "__main__":
    main()
