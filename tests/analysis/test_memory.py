"""Why memory ran out, on errors that were planted on an H100, and memory that grows."""

import json
import random
import shutil

import pytest

from mltrace.features.memory import gpu, growth, host_memory
from mltrace.finalize.steps import finalize
from mltrace.formats.observer import LATEST_SPANS, Identity, Process, Span
from mltrace.formats.observer_files import ProcessReader
from mltrace.record.journal import Ended, Started, append_events
from tests.helpers import FIXTURES
from tests.recorded import STARTED, record_run

OOMS = FIXTURES / "ooms"
TRACEBACK = """Traceback (most recent call last):
  File "train.py", line 10, in <module>
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.05 GiB.
"""


def failed_run(folder, log, status):
    run = record_run(folder, "job", final=False)
    run.log.write_text(log)
    run.arrivals.unlink()
    run.journal.unlink()
    append_events(run.journal, [Started(STARTED), Ended(STARTED + 10, status)])
    return run


def replayed(folder, name, log=TRACEBACK, more_records=""):
    run = failed_run(folder, log, 1)
    run.observer.mkdir()
    (run.observer / "a.jsonl").write_text(
        (OOMS / name / "observer.jsonl").read_text() + more_records
    )
    (run.observer / "snapshot.pickle").write_bytes(b"blocks")
    run.artifacts.root.mkdir(exist_ok=True)
    shutil.copy(OOMS / name / "gpu_snapshots.json", run.artifacts.root)
    return run


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("mltrace.report.plots.draw", lambda _: [])


@pytest.mark.parametrize(
    ("name", "moment", "reason"),
    [
        (
            "batch",
            "forward pass of step 3, at train.py:10",
            "73.67 GiB of 79.18 GiB. Lower the batch",
        ),
        ("kept", "optimizer's update of step 75", "kept from step to step, 1,024 MiB in each"),
        ("neighbour", "forward pass of step 3", "Other processes hold 67.38 GiB"),
        ("backward", "backward pass of step 1, at oom2.py:5", "Shard the model"),
        ("optimizer", "optimizer's update of step 1", "Shard the model"),
    ],
)
def test_each_planted_error_gets_its_own_reason(tmp_path, name, moment, reason):
    run = replayed(tmp_path, name)
    result = finalize(run)
    assert (result.outcome, result.cause.kind) == ("oom", "gpu_oom")
    assert (moment in result.cause.text, reason in result.cause.detail) == (True, True)
    assert ("mltrace.finding.gpu_memory_grows" in result.tags) == (name == "kept")
    text = (run.artifacts.postmortem / "memory.txt").read_text()
    sizes_gib = [float(line.split()[0]) for line in text.split("\n\n")[1].splitlines()[1:]]
    card_mib = json.loads(run.artifacts.snapshots.read_text())["gpus"][0]["memory_mib"]
    assert sum(sizes_gib) == pytest.approx(card_mib / 1024, rel=0.01)
    assert ("train.py:14\n" in text) == (name == "kept")
    assert (run.artifacts.postmortem / "memory_snapshot.pickle").read_bytes() == b"blocks"
    assert "other tensors, mostly activations" in run.artifacts.report.read_text()


def test_an_error_that_the_job_dealt_with_explains_nothing(tmp_path):
    span = {"type": "span", "step": 9, "time": 2e9, "batches": 0, "samples": 0, "wait_s": 0}
    later = json.dumps(span | {"unclear_steps": 0, "pauses": {}}) + "\n"
    assert (
        "Tried to allocate"
        in finalize(replayed(tmp_path / "a", "batch", more_records=later)).cause.detail
    )
    other = replayed(tmp_path / "b", "batch", log="KeyError: 'label'\n")
    assert finalize(other).cause.kind == "error"
    assert not other.artifacts.postmortem.exists()


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"allocated": 50 << 30}, "expandable_segments"),
        ({"requested": 200 << 30}, "Check its shape"),
        ({"allocated": 9 << 30, "reserved": 9 << 30, "free": 69 << 30}, "memory_fraction"),
        ({"allocated": 9 << 30, "reserved": 9 << 30}, "no other process or rank"),
    ],
)
def test_other_remedies(changes, remedy):
    (process,) = ProcessReader(OOMS / "batch").read()
    assert remedy in gpu.explain(process.out_of_memory._replace(**changes), True, 0, None).remedy


def test_a_live_reader_keeps_no_history():
    (process,) = ProcessReader(OOMS / "slow_growth").read(only_latest=True)
    assert (len(process.spans), process.memory) == (LATEST_SPANS, {})


