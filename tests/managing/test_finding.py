"""`mltrace ls`, and the names by which every command finds a run."""

import json
import shutil
from dataclasses import replace

import pytest

import mltrace
from mltrace.managing import ls
from mltrace.record.causes import Cause, CauseKind
from mltrace.record.model import Outcome
from tests.helpers import PYTHON, made_run

ODD = "it's `a` \"b\" and c = 'd"


def listed(command, *args):
    return [row["id"] for row in json.loads(command("ls", "--json", *args))]


def shown(command, name):
    return json.loads(command("show", name, "--json"))


def test_runs_are_listed_filtered_and_named(record, command, where):
    record.sweep("old", {"a": 100, "b": 200}, tags={"baseline": "main"})
    record.run("failed", cause="CUDA out of memory", tags={"odd": ODD})
    record.sweep("new", {"a": 100, "b": 150})
    where()
    points = [f"{sweep}.00{number}" for sweep in ("new", "old") for number in (3, 2, 1, 0)]
    assert listed(command) == [*points[:4], "failed", *points[4:]]
    assert listed(command, "--sweeps") == ["new", "failed", "old"]
    assert listed(command, "--sweep", "latest", "-n", 3) == points[:3]
    assert listed(command, "--tag", "baseline=main", "--tag", "arm=b") == ["old.003", "old.001"]
    (row,) = json.loads(command("ls", "--json", "--outcome", "oom"))
    assert (row["kind"], row["sweep"], row["cause"]) == ("run", None, "CUDA out of memory")
    assert row["created"] == 1_700_000_300

    names = ("latest", "latest~1", "latest~2", "tag:baseline=main", f"tag:odd={ODD}")
    assert [shown(command, name)["id"] for name in names] == [
        *("new", "failed", "old", "old", "failed")
    ]
    assert shown(command, "tag:mltrace.outcome=oom")["id"] == "failed"
    assert list(mltrace.load_runs("tag:arm=b")["id"]) == ["new.001", "new.003"]
    assert command("logs", "latest~1") == "the log of failed\n"
    assert command("logs", "latest", "-f").count("the log of new.") == 4
    gate = ("compare", "tag:baseline=main", "latest", "--max-regression")
    assert "is 25.0% worse" in command(*gate, "5%", status=1)
    command(*gate, "30%")
    assert "There is no latest~3" in command("show", "latest~3", status=2)
    assert "There is no tag:odd=x' or 'a'='a" in command("show", "tag:odd=x' or 'a'='a", status=2)


def test_a_list_has_a_column_for_each_speed_that_is_known():
    runs = [made_run("lm", {"tokens_per_s": 12_000}), made_run("cnn", {"samples_per_s": 5})]
    assert [row.split()[-2:] for row in ls.as_table(runs).splitlines()] == [
        *(["tokens/s", "samples/s"], ["12,000", "-"], ["-", "5.00"])
    ]


def test_a_gate_takes_its_baseline_from_the_store_and_its_run_from_disk(record, command, store, ws):
    record.run("baseline", 100, tags={"baseline": "main"})
    command("sync", "latest")
    shutil.rmtree(ws.path / "outputs")
    # The two have the same config and code, and must still not be taken for repeats.
    record.run("candidate", 90)
    gate = ("compare", "tag:baseline=main", "latest", "--max-regression", "5%")
    assert "is 10.0% worse" in command(*gate, status=1)
    assert "add --uri" in command("show", "latest~1", status=2)


def test_in_a_folder_the_runs_of_one_second_are_in_the_order_of_their_starts(record, command):
    second = "20270101-120000"
    record.run("renamed", name="e")
    record.run(f"{second}-ffffff", name="a")
    record.run(f"{second}-888888.000", name="b", sweep=f"{second}-888888")
    record.run(f"{second}-000000", name="d")
    record.run(f"{second}-888888.001", name="c", sweep=f"{second}-888888")
    arms = json.loads(command("compare", "outputs", "--json"))["arms"]
    assert [arm["name"] for arm in arms] == list("abcde")


