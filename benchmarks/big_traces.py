"""The time and memory of `mltrace inspect` on a large trace, beside HolisticTraceAnalysis (HTA).

    python benchmarks/big_traces.py [PYTHON_WITH_HTA]

The traces repeat the steps of a recording from an H100, with its modules and shapes. mltrace
places its kernels and counts its FLOPs. HTA loads the 100 MB one, and computes its temporal
breakdown. Each figure is of a whole process, with its imports.
"""

import gzip
import json
import os
import statistics
import subprocess
import sys
import textwrap
import time

from harness import MLTRACE, ROOT, folder

RECORDING = ROOT / "tests" / "fixtures" / "traces" / "checkpointed.json.gz"
# With its rounding to microseconds, HTA fails one of its own assertions on this recording.
os.environ["HTA_DISABLE_NS_ROUNDING"] = "1"
HTA = """
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_dir=".").get_temporal_breakdown(visualize=False)
"""
WRITE = (
    "import big_traces, pathlib, sys; big_traces.write(pathlib.Path(sys.argv[1]), int(sys.argv[2]))"
)
IDS = ("External id", "correlation", "Sequence number")


def shifted(event, copy):
    moved = event | {"ts": round(event["ts"] + copy * 1e6, 3)}
    if event["name"].startswith("ProfilerStep#"):
        moved["name"] = f"ProfilerStep#{int(event['name'].partition('#')[2]) + 3 * copy}"
    if "id" in event:
        moved["id"] += copy * 100_000
    if "args" in event:
        ids = {key: event["args"][key] + copy * 100_000 for key in IDS if key in event["args"]}
        moved["args"] = event["args"] | ids
    return moved


def write(path, size):
    """Write the events with about as much white space as torch.profiler does."""
    events = json.loads(gzip.decompress(RECORDING.read_bytes()))["traceEvents"]
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "distributedInfo": {"rank": 0}, "traceEvents": [\n')
        copy = 0
        while file.tell() < size:
            lines = (json.dumps(shifted(event, copy)) for event in events)
            file.write(",\n" * bool(copy) + textwrap.indent(",\n".join(lines), " " * 24))
            copy += 1
        file.write("\n]}")


def measure(command, cwd):
    """Return the seconds and the peak MiB of a command."""
    start = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    for size, repeats in ((10**8, 3), (10**9, 1)):
        path = folder() / "trace.json"
        # A child inherits its parent's peak of memory, so another process writes the file.
        subprocess.run(
            [sys.executable, "-c", WRITE, path, str(size)], cwd=ROOT / "benchmarks", check=True
        )
        commands = {"mltrace": [*MLTRACE, "inspect", "--json", path]}
        if sys.argv[1:] and size == 10**8:
            commands["HTA"] = [sys.argv[1], "-c", HTA]
        rounds = [{n: measure(c, path.parent) for n, c in commands.items()} for _ in range(repeats)]
        for name in commands:
            seconds, mib = map(statistics.median, zip(*(one[name] for one in rounds), strict=True))
            print(f"{path.stat().st_size / 1e6:,.0f} MB, {name}: {seconds:.1f} s, {mib:.0f} MiB")
        path.unlink()


if __name__ == "__main__":
    main()
