"""`mltrace sync` of many offline runs into SQLite, beside a loop over MLflow's client.

    python benchmarks/sync_runs.py [RUNS]

The runs are copies of one real run. The loop logs the same params, tags, metrics and files. To
save time it uploads only a quarter of the runs, and its time without the start is scaled up.
"""

import json
import shutil
import sys

import harness

JOB = "for step in range(1, 41): print(f'[train] step={step} loss={1 / step}')"
LOOP = """
import json, pathlib, sys, mlflow
from mlflow.entities import Metric, Param, RunTag
client = mlflow.MlflowClient(f"sqlite:///plain{sys.argv[1]}.db")
for folder in sorted(pathlib.Path("outputs").glob("copy*"))[: int(sys.argv[1])]:
    header, result = (json.loads((folder / n).read_text()) for n in ("mltrace.json", "result.json"))
    events = list(map(json.loads, (folder / "journal.jsonl").read_text().splitlines()))
    points = [Metric(*point) for event in events for point in event.get("points", ())]
    points += [Metric(key, value, 0, 0) for key, value in result["metrics"].items()]
    tags = [RunTag(*tag) for e in (header, result, *events) for tag in e.get("tags", {}).items()]
    run = client.create_run("0").info.run_id
    client.log_batch(run, points, [Param(*item) for item in header["params"].items()], tags)
    client.log_artifacts(run, folder / "artifacts")
    client.set_terminated(run)
"""


def fill(cwd, count):
    command = [*harness.MLTRACE, "run", "tracking.uri=offline", "--", sys.executable, "-c", JOB]
    harness.quietly(command, cwd).wait()
    ((real, header, _),) = harness.runs(cwd)
    for number in range(count):
        copy = shutil.copytree(real, real.with_name(f"copy{number}"))
        (copy / "mltrace.json").write_text(json.dumps(header | {"id": copy.name}))
    shutil.rmtree(real)


def main():
    cwd, count = harness.folder(), int(sys.argv[1]) if sys.argv[1:] else 2000
    fill(cwd, count)
    wall_s, cpu_s = harness.cost([*harness.MLTRACE, "sync"], cwd)
    print(f"sync of {count} runs: {wall_s:.1f} s, {cpu_s:.1f} s of CPU", flush=True)
    none, some = (harness.cost([sys.executable, "-c", LOOP, str(n)], cwd) for n in (0, count // 4))
    wall_s, cpu_s = (a + (b - a) * count / (count // 4) for a, b in zip(none, some, strict=True))
    print(f"the loop, scaled to {count} runs: {wall_s:.1f} s, {cpu_s:.1f} s of CPU")


if __name__ == "__main__":
    main()
