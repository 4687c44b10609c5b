"""`mltrace ls` of 5,000 run directories, beside a script that only reads their JSON files.

    python benchmarks/list_runs.py

They are copies of one real training run. Every time is that of a whole process.
"""

import json
import shutil
import statistics
import subprocess
import sys
import time

import harness

RUNS = 5000
READ = """
import glob, json
for pattern in ("outputs/*/mltrace.json", "outputs/*/result.json"):
    for path in glob.glob(pattern):
        with open(path) as file:
            json.load(file)
"""


def fill(cwd):
    harness.quietly([*harness.MLTRACE, "train", "tracking.uri=offline"], cwd).wait()
    ((real, header, _),) = harness.runs(cwd)
    for number in range(1, RUNS):
        folder = real.with_name(f"copy-{number}")
        # The folders raw/ and artifacts/ stay empty, as `ls` does not open them.
        shutil.copytree(real, folder, ignore=lambda path, names: () if path == str(real) else names)
        copy = header | {"id": folder.name, "created": header["created"] - number}
        (folder / "mltrace.json").write_text(json.dumps(copy, indent=1))


def main():
    cwd = harness.folder()
    fill(cwd)
    ls = [*harness.MLTRACE, "ls"]
    traced = [sys.executable, "-X", "importtime", "-m", "mltrace", "ls", "--json"]
    done = subprocess.run(traced, cwd=cwd, capture_output=True, text=True, check=True)
    assert len(json.loads(done.stdout)) == RUNS
    assert " mltrace.cli" in done.stderr and " mlflow" not in done.stderr
    commands = {"read": [sys.executable, "-c", READ], "ls": ls, "ls --json": [*ls, "--json"]}
    times = {name: [] for name in commands}
    for _ in range(7):
        for name, command in commands.items():
            began = time.perf_counter()
            assert harness.quietly(command, cwd).wait() == 0
            times[name].append(time.perf_counter() - began)
    medians = [f"{name} {statistics.median(seconds):.2f} s" for name, seconds in times.items()]
    print(f"{', '.join(medians)}; MLflow was not imported")


if __name__ == "__main__":
    main()
