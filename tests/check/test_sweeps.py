"""What a sweep, the headline and the gate say about an arm that computes something else."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest

from mltrace.comparison.compare import compare
from mltrace.comparison.view import Check, Sameness
from mltrace.managing import compare as managing
from mltrace.report import answer, page
from mltrace.report.gate import regressions
from tests.helpers import OFFLINE, PYTHON, made_run

JOB = """
    import os, sys
    folder, rate = sys.argv[2], float(sys.argv[4])
    import torch
    assert not os.path.exists(f"{folder}/last.pt"), "it would resume from a pass"
    model = torch.nn.Linear(4, 4)
    for step in range(30):
        model(torch.randn(8, 4)).square().mean().backward()
        for weights in model.parameters():
            weights.data -= rate * weights.grad
        model.zero_grad()
        torch.save(model.state_dict(), f"{folder}/last.pt")
        print("step", step, "W&B is", os.environ.get("WANDB_MODE"))
        if step < 3 and os.environ.get("WANDB_MODE"):
            torch.save(model.state_dict(), "best.pt")
"""


def test_a_sweep_checks_each_arm_once_and_leaves_the_checkpoints_alone(ws):
    ws.env.pop("WANDB_MODE", None)
    ws.write("job.py", JOB)
    best = ws.write("best.pt", "the user's own")
    (ws.path / "out").mkdir()
    keys = ["check=true", "gpus=0", "args.output_dir=out", "args.lr=fails,0.1,0.095"]
    shown = ws.mltrace("run", "-m", OFFLINE, *keys, "--", PYTHON, "job.py", status=1).stdout
    assert "args.lr=0.095: different. At step 1, the update's size differs by 5.0%" in shown
    assert best.read_text() == "the user's own"
    _, baseline, arm = ws.runs()
    passes = [sorted(path.name for path in run.check.iterdir()) for run in (baseline, arm)]
    assert passes == [["again", "disturbed", "plain"], ["plain"]]
    lines = (arm.check / "plain" / "raw" / "job.log").read_text().splitlines()
    assert lines == [f"step {step} W&B is disabled" for step in range(8)]
    assert arm.result().tags["mltrace.check"] == "different"
    (sweep,) = ws.runs(sweeps=True)
    assert "different" in sweep.result().tags["mlflow.note.content"]
    gate = ["--metric", "wall_s", "--max-regression", "99999%", "--json"]
    document = json.loads(ws.mltrace("compare", "latest", *gate, status=1).stdout)
    arms = {arm["name"]: arm for arm in document["arms"]}
    assert arms["args.lr=0.095"]["check"]["verdict"] == "different"
    assert "does not compute what args.lr=0.1 does" in " ".join(document["gate"]["reasons"])

    # The run that replaces the baseline needs passes of its own.
    ws.mltrace("exclude", baseline.header.id)
    again = ws.mltrace("run", "-m", OFFLINE, "resume=true", *keys, "--", PYTHON, "job.py", status=1)
    assert "the update's size differs by 5." in again.stdout


def arm_of(name, speed, tmp_path=None, losses=(), batch=8, **metrics):
    metrics["samples_per_step"] = batch
    runs = [
        made_run(name, {"samples_per_s": speed + n, "wall_s": speed + n, **metrics})
        for n in range(3)
    ]
    if not tmp_path:
        return runs
    path = tmp_path / f"{name}.json"
    path.write_text(json.dumps({"series": {"train/loss": [[*range(1, len(losses) + 1)], losses]}}))
    return [
        replace(r, artifact=lambda n: path if n.name == "timeline.json" else None) for r in runs
    ]


@pytest.mark.parametrize(
    ("verdict", "ending"),
    [
        (Sameness.SAME, "and it computes the same."),
        (Sameness.DIFFERENT, "but it does not compute what the baseline does."),
        (Sameness.UNKNOWN, "but its check could not decide."),
    ],
)
def test_the_headline_gives_the_check_of_the_winner(verdict, ending):
    comparison = compare([arm_of("a", 100) + arm_of("b", 200) + arm_of("c", 150)], 0.02)
    _, b, c = comparison.entries
    b.check, c.check = Check(verdict, "Why."), Check(Sameness.SAME, "Why.")
    headline, *rest = answer.sentences(comparison)
    assert headline.startswith("b is ")
    assert headline.endswith(ending)
    assert any("computes the same is c" in each for each in rest) == (verdict != Sameness.SAME)
    assert bool(regressions(comparison, 0.05)) == (verdict == Sameness.DIFFERENT)


def test_the_first_arm_is_the_reference_even_if_it_is_too_short_to_time():
    untimed = made_run("a", {"steps": 9}, check="true")
    entries = compare([[untimed, *arm_of("b", 100)]], 0.02, "samples_per_s").entries
    assert [(e.arm.name, bool(e.check)) for e in entries] == [("b", True), ("a", False)]


def test_an_arm_without_a_recording_is_not_called_the_same():
    runs = [replace(run, params={"check": "true"}) for run in arm_of("b", 200)]
    assert compare([arm_of("a", 100), runs], 0.02).entries[1].check.verdict == "unknown"
    assert compare([arm_of("a", 100), arm_of("b", 200)], 0.02).entries[1].check is None


@pytest.mark.parametrize(("factor", "is_doubted"), [(1, False), (1.15, False), (5, True)])
def test_a_winner_is_doubted_by_its_loss_after_the_same_data(tmp_path, factor, is_doubted):
    # By step, the arm with the smaller batch would seem to have four times the loss.
    baseline = arm_of("a", 100, tmp_path, [1 / (32 * n) for n in range(1, 41)], batch=32)
    small = arm_of("b", 147, tmp_path, [factor / (8 * n) for n in range(1, 121)])
    comparison = compare([baseline + small], 0.02, "samples_per_s")
    headline = answer.sentences(comparison)[0]
    assert headline.startswith("b is ")
    assert ("loss is worse after the same samples" in headline) == is_doubted
    assert ("check=true" in headline) == is_doubted
    if is_doubted:
        assert ">samples<" in page.render("", comparison)
        comparison.entries[1].check = Check(Sameness.SAME, "Why.")
        assert "but its loss is worse" in answer.sentences(comparison)[0]


@pytest.mark.parametrize(("per_loss", "batch"), [(0.25, 32), (10, 128)])
def test_losses_that_count_micro_batches_or_epochs_are_compared_by_data(tmp_path, per_loss, batch):
    def arm(name, speed, batch, per_loss):
        losses = [1 / (n * batch * per_loss) for n in range(1, 41)]
        return arm_of(name, speed, tmp_path, losses, batch, steps=40 * per_loss)

    runs = arm("a", 100, 32, max(4 * per_loss, 1)) + arm("b", 147, batch, per_loss)
    assert "loss" not in answer.sentences(compare([runs], 0.02, "samples_per_s"))[0]


def test_every_metric_counts_in_the_gate(command, monkeypatch):
    runs = arm_of("a", 100) + arm_of("b", 200)
    monkeypatch.setattr(managing, "selected", lambda *_: nullcontext(([runs], [])))
    gate = ["compare", "sweep", "--max-regression", "5%"]
    command(*gate, "--metric", "samples_per_s")
    for first, second in (("samples_per_s", "wall_s"), ("wall_s", "samples_per_s")):
        assert "b is 99.0% worse than its baseline in wall time" in command(
            *gate, "--metric", first, "--metric", second, status=1
        )
