"""Stands in for ncu 2025.3.1: runs the program, and replays what the real one wrote on an H100.

tests/fixtures/ncu/ has the reports, their exports, and ncu's lists cut down to their names.
NCU_REPLAY is a fault: "missing" or "truncated" for the report, "denied" for the counters.
With "silent" it prints nothing, so that a test can print its messages at other times.
With NCU_COMPRESSES it writes a .ncu-repz file, as newer versions do.
"""

import lzma
import os
import re
import subprocess
import sys
from pathlib import Path

RECORDED = Path(__file__).parents[1] / "fixtures" / "ncu"
FAULT = os.environ.get("NCU_REPLAY")


def recorded(name):
    path = RECORDED / name
    return path.read_bytes() if path.exists() else lzma.decompress(Path(f"{path}.xz").read_bytes())


def replay(name):
    sys.stdout.buffer.write(recorded(name))


def parse(words):
    known = dict(re.findall(r"(--[\w-]+)(.*)", recorded("help.txt").decode()))
    options = {}
    while words and words[0].startswith("--"):
        name = words.pop(0)
        options[name] = words.pop(0) if known[name].endswith(" arg") else None
    return options, words


def export(options):
    assert (os.environ["LC_ALL"], options["--print-units"]) == ("C", "base")
    report = Path(options["--import"]).read_bytes()
    for name in (path.name.partition(".")[0] for path in RECORDED.glob("*.ncu-rep.xz")):
        if recorded(f"{name}.ncu-rep") == report:
            replay(f"{name}.{options['--page']}.csv")
            return 0
    replay("truncated.txt")
    return 1


def recording_for(options):
    pattern = options.get("--kernel-name", "").removeprefix("regex:")
    kernel = re.search(r'Profiling "(.*)"', recorded("survey.log").decode())[1]
    if not re.search(pattern, kernel):
        return "no_kernel"
    if "--set" in options:
        return "flash_327_cold" if options["--cache-control"] == "all" else "flash_327_warm"
    return "survey" if "--filter-mode" in options else "every_launch"


def capture(options, program):
    """A signal ends this without a report, so a report shows that mltrace spared it."""
    assert options["--clock-control"] == "none"
    if FAULT == "denied":
        print("==ERROR== ERR_NVGPUCTRPERM")
        return 1
    if "--export" not in options:
        return 0
    status, name = subprocess.call(program), recording_for(options)
    if FAULT != "silent":
        replay(f"{name}.log")
    if name != "no_kernel" and FAULT != "missing":
        report = recorded(f"{name}.ncu-rep")
        suffix = ".ncu-rep"
        if os.environ.get("NCU_COMPRESSES"):
            import pyarrow

            report, suffix = pyarrow.compress(report, "zstd", asbytes=True), ".ncu-repz"
        size = len(report) // (2 if FAULT == "truncated" else 1)
        Path(options["--export"] + suffix).write_bytes(report[:size])
    return status


def main():
    options, program = parse(sys.argv[1:])
    if "--import" in options:
        return export(options)
    return capture(options, program) if program else replay(f"{sys.argv[1][2:]}.txt")


if __name__ == "__main__":
    sys.exit(main())
