"""`mltrace compare` of 1,000 runs in a store, beside MLflow's own search for them.

    python benchmarks/many_runs.py

They are 200 arms of 5 repeats, copied from one real run. Both sides are whole processes.
"""

import json
import random
import statistics
import subprocess
import sys
import time

import harness
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

ARMS, REPEATS = 200, 5
CONDITION = "tags.`mltrace.sweep` = 'many'"
SEARCH = f"""
import mlflow
mlflow.set_tracking_uri("sqlite:///mlflow.db")
assert len(mlflow.search_runs(["1"], {CONDITION!r}, output_format="list")) == {ARMS * REPEATS}
"""


def fill(cwd):
    harness.quietly([*harness.MLTRACE, "train"], cwd).wait()
    client, rng = MlflowClient(f"sqlite:///{cwd}/mlflow.db"), random.Random(0)
    real = client.search_runs(["1"])[0].data
    for number in range(ARMS * REPEATS):
        bs = 1 + number % ARMS
        tags = real.tags | {"mltrace.id": f"many.{number}", "mltrace.sweep": "many"}
        del tags["mlflow.runName"]
        client.log_batch(
            client.create_run("1", tags=tags, run_name=f"bs={bs}").info.run_id,
            [Metric(key, value * rng.gauss(1, 0.01), 0, 0) for key, value in real.metrics.items()],
            [Param(*item) for item in (real.params | {"bs": str(bs)}).items()],
        )


def main():
    cwd = harness.folder()
    fill(cwd)
    compare = [*harness.MLTRACE, "compare", "--filter", CONDITION]
    arms = json.loads(subprocess.check_output([*compare, "--json"], cwd=cwd))["arms"]
    assert [arm["runs"] for arm in arms] == [REPEATS] * ARMS
    commands = {"search": [sys.executable, "-c", SEARCH], "compare": compare}
    times = {name: [] for name in commands}
    for _ in range(5):
        for name, command in commands.items():
            began = time.perf_counter()
            assert harness.quietly(command, cwd).wait() == 0
            times[name].append(time.perf_counter() - began)
    search, compared = map(statistics.median, times.values())
    print(f"search {search:.2f} s, compare {compared:.2f} s, ratio {compared / search:.2f}")


if __name__ == "__main__":
    main()
