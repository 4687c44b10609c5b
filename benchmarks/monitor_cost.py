"""CPU and memory of mltrace and of its peers, each watching one training at 10 Hz.

    python benchmarks/monitor_cost.py [--uri URI] [PEER...]

All of a monitor's processes count, also those that live for a moment, and none of the job's. The
observer is on, but it runs in the job: observer_cost.py measures it. Monitors take turns, and each
is measured once it has settled. With the default peer this takes about three minutes.

Without a GPU, every monitor reads the recording of an H100 in tests/standins/nvml, and the job is a
small training that mostly sleeps. The figures then lack the driver's own CPU time and memory.
W&B must be installed to be measured; it runs offline.
"""

import argparse
import os
import sys
import time
from collections import defaultdict
from contextlib import suppress
from statistics import fmean

import harness
import psutil

from mltrace.probes import nvml

MLFLOW = """
import mlflow, sys, time
mlflow.set_tracking_uri(sys.argv[1])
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
}
SLEEPY_TRAINING = """
import itertools, time, torch
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=1e-4)
for step in itertools.count(1):
    loss = weight.square().sum(); loss.backward(); optimizer.step(); optimizer.zero_grad()
    ending = f" loss={loss.item():.4f}\\n" if step % 10 == 0 else "\\r"
    print(f"[train] step={step}{ending}", end="", flush=True)
    time.sleep(0.1)
"""
# Seconds to settle, and to measure. mltrace's window holds several uploads and a preview.
OWN_WINDOW, PEER_WINDOW = (40, 105), (12, 12)
SAMPLE_EVERY_S = 0.05


def watch_memory(process, window_s):
    """Return samples of the resident MiB of a monitor's processes, each by role."""
    samples, end = [], time.monotonic() + window_s
    while time.monotonic() < end:
        with suppress(psutil.NoSuchProcess):
            parts = harness.monitor_processes(process.pid)
            samples.append({role: p.memory_info().rss / 2**20 for role, p in parts.items()})
        time.sleep(SAMPLE_EVERY_S)
    return samples


def cpu_by_role(process):
    """Return the CPU seconds that a monitor's processes have used, by role."""
    seconds = defaultdict(float)
    for role, part in harness.monitor_processes(process.pid).items():
        times = part.cpu_times()
        reaped_s = times.children_user + times.children_system
        if role == "sync_process":
            unreaped_s = sum(sum(child.cpu_times()[:2]) for child in part.children())
            seconds["preview"] = reaped_s + unreaped_s
        if role != "preview":
            # The keeper's children are the job, and those of the sync process are counted above.
            not_own_s = reaped_s if role in ("keeper", "sync_process") else 0
            seconds[role] = harness.cpu_s(part) - not_own_s
    return seconds


def settle(process, seconds):
    """Wait that long, and then until the monitor's memory has stopped growing."""
    time.sleep(seconds)
    while True:
        totals = [sum(sample.values()) for sample in watch_memory(process, 3)]
        if max(totals) - min(totals) < 0.5:
            return


def measure(name, process):
    """Print a monitor's figures, and return its share of a core and its mean and peak memory."""
    settle_s, window_s = OWN_WINDOW if name == "mltrace" else PEER_WINDOW
    settle(process, settle_s)
    before = cpu_by_role(process)
    samples = watch_memory(process, window_s)
    shares = {role: (s - before[role]) / window_s for role, s in cpu_by_role(process).items()}
    for role, share in shares.items():
        mib = [sample.get(role, 0) for sample in samples]
        print(f"  {role}: {share:.2%} of a core, mean {fmean(mib):.1f} MiB, peak {max(mib):.1f}")
    totals = [sum(sample.values()) for sample in samples]
    share, mean, peak = sum(shares.values()), fmean(totals), max(totals)
    print(f"{name}: {share:.2%} of a core, mean {mean:.1f} MiB, peak {peak:.1f}", flush=True)
    if name == "mltrace" and not any("preview" in sample for sample in samples):
        print("  No preview was written in the window, so the true peak is higher.")
    elif name == "mltrace":
        print(
            f"  Without its {shares['preview'] * window_s:.2f} s of previews that is "
            f"{share - shares['preview']:.2%}. In a long run they are limited to 0.1%."
        )
    return share, mean, peak


def measure_peer(name, uri, own):
    peer = harness.quietly([sys.executable, "-c", PEERS[name], uri], harness.folder())
    try:
        cpu, mean, peak = (
            ours / theirs for ours, theirs in zip(own, measure(name, peer), strict=True)
        )
        print(f"mltrace / {name}: CPU {cpu:.3f}, mean memory {mean:.2f}, peak memory {peak:.2f}")
        for process in harness.monitor_processes(peer.pid).values():
            process.kill()
    except (psutil.Error, ZeroDivisionError):
        print(f"{name}: did not run")
    peer.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", default=["mlflow"], help=", ".join(PEERS))
    parser.add_argument("--uri", default="sqlite:///mlflow.db", help="the store to upload to")
    args = parser.parse_args()
    settings = ["observe=true", "telemetry.hz=10", f"tracking.uri={args.uri}"]
    job = ["train", *settings, "experiment=lm_large", "steps=100000"]
    if not nvml.inventory().cards:
        print("There is no GPU, so NVML is replayed.")
        paths = [str(harness.ROOT / "tests/standins/nvml"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        job = ["run", *settings, "--", sys.executable, "-c", SLEEPY_TRAINING]
    # The peers watch the training that mltrace has started, and mltrace is paused meanwhile.
    trainer = harness.quietly([*harness.MLTRACE, *job], harness.folder())
    paused = []
    try:
        own = measure("mltrace", trainer)
        parts = harness.monitor_processes(trainer.pid)
        paused = [parts["main"], parts["sync_process"]]
        for process in paused:
            process.suspend()
        for name in args.peers:
            measure_peer(name, args.uri, own)
    finally:
        for process in paused:
            process.resume()
        trainer.terminate()
        trainer.wait()


if __name__ == "__main__":
    main()
