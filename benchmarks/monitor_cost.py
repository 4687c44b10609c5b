"""CPU and memory of mltrace and of its peers, each watching one training on a GPU at 10 Hz.

    python benchmarks/monitor_cost.py [PEER...]

All of a monitor's processes count, and none of the job's. Monitors take turns, and each is measured
once it has settled. W&B must be installed to be measured; it runs offline.
"""

import sys
import time

import harness

MLFLOW = """
import mlflow, time
mlflow.set_tracking_uri("sqlite:///mlflow.db")
mlflow.set_system_metrics_sampling_interval(0.1)
mlflow.set_system_metrics_samples_before_logging({})
with mlflow.start_run(log_system_metrics=True): time.sleep(600)
"""
PEERS = {
    "mlflow": MLFLOW.format(1),
    # Keeps only the mean of each ten samples, and so no spike.
    "mlflow-averaging": MLFLOW.format(10),
    "wandb": """
import time, wandb
wandb.init(mode="offline", settings=wandb.Settings(x_stats_sampling_interval=0.1))
time.sleep(600)
""",
    "nvml": """
import itertools, time, pynvml as n
n.nvmlInit(); g = n.nvmlDeviceGetHandleByIndex(0); gpm = n.nvmlGpmSampleAlloc()
for tick in itertools.count():
    n.nvmlDeviceGetMemoryInfo(g, n.nvmlMemory_v2); n.nvmlDeviceGetUtilizationRates(g)
    n.nvmlDeviceGetFieldValues(g, [186]); n.nvmlDeviceGetClockInfo(g, 1)
    n.nvmlDeviceGetCurrentClocksEventReasons(g)
    if tick % 10 == 0:
        n.nvmlDeviceGetTotalEnergyConsumption(g); n.nvmlGpmSampleGet(g, gpm)
        n.nvmlDeviceGetTemperature(g, 0); n.nvmlDeviceGetComputeRunningProcesses(g)
    time.sleep(0.1)
""",
}
# Seconds to settle, and to measure. mltrace's window must hold several uploads.
WINDOWS = {"mltrace": (60, 45), "nvml": (1, 8)}
PEER_WINDOW = (8, 12)
TRAIN = [*harness.MLTRACE, "train", "experiment=lm_large", "steps=100000"]


def measure(name, process):
    settle_s, window_s = WINDOWS.get(name, PEER_WINDOW)
    time.sleep(settle_s)
    parts = harness.monitor_processes(process.pid)
    before = {role: (harness.cpu_s(p), p.memory_info().rss) for role, p in parts.items()}
    time.sleep(window_s)
    total = 0
    for role, part in parts.items():
        share = (harness.cpu_s(part) - before[role][0]) / window_s
        total += share
        memory = f"{before[role][1] / 2**20:.1f} -> {part.memory_info().rss / 2**20:.1f} MiB"
        print(f"  {name} {role}: {share:.2%} of a core, {memory}")
    print(f"{name}: {total:.2%} of a core", flush=True)


def main():
    names = sys.argv[1:] or list(PEERS)
    # The peers watch the training that mltrace has started, and mltrace is paused meanwhile.
    trainer = harness.quietly(TRAIN, harness.folder())
    measure("mltrace", trainer)
    paused = [p for role, p in harness.monitor_processes(trainer.pid).items() if role != "keeper"]
    for process in paused:
        process.suspend()
    try:
        for name in PEERS.keys() & names:
            peer = harness.quietly([sys.executable, "-c", PEERS[name]], harness.folder())
            try:
                measure(name, peer)
                for process in harness.monitor_processes(peer.pid).values():
                    process.kill()
            except harness.psutil.Error:
                print(f"{name}: did not run")
            peer.wait()
    finally:
        for process in paused:
            process.resume()
        trainer.terminate()
        trainer.wait()


if __name__ == "__main__":
    main()
