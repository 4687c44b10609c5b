"""mltrace's own time for each point of a sweep, beside a plain Hydra + MLflow wrapper's.

    python benchmarks/sweep_points.py [URI]

It is what 20 more points add to a sweep, without the time of the job itself, as the median of three
rounds. One job does nothing, and the other is a Python script with losses, whose report has a
chart. mltrace is offline, unless it is given a store.
"""

import sys
from statistics import median

import harness

FEW, MORE, ROUNDS = 2, 20, 3
LOSSES = "for step in range(1, 41): print(f'[train] step={step} loss={1 / step}')"
JOBS = {"true": ["true"], "losses": [sys.executable, "-c", LOSSES]}


def point_cost(command, job, cwd):
    """Return the seconds and CPU seconds that a point adds to its job."""
    few, many = (
        harness.cost([word.replace("POINTS", f"range({count})") for word in command], cwd)
        for count in (FEW, FEW + MORE)
    )
    alone = map(median, zip(*(harness.cost(job, cwd) for _ in range(5)), strict=True))
    return [(b - a) / MORE - own for a, b, own in zip(few, many, alone, strict=True)]


def main():
    uri = sys.argv[1] if sys.argv[1:] else "offline"
    sweep = [*harness.MLTRACE, "run", "-m", f"tracking.uri={uri}", "env.N=POINTS", "--"]
    cwd = harness.folder()
    for name, job in JOBS.items():
        wrapper = [*harness.wrapper(job, cwd), "-m", "+n=POINTS"]
        for tool, command in {"mltrace": sweep + job, "wrapper": wrapper}.items():
            # The first sweep creates the store.
            harness.cost([word.replace("POINTS", "0") for word in command], cwd)
            costs = [point_cost(command, job, cwd) for _ in range(ROUNDS)]
            wall_s, cpu_s = map(median, zip(*costs, strict=True))
            print(f"{name}, {tool}: {wall_s:.3f} s, {cpu_s:.3f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