def test_growth_gives_the_step_at_which_memory_runs_out():
    processes = ProcessReader(OOMS / "slow_growth").read()
    assert "64 MiB a step" in growth.finding(processes, "gpu_mib", None)
    assert "near step 1,144" in growth.finding(processes, "gpu_mib", 64_000)
    assert growth.finding(processes, "host_mib", 1000) is None


def test_a_loop_that_collects_its_outputs_has_no_leak_unless_memory_runs_short():
    memory = {step: {"host_mib": 2.0 * step} for step in range(1, 101)}
    loop = [Process(Identity(is_training=False), memory=memory)]
    found = [bool(growth.finding(loop, "host_mib", left_mib)) for left_mib in (8000, 800, None)]
    assert found == [False, True, True]


@pytest.mark.parametrize(
    ("mib_at", "grows"),
    [
        (lambda step: 1000 + step + 3000 * (step % 50 < 20), True),
        (lambda step: 1000 + 500 * (step > 600), False),
        (lambda step: 1000 + 2 * min(step, 500), False),
        (lambda step: 1000 + 10 * (step % 100), False),
        (lambda step: 1000 + 3000 * random.Random(step).random(), False),
        (lambda step: 7300 + step / 8, False),
    ],
    ids=["under evaluations", "a jump", "a cache", "epochs", "noise", "the heaps of many workers"],
)
def test_only_steady_growth_counts(mib_at, grows):
    process = Process(memory={step: {"host_mib": mib_at(step)} for step in range(1, 1000, 7)})
    assert bool(growth.growth_of(process, "host_mib")) == grows


@pytest.mark.parametrize("leak_mib", [0, 10])
def test_a_profilers_memory_is_no_leak_and_hides_none(leak_mib):
    spans = [Span(step, step, 0, 0, 0, 0, {"trace": 0}) for step in range(5, 17)]
    memory = {n: {"host_mib": 30 * min(n, 16) + leak_mib * n} for n in range(1, 19 + 3 * leak_mib)}
    found = growth.growth_of(Process(spans=spans, memory=memory), "host_mib")
    assert (found.mib_per_step if found else 0) == leak_mib


def test_a_real_leak_is_found(ws):
    ws.run_python("""
        import time, torch
        optimizer, kept = torch.optim.SGD([torch.zeros(1)], 0.1), []
        for step in range(60):
            kept.append(b"x" * (4 << 20))
            time.sleep(0.02)
            optimizer.step()
    """)
    text = ws.run.result().tags["mltrace.finding.host_memory_grows"]
    assert ("grows by 4 MiB a step" in text, "runs out near step" in text) == (True, True)


@pytest.mark.parametrize(
    ("log", "status", "kills", "is_explained"),
    [
        ("", -9, 1, True),
        ("run.sh: line 3: 77 Killed python train.py\n", 137, 1, True),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.\n", 1, 2, True),
        ("", -9, 0, False),
        ("KeyError: 'label'\n", 1, 1, False),
    ],
)
def test_a_kill_is_blamed_on_memory_only_if_the_cgroup_counted_one(
    tmp_path, log, status, kills, is_explained
):
    run = failed_run(tmp_path, log, status)
    run.host_memory.write_text(json.dumps({"available_mib": 4096, "kills": kills}))
    rows = (f"{STARTED + second},host,,{400 * second},1\n" for second in range(1, 11))
    run.host_samples.write_text(run.host_samples.read_text().splitlines(True)[0] + "".join(rows))
    cause = finalize(run).cause
    assert (cause.kind == "host_oom") == is_explained
    parts = ("4,096 MiB were available", "resident memory grew from 400 to 4,000 MiB")
    assert [part in cause.detail for part in parts] == [is_explained] * 2
    assert (run.artifacts.postmortem / "host_memory.txt").exists() == is_explained


V1 = {
    "proc/self/cgroup": "4:memory:/slurm/job\n0::/\n",
    "sys/fs/cgroup/memory/slurm/job/memory.oom_control": "oom_kill_disable 0\noom_kill 3\n",
    "sys/fs/cgroup/memory/slurm/memory.limit_in_bytes": f"{64 << 20}\n",
    "sys/fs/cgroup/memory/slurm/memory.stat": f"total_rss {16 << 20}\n",
}
V2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.events": "max 9\noom 3\noom_kill 3\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": f"{64 << 20}\n",
    "sys/fs/cgroup/job/memory.stat": f"anon {16 << 20}\nfile 999\n",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_the_cgroups_counters(ws, files):
    assert host_memory.kill_count(ws.path) is None
    for name, text in files.items():
        ws.write(name, text)
    assert (host_memory.kill_count(ws.path), host_memory.available_mib(ws.path)) == (3, 48)
