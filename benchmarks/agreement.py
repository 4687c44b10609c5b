"""mltrace's GPU figures against nvidia-smi and the energy counter, read beside the same sweep.

python benchmarks/agreement.py experiment=lm_large -m bs=16,32,256
"""

import csv
import subprocess
import sys
import threading
import time
from datetime import datetime

import harness
import numpy as np
import pynvml


def main():
    cwd = harness.folder()
    fields = "timestamp,memory.used,power.draw.instant"
    query = ["nvidia-smi", "-i", "0", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    with (cwd / "smi.csv").open("w") as file:
        smi = subprocess.Popen([*query, "-lms", "50"], stdout=file)
    pynvml.nvmlInit()
    gpu, counter = pynvml.nvmlDeviceGetHandleByIndex(0), []

    def poll():
        while smi.poll() is None:
            counter.append((time.time(), pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000))
            time.sleep(0.05)

    threading.Thread(target=poll).start()
    command = [*harness.MLTRACE, "train", *sys.argv[1:]]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    smi.terminate()
    smi.wait()
    print(done.stderr, done.stdout[done.stdout.rfind("\narm ") :], f"exit {done.returncode}")

    rows = [row for row in csv.reader((cwd / "smi.csv").open()) if len(row) == 3][:-1]
    times = np.array([datetime.strptime(r[0], "%Y/%m/%d %H:%M:%S.%f").timestamp() for r in rows])
    memory, power = np.array([row[1:] for row in rows], dtype=float).T
    for run, header, result in harness.runs(cwd):
        start, end = harness.job_span(run)
        during, ours = (times >= start) & (times <= end), result["metrics"]
        energy = np.diff(np.interp([start, end], *np.array(counter).T))[0]
        theirs = {
            "gpu/peak_memory_mib": memory[during].max(),
            "gpu/mean_power_w": np.trapezoid(power[during], times[during]) / np.ptp(times[during]),
            "gpu/peak_power_w": power[during].max(),
            "gpu/energy_j": energy,
            "step_time_s": ours.get("reported/avg_sec_per_step"),
        }
        for key, value in theirs.items():
            if value and key in ours:
                error = f"{ours[key] / value - 1:+.2%}"
                print(f"{header['name']:10}{key:22}{ours[key]:12.4f}{value:12.4f}{error:>9}")
        polled = [np.interp(np.arange(start + lag, end, 5), times, power) for lag in range(5)]
        worst = max(abs(p.mean() * (end - start) / energy - 1) for p in polled if len(p))
        print(f"{header['name']:10}energy from power polled every 5 s errs up to {worst:.1%}")


if __name__ == "__main__":
    main()
