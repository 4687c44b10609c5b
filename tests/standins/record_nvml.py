"""Record NVML's answers under a bursty load, for nvml/pynvml.py to replay. Needs a Hopper GPU.

    python tests/standins/record_nvml.py tests/fixtures/h100_nvml.json

The load is matrix products, a pause with a 250 ms spike of 40 GiB, and more products.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import pynvml as n

LOAD = """
import time, torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
def work(seconds):
    end = time.time() + seconds
    while time.time() < end:
        for _ in range(20): a @ a
        torch.cuda.synchronize()
work(0.01); print(flush=True); time.sleep(0.5); work(1.5); time.sleep(0.3)
spike = torch.empty(40 << 30, device="cuda", dtype=torch.uint8)
time.sleep(0.25); del spike; torch.cuda.empty_cache(); work(1.5); time.sleep(1)
"""
GPM_IDS = [2, 3, 5, 10, 20, 21, 60, 61]


def answer(call):
    try:
        return call()
    except n.NVMLError as error:
        return {"error": error.value}


def pick(struct, *names):
    return {name: getattr(struct, name) for name in names}


def main():
    n.nvmlInit()
    gpu = n.nvmlDeviceGetHandleByIndex(0)
    samples = [n.nvmlGpmSampleAlloc(), n.nvmlGpmSampleAlloc()]

    def gpm():
        samples.reverse()
        n.nvmlGpmSampleGet(gpu, samples[1])
        query = n.c_nvmlGpmMetricsGet_t(version=1, numMetrics=len(GPM_IDS))
        query.sample1, query.sample2 = samples
        for slot, metric in enumerate(GPM_IDS):
            query.metrics[slot].metricId = metric
        n.nvmlGpmMetricsGet(query)
        return {m.metricId: [m.nvmlReturn, m.value] for m in query.metrics[: len(GPM_IDS)]}

    def instant_power():
        field = n.nvmlDeviceGetFieldValues(gpu, [186])[0]
        return [field.nvmlReturn, field.value.uiVal]

    static = {
        "driver": n.nvmlSystemGetDriverVersion,
        "cuda": n.nvmlSystemGetCudaDriverVersion,
        "name": lambda: n.nvmlDeviceGetName(gpu),
        "uuid": lambda: n.nvmlDeviceGetUUID(gpu),
        "power_limit": lambda: n.nvmlDeviceGetEnforcedPowerLimit(gpu),
        "pci": lambda: pick(n.nvmlDeviceGetPciInfo(gpu), "busId"),
        "mig_mode": lambda: n.nvmlDeviceGetMigMode(gpu),
        "gpm_support": lambda: pick(n.nvmlGpmQueryDeviceSupport(gpu), "isSupportedDevice"),
    }
    changing = {
        "memory": lambda: pick(n.nvmlDeviceGetMemoryInfo(gpu, n.nvmlMemory_v2), "total", "used"),
        "memory_v1": lambda: pick(n.nvmlDeviceGetMemoryInfo(gpu), "total", "used"),
        "utilization": lambda: pick(n.nvmlDeviceGetUtilizationRates(gpu), "gpu", "memory"),
        "instant_power": instant_power,
        "power": lambda: n.nvmlDeviceGetPowerUsage(gpu),
        "clocks": lambda: [n.nvmlDeviceGetClockInfo(gpu, kind) for kind in range(3)],
        "reasons": lambda: n.nvmlDeviceGetCurrentClocksEventReasons(gpu),
        "energy": lambda: n.nvmlDeviceGetTotalEnergyConsumption(gpu),
        "temperature": lambda: n.nvmlDeviceGetTemperature(gpu, 0),
        "processes": lambda: [p.pid for p in n.nvmlDeviceGetComputeRunningProcesses(gpu)],
        "ecc": lambda: [n.nvmlDeviceGetTotalEccErrors(gpu, kind, 0) for kind in range(2)],
        "gpm": gpm,
    }
    load = subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE)
    load.stdout.readline()
    n.nvmlGpmSampleGet(gpu, samples[1])
    frames, start = [], time.monotonic()
    # GPM wants more than 100 ms between samples.
    for tick in range(1, 44):
        time.sleep(max(0, start + tick * 0.11 - time.monotonic()))
        frame = {name: answer(call) for name, call in changing.items()}
        frames.append({"t": round(time.monotonic() - start, 3), **frame})
    load.wait()
    head = json.dumps({name: answer(call) for name, call in static.items()})
    rows = ",\n".join(map(json.dumps, frames))
    Path(sys.argv[1]).write_text(f'{{"static": {head},\n"frames": [\n{rows}\n]}}\n')


if __name__ == "__main__":
    main()