def test_sync_takes_a_sweep_with_its_points(record, command, store):
    record.sweep("old", {"a": 1})
    record.sweep("new", {"a": 1})
    command("sync", "tag:arm=a")
    assert listed(command, "--uri", store.tracking_uri) == ["new.001", "new.000"]
    assert "new has no hashes" in command("verify", "latest", "--uri", store.tracking_uri, status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show latest~x", "Write latest, or latest~1"),
        ("show tag:baseline", "Write KEY=VALUE"),
        ("ls --tag =main", "Write KEY=VALUE"),
        ("ls nowhere", "Give a folder of runs"),
        ("sync latest~5", "names no run in outputs/"),
        ("logs latest --client", "not a serve job"),
        ("exclude latest tag:a=b", "There is no tag:a=b in outputs/"),
        ("run resume=latest -- true", "is not a sweep"),
        ("run resume=latest~1 dry_run=true -- true", "Sweep old has none of these points"),
        (f"note latest {'x' * 2001}", "Give 1 to 2,000"),
        (f"show {'x' * 300}", "Name run directories"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_input_is_explained_and_changes_nothing(record, command, line, message):
    record.sweep("old", {"a": 1})
    run = record.run("single")
    assert message in command(*line.split(), status=2)
    assert not run.annotations.exists()


def test_running_dead_and_damaged_runs_keep_their_places(record, command, tmp_path):
    (tmp_path / "latest").mkdir()
    record.start("dead")[1].release()
    _, lock = record.start("alive", name="\x1b[2Jone\ntwo")
    rows = json.loads(command("ls", "--json"))
    assert [row["outcome"] for row in rows] == ["running", "no result"]
    assert "\\x1b[2Jone\\ntwo" in command("ls")
    assert "\x1b" not in command("show", "latest")
    assert "run `mltrace sync`" in command("show", "latest~1")
    lock.release()
    shutil.rmtree(tmp_path / "outputs")

    record.run("intact")
    damaged = record.run("damaged")
    (damaged.path / "result.json").write_text("[")
    assert "is damaged" in json.loads(command("ls", "--json", "--outcome", "damaged"))[0]["cause"]
    assert "cannot be read" in command("show", "latest", status=2)


def test_a_copied_sweep_folder_can_be_compared(record, command, tmp_path, store):
    sweep = record.sweep("s", {"a": 100, "b": 200})
    command("sync")
    command("exclude", "s.003")
    copy = shutil.copytree(sweep.path, tmp_path / "saved" / "baseline")

    def ids(name):
        output = command("compare", name, "--json")
        return [arm["ids"] for arm in json.loads(output[: output.rindex("}") + 1])["arms"]]

    expected = [["s.000", "s.002"], ["s.001"]]
    assert ids(copy) == expected
    shutil.rmtree(tmp_path / "outputs")
    assert ids(copy) == expected
    assert "points.json" not in command("compare", copy)
    (tmp_path / "mlflow.db").unlink()
    assert ids(copy) == ids(copy.parent) == expected
    points = ["s.003", "s.002", "s.001", "s.000"]
    assert listed(command, copy) == listed(command, copy.parent) == points
    assert "nothing was changed" in command("exclude", copy, status=2)
    (copy / "points.json").unlink()
    assert "Copy the folders s.* beside it" in command("compare", copy, status=2)


def test_ls_does_not_import_mlflow(record, ws, store):
    record.run("single")
    done = ws.mltrace("ls", program=(PYTHON, "-X", "importtime", "-m", "mltrace"))
    assert "single" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "mltrace.cli" in imported
    assert not imported & {"mlflow", "hydra", "numpy"}


def test_compare_says_that_a_sweep_was_cut_short_wherever_it_is(record, command, where, tmp_path):
    sweep = record.sweep("cut", {"a": 100, "b": 200})
    cause = Cause(CauseKind.STOPPED, "stopped", not_started=5)
    sweep.write_result(replace(sweep.result(), outcome=Outcome.INTERRUPTED, cause=cause))
    shutil.copytree(tmp_path / "outputs", tmp_path / "copy")
    where()
    for name in ("latest", "copy", "copy/cut"):
        assert command("compare", name).count("5 runs never started") == 1
