"""The observer under mltrace itself: its figures reach the run, and `until` stops a job."""

import json

import pytest

from tests.helpers import END_DDP, OFFLINE, PYTHON, assert_landed, journal_points, stored_points

# A loop that prints nothing. Rank 1 is the slow one, and only rank 0 saves checkpoints.
TWO_RANKS = """
    import time, torch, torch.distributed.nn
    from torch.utils.tensorboard import SummaryWriter
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    writer = SummaryWriter(f"runs/{rank}")
    for number, batch in enumerate(torch.utils.data.DataLoader(torch.ones(960, 4), 8), 1):
        time.sleep(0.03 * rank)
        model(batch).sum().backward()
        if number % 2 == 0:
            optimizer.step()
        if number % 40 == 0:
            writer.add_scalar("loss (hf_0123456789abcdefghijklmnopqrstuvwx)", number + rank, number)
        if number % 30 == 0 and rank == 0:
            torch.save(model.state_dict(), "model.pt")
"""
ENDLESS = """
    import itertools, time, torch
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    for step in itertools.count(1):
        time.sleep(0.02)
        if step % 2 == 0:
            optimizer.step()
        print(f"[train] step={step} loss=1.0", flush=True)
"""
ONLY_PRINTS = """
    import itertools, time
    began = time.monotonic()
    for step in itertools.count(5001):
        time.sleep(max(0, began + 0.05 * (step - 5000) - time.monotonic()))
        print(f"[train] step={step} loss=1.0", flush=True)
"""


def test_a_silent_loop_on_two_ranks(ws, store):
    ws.mltrace("train", f"script={ws.write('job.py', TWO_RANKS + END_DDP)}", "nproc=2")
    result = ws.run.result()
    assert result.tags["mltrace.step_time_from"] == "optimizer"
    assert (result.metrics["steps"], result.metrics["samples_per_step"]) == (60, 32)
    assert result.metrics["samples_per_s"] == 32 / result.metrics["step_time_s"]
    assert {"paused/checkpoint_s", "input_wait_pct", "rank/1/step_time_s"} <= result.metrics.keys()
    assert result.tags["mltrace.finding.straggler"].startswith("Rank 1 ")
    assert "mltrace.finding.no_steps" not in result.tags
    assert not any("patterns.NAME" in note for note in result.notes)

    stored = assert_landed(store, ws.run)
    (key,) = (key for key in stored.data.metrics if key.startswith("logged/"))
    assert key.startswith("logged/loss _")
    assert "0123456789" not in key + ws.run.artifacts.logged.read_text()
    assert stored_points(store, stored.info.run_id, key) == [(40, 40), (80, 80), (120, 120)]


def test_until_counts_the_optimizers_steps(ws):
    ws.run_python(ENDLESS, "until=50")
    result = ws.run.result()
    assert (result.outcome, result.cause, result.metrics["steps"]) == ("ok", None, 50)
    assert result.tags["mltrace.step_time_from"] == "optimizer"


def test_until_works_from_the_log_where_the_observer_cannot_get_in(ws):
    ws.mltrace("run", OFFLINE, "until=30", "--", PYTHON, "-I", ws.write("a.py", ONLY_PRINTS))
    result = ws.run.result()
    assert (result.outcome, result.tags["mltrace.step_time_from"]) == ("ok", "log")
    assert len(journal_points(ws.run)["train/loss"]) >= 30
    assert any("python -I" in note for note in result.notes)


def test_observe_false_leaves_the_environment_alone(ws):
    code = "import json, os; print(json.dumps(dict(os.environ)))"
    ws.env["PYTHONPATH"] = "mine"
    ws.run_python(code, "observe=false")
    ws.run_python(code)
    off, on = (json.loads(run.log.read_text()) for run in ws.runs())
    assert ["step_on" in str(run.result().notes) for run in ws.runs()] == [False, True]
    assert "python -I" not in str([run.result().notes for run in ws.runs()])
    assert off["PYTHONPATH"] == "mine"
    assert on["PYTHONPATH"].endswith("/inside/site:mine")
    assert on.keys() - off.keys() == {"MLTRACE_OBSERVER_DIR"}


@pytest.mark.parametrize("value", ["0", "-3", "soon", "1.5", "true"])
def test_a_bad_until_is_refused(command, value):
    printed = command("run", OFFLINE, f"until={value}", "--", "true", status=2)
    assert "until=steady, or a number of steps" in printed
