"""Print the GPUs' UUIDs in CUDA's order. Run as a script, so that nobody else initialises CUDA."""

import ctypes
import uuid


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        raise SystemExit(1)
    # For a MIG slice, the first version of this call gives the UUID of its whole card.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    for ordinal in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(raw, device):
            raise SystemExit(1)
        print(f"GPU-{uuid.UUID(bytes=raw.raw)}")


if __name__ == "__main__":
    main()
