"""Seconds from the command typed to the job started: mltrace, and a plain Hydra + MLflow wrapper.

    python benchmarks/start_delay.py

Both have a store that exists already. The job prints the time at which it starts.
"""

import statistics
import subprocess
import time

import harness

JOB = ["date", "+%s.%N"]


def delay_s(command, cwd):
    typed = time.time()
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True)
    return float(done.stdout.split()[0]) - typed


def main():
    cwd = harness.folder()
    commands = {
        "wrapper": [*harness.wrapper(JOB, cwd), "+bs=16"],
        "mltrace": [*harness.MLTRACE, "run", "env.BS=16", "--", *JOB],
    }
    rounds = [{name: delay_s(c, cwd) for name, c in commands.items()} for _ in range(8)][1:]
    medians = {name: statistics.median(r[name] for r in rounds) for name in commands}
    print(*(f"{name} {seconds:.2f} s," for name, seconds in medians.items()), end=" ")
    print(f"ratio {medians['mltrace'] / medians['wrapper']:.3f}")


if __name__ == "__main__":
    main()
