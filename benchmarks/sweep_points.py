"""mltrace's own time for each point of a sweep, beside a plain Hydra + MLflow wrapper's.

    python benchmarks/sweep_points.py

It is what 20 more points add to a sweep, without the time of the job itself. One job does nothing,
and the other is a Python script with losses, whose report has a chart.
"""

import statistics
import sys

import harness

FEW, MORE = 2, 20
LOSSES = "for step in range(1, 41): print(f'[train] step={step} loss={1 / step}')"
JOBS = {"true": ["true"], "losses": [sys.executable, "-c", LOSSES]}
WRAPPER = """
import subprocess, hydra, mlflow

@hydra.main(version_base="1.3")
def main(config):
    mlflow.set_tracking_uri("sqlite:///plain.db")
    with mlflow.start_run():
        mlflow.log_params(dict(config))
        subprocess.run({job!r})

main()
"""


def main():
    cwd = harness.folder()
    for name, job in JOBS.items():
        (cwd / "wrapper.py").write_text(WRAPPER.format(job=job))
        sweep = [
            *harness.MLTRACE,
            "run",
            "-m",
            "tracking.uri=offline",
            "env.N=range(N)",
            "--",
            *job,
        ]
        wrapper = [sys.executable, "wrapper.py", "-m", "+n=range(N)"]
        alone = [
            statistics.median(each)
            for each in zip(*(harness.cost(job, cwd) for _ in range(5)), strict=True)
        ]
        for tool, command in {"mltrace": sweep, "wrapper": wrapper}.items():
            _, few, many = (
                harness.cost([word.replace("(N)", f"({count})") for word in command], cwd)
                for count in (1, FEW, FEW + MORE)
            )
            wall_s, cpu_s = (
                (b - a) / MORE - own for a, b, own in zip(few, many, alone, strict=True)
            )
            print(f"{name}, {tool}: {wall_s:.3f} s, {cpu_s:.3f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
