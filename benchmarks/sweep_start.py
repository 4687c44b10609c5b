"""Seconds from a sweep's command to its first job, beside a plain Hydra app's multirun.

    python benchmarks/sweep_start.py

Both check every point before they start the first, which prints the time. The rest is not run.
"""

import signal
import statistics
import subprocess
import sys
import time

import harness

SIZES = (2, 200, 400, 800)
APP = """
import time, hydra

@hydra.main(version_base="1.3")
def main(config):
    print("started", time.time(), flush=True)

main()
"""


def delay_s(command, cwd):
    typed = time.time()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=cwd, text=True, **pipes) as process:
        line = next(line for line in process.stdout if line.startswith("started"))
        process.send_signal(signal.SIGTERM)
        process.communicate()
    return float(line.split()[1]) - typed


def main():
    cwd = harness.folder()
    (cwd / "app.py").write_text(APP)
    for size in SIZES:
        values = f"range({size})"
        sweep = [*harness.MLTRACE, "run", "-m", "tracking.uri=offline", f"vars.n={values}"]
        commands = {
            "Hydra": [sys.executable, "app.py", "-m", f"+n={values}"],
            "mltrace": [*sweep, "--", "date", "+started %s.%N ${vars.n}"],
        }
        # Hydra is slow, and one size is enough to compare with.
        if size > SIZES[1]:
            del commands["Hydra"]
        medians = {
            n: statistics.median(delay_s(c, cwd) for _ in range(3)) for n, c in commands.items()
        }
        print(f"{size} points:", ", ".join(f"{name} {s:.2f} s" for name, s in medians.items()))


if __name__ == "__main__":
    main()
