"""`mltrace inspect` on GPU traces and logs of two sizes, beside a peer.

    python benchmarks/big_files.py

Prints the CPU seconds and peak memory of each whole process. A trace's peer is pandas. A log's is
a loop that tries one regular expression on each line, which is what a user would write.
"""

import json
import os
import random
import subprocess
import sys
import time

import harness

PANDAS = """
import sys, pandas
frame = pandas.read_csv(sys.argv[1], skipinitialspace=True)
pandas.to_datetime(frame.pop("timestamp"))
numbers = frame.iloc[:, 1:].apply(lambda cells: cells.str.removesuffix(
    " " + cells.name.split("[")[1][:-1]).astype(float))
numbers.groupby(frame["index"]).agg(["max", "mean"])
print(len(frame))
"""
LOOP = r"""
import re, sys
loss = re.compile(r"step: +(\d+) +loss: +(\S+)")
print(len([float(found[2]) for line in open(sys.argv[1]) if (found := loss.search(line))]))
"""
GPUS = 8
CHATTER = (
    "[2026-03-02 10:00:00,114] [INFO] [rank 3] loader.py:212 read shard {} of the corpus (ok)\n"
)
STEP = "[titan] 2026-03-02 10:00:00,114 - INFO - step: {}  loss: {:.4f}  grad_norm: {:.4f}  memory: 41.50GiB(52.40%)  tps: {:,}  tflops: {:.2f}  mfu: {:.2f}%\n"  # fmt: skip # noqa: E501


def write_trace(file, rows):
    file.write("timestamp, index, utilization.gpu [%], memory.used [MiB], power.draw [W]\n")
    for second in range(rows // GPUS):
        stamp = time.strftime("%Y/%m/%d %H:%M:%S", time.gmtime(1_780_000_000 + second))
        for gpu in range(GPUS):
            n = 7919 * (GPUS * second + gpu)
            cells = f"{n % 101} %, {60_000 + n % 2003} MiB, {400 + n % 30_011 / 100:.2f} W"
            file.write(f"{stamp}.{100 + gpu}, {gpu}, {cells}\n")
    return rows


def write_log(file, size, chatter):
    """`chatter` other lines come with each step's line."""
    others, step = "".join(map(CHATTER.format, range(chatter))), 0
    while size > 0:
        step += 1
        noise = random.random()
        speeds = (6000 + round(500 * noise), 400 + 30 * noise, 40 + 3 * noise)
        size -= file.write(others + STEP.format(step, 2 + random.random(), 1 + noise, *speeds))
    return step


def measure(command):
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return output, f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss >> 10} MiB"


def main():
    cases = [(f"trace, {n:,} rows", PANDAS, write_trace, n) for n in (500_000, 5_000_000)]
    cases += [
        (f"log, {mb:,} MB, a step in {chatter + 1} lines", LOOP, write_log, mb * 10**6, chatter)
        for chatter in (99, 0)
        for mb in (100, 1000)
    ]
    path = harness.folder() / "file"
    for name, peer, write, *size in cases:
        with path.open("w") as file:
            rows = write(file, *size)
        summary, ours = measure([*harness.MLTRACE, "inspect", "--json", path])
        count, theirs = measure([sys.executable, "-c", peer, path])
        assert json.loads(summary)["rows"] == int(count) == rows
        print(f"{name}: mltrace {ours}; peer {theirs}", flush=True)
        path.unlink()


if __name__ == "__main__":
    main()
