"""The observer in real training loops: it counts their steps, and changes nothing in them."""

import json
import os
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from mltrace.features.training.observed import pauses_by_step
from mltrace.formats.observer_files import ProcessReader, read_scalars
from tests.helpers import PYTHON, ROOT

pytestmark = pytest.mark.e2e

SCENARIOS = Path(__file__).with_name("scenarios.py")
SITE = ROOT / "mltrace" / "inside" / "site"
STEPS = 30
# What these return, such as their losses and compiled graphs, must not depend on the observer.
COMPARED = ["plain", "workers", "scheduler", "compiled_adam", "compiled_without_a_break"]
UNSEEN = [*COMPARED, "lazy_batches", "introspection", "compiled_with_the_model", "transformed"]
# The samples of one step.
COUNTED = dict.fromkeys([*COMPARED, "gan", "overflows", "subclass", "for_each_parameter"], 8)
COUNTED |= {"zero_redundancy": 8, "accumulation": 32, "accelerate": 16, "lightning": 16}
COUNTED |= {"closure": 0, "state_dict_first": 8}
OTHERS = ["pauses", "unusual_batch", "closed_descriptors", "pickled_optimizer"]
OTHERS += ["teacher", "in_a_thread", "two_loaders", "signal_handler", "saved_attributes"]
OTHERS += ["tensorboard", "wandb", "mlflow"]


class Scenario:
    def __init__(self, folder, pid, returned):
        self.returned = returned
        self.folder = folder / str(pid)
        self.folder.mkdir()
        for path in folder.glob(f"*-{pid}-*.jsonl"):
            shutil.move(path, self.folder)

    @property
    def process(self):
        (process,) = ProcessReader(self.folder).read()
        return process

    @property
    def scalars(self):
        (path,) = self.folder.iterdir()
        return [(one.step, *item) for one in read_scalars(path) for item in one.values.items()]


def run_scenarios(folder, names, script=SCENARIOS, **variables):
    private = {name: str(folder) for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR")}
    environment = os.environ | private | {"WANDB_ERROR_REPORTING": "false"} | variables
    done = subprocess.run(
        [PYTHON, script, *names], cwd=folder, env=environment, capture_output=True, text=True
    )
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"name"')]
    assert [line["name"] for line in lines] == names, done.stderr[-6000:]
    return {line["name"]: Scenario(folder, line["pid"], line["returned"]) for line in lines}


@pytest.fixture(scope="module")
def observed(tmp_path_factory, empty_database):
    folder = tmp_path_factory.mktemp("observed")
    variables = {"PYTHONPATH": str(SITE), "MLTRACE_OBSERVER_DIR": str(folder)}
    database = shutil.copy(empty_database, folder)
    return run_scenarios(folder, [*COUNTED, *OTHERS], DATABASE=str(database), **variables)


def test_each_training_step_counts_once_with_its_samples(observed):
    for name, samples in COUNTED.items():
        process = observed[name].process
        assert (process.steps, process.is_countable, process.faults) == (STEPS, True, {}), name
        assert sum(span.samples for span in process.spans) == STEPS * samples, name
    assert observed["overflows"].returned == 20
    assert [observed[name].process.identity.prefetched for name in ("plain", "workers")] == [0, 4]

    # These share the fixture, which is too slow to make again in each of xdist's workers.
    check_pauses(observed["pauses"].process)
    for name in ("teacher", "in_a_thread"):
        assert pauses_by_step(observed[name].process) == {21: {"evaluation": 0}}, name
    # Where the loop is very fast, only some spans count them.
    spans = observed["teacher"].process.spans
    counted = [n for a, b in pairwise(spans) if b.is_counted for n in range(a.step, b.step)]
    assert sum(span.work.get("inferences", 0) for span in spans) == sum(n >= 10 for n in counted)
    assert observed["two_loaders"].process.spans[-1].samples is None
    check_surprises(observed)
    check_scalars(observed)


def check_pauses(process):
    causes = {step: set(names) for step, names in pauses_by_step(process).items()}
    # A compilation that is quicker than a span is noticed at the end of that span.
    compiled = [step for step, names in causes.items() if "compilation" in names]
    assert len(compiled) == 2
    assert compiled[1] >= 20
    others = {step: names - {"compilation"} for step, names in causes.items()}
    assert {step: names for step, names in others.items() if names} == {
        6: {"checkpoint"},
        11: {"evaluation"},
        14: {"evaluation"},
        17: {"checkpoint"},
    }
    assert process.totals["recompilations"] == 1
    assert process.totals["compile_s"] > 0


def check_surprises(observed):
    process = observed["unusual_batch"].process
    assert process.faults == {"data_loaders": "RuntimeError('no shape')"}
    assert process.steps == STEPS

    assert observed["signal_handler"].returned == "raised"
    assert observed["saved_attributes"].returned == 0.01

    assert observed["closed_descriptors"].returned == 0
    assert observed["closed_descriptors"].process.steps == STEPS

    # A process without the observer can use an optimizer that was pickled under it.
    code = """if True:
        import pickle, sys, torch
        optimizer = pickle.loads(bytes.fromhex(sys.stdin.read()))
        parameters = optimizer.param_groups[0]["params"]
        for parameter in parameters: parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    """
    pickled = observed["pickled_optimizer"].returned
    subprocess.run([PYTHON, "-c", code], input=pickled, text=True, check=True)


def check_scalars(observed):
    assert observed["tensorboard"].scalars == [
        (10, "loss", 0.5),
        (20, "loss", 0.25),
        (20, "val/loss", 0.75),
        (20, "accuracy/top1", 0.5),
        (20, "accuracy/top5", 1.0),
        (20, "other/train/loss", 1.0),
        (20, "lr", 0.5),
    ]
    assert observed["wandb"].scalars == [
        (0, "loss", 0.5),
        (0, "eval.score", 3),
        (1, "rate", 0.125),
        (1, "loss", 0.25),
        (40, "loss", 0.125),
    ]
    assert observed["mlflow"].scalars == [(10, "loss", 0.5), (20, "loss", 0.25)]
    assert observed["mlflow"].returned == {"loss": 0.25, "system/cpu": 3}
    doubled = [entry for entry in observed["lightning"].scalars if entry[1] == "doubled"]
    assert doubled == [(9, "doubled", 18), (19, "doubled", 38), (29, "doubled", 58)]


def test_losses_random_state_and_compiled_graphs_are_the_same(tmp_path_factory):
    folder = tmp_path_factory.mktemp("on")
    in_a_sweep = {"PYTHONPATH": str(SITE), "MLTRACE_OBSERVER_DIR": str(folder)}
    in_a_sweep["MLTRACE_OBSERVER_SWEEP_SPAN"] = "0,1"
    on = run_scenarios(folder, UNSEEN, **in_a_sweep)
    off = run_scenarios(tmp_path_factory.mktemp("off"), UNSEEN)
    for name in UNSEEN:
        assert on[name].process.steps == STEPS, name
        assert on[name].returned == off[name].returned, name
    assert len(on["compiled_without_a_break"].returned[1]) == 2
