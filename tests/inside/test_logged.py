"""From the scalars that the observer recorded to the run's `logged/` series."""

import json
from types import SimpleNamespace

from mltrace.finalize.collectors.observer import logged
from mltrace.record.journal import History
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor


def series(folder, *calls):
    run = RunDir(folder)
    run.observer.mkdir(parents=True)
    for time, (rank, source, step, values) in enumerate(calls, 1):
        fields = {"source": source, "rank": rank, "step": step, "time": time, "values": values}
        with (run.observer / f"{rank}.jsonl").open("a") as file:
            print(json.dumps({"type": "scalars", **fields}), file=file)
    parts = {"history": History(), "redactor": Redactor(()), "artifacts": run.artifacts}
    return [(p.key, p.step, p.value) for p in logged(SimpleNamespace(run=run, **parts)).points]


def test_a_series_comes_from_its_lowest_rank_and_first_library(tmp_path):
    calls = [
        (1, "wandb", 5, {"a": 9, "b": 8}),
        (0, "wandb", 5, {"a": 1}),
        (0, "mlflow", 6, {"a": 2}),
    ]
    assert series(tmp_path, *calls) == [("logged/a", 5, 1), ("logged/b", 5, 8)]


def test_names_that_mlflow_refuses_stay_apart(tmp_path):
    found = series(tmp_path, (0, "wandb", 1, {"x>0": 1, "x<0": 2, "../up": 3}))
    assert found == [("logged/x_0", 1, 1), ("logged/x_0_2", 1, 2), ("logged/_/up", 1, 3)]


def test_all_the_values_of_one_step_are_kept(tmp_path):
    calls = [(0, "mlflow", 0, {"a": value}) for value in (3, 2, 2, 1)]
    assert [value for _, _, value in series(tmp_path, *calls)] == [3, 2, 1]
