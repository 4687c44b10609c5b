"""Launch one empty kernel, for ncu to try its counters on. A script; it needs only the driver."""

import ctypes

PTX = b".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry mltrace_probe() { ret; }\n"


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    for name, *args in (
        ("cuInit", 0),
        ("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0),
        ("cuCtxSetCurrent", context),
        ("cuModuleLoadData", ctypes.byref(module), PTX),
        ("cuModuleGetFunction", ctypes.byref(kernel), module, b"mltrace_probe"),
        ("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None),
        ("cuCtxSynchronize",),
    ):
        if error := getattr(cuda, name)(*args):
            raise SystemExit(f"{name} failed with CUDA error {error}")


if __name__ == "__main__":
    main()
