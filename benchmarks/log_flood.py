"""A job that prints 1 GB, under mltrace and writing to a file by itself.

    python benchmarks/log_flood.py

The output has carriage returns, invalid UTF-8 and a 100 MB line. The job times itself.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time

import harness

JOB = r"""
import os, time
start = time.perf_counter()
lines = b"a line of ordinary output, and then a frame".ljust(69, b".") + b"\n"
block = (lines + b"\rworking \xff\xfe on it".ljust(30, b".")) * 10
for n in range(900_000):
    os.write(1, block)
    if n == 450_000:
        for _ in range(100):
            os.write(1, b"x" * 1_000_000)
open("seconds", "w").write(str(time.perf_counter() - start))
"""


def main():
    job = [sys.executable, "-c", JOB]
    times, peaks, totals = {"file": [], "mltrace": []}, {}, []
    for _ in range(9):
        for name in times:
            cwd = harness.folder()
            if name == "file":
                with (cwd / "log").open("ab") as log:
                    subprocess.run(job, cwd=cwd, stdout=log, check=True)
            else:
                began = time.perf_counter()
                process = harness.quietly([*harness.MLTRACE, "run", "--", *job], cwd)
                harness.track_peaks(process, peaks)
                totals.append(time.perf_counter() - began)
                assert harness.runs(cwd)[0][2]["outcome"] == "ok"
            times[name].append(float((cwd / "seconds").read_text()))
            shutil.rmtree(cwd)
            os.sync()
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print({name: [round(s, 2) for s in seconds] for name, seconds in times.items()})
    print(f"ratio of the job's median times {medians['mltrace'] / medians['file']:.2f}")
    print(f"until uploaded {statistics.median(totals):.0f} s; peak MiB {peaks}")


if __name__ == "__main__":
    main()
