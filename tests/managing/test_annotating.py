"""Notes, exclusions, and runs that were deleted in MLflow."""

import json
import shutil

from tests.helpers import stored_runs

TOKEN = "hf_" + "aB3" * 11


def compared(command, *args):
    output = command("compare", *args, "--json")
    document = json.loads(output[: output.rindex("}") + 1])
    return {arm["name"]: arm["ids"] for arm in document["arms"]}, " ".join(document["warnings"])


def stored_tags(client, run):
    return stored_runs(client, run)[0].data.tags


def test_an_excluded_run_is_left_out_until_that_is_undone(record, command, where):
    record.sweep("s", {"a": 100, "b": 200})
    where()
    command("exclude", "s.000")
    arms, warnings = compared(command, "latest")
    # The first arm is still the baseline.
    assert list(arms.items()) == [("a", ["s.002"]), ("b", ["s.001", "s.003"])]
    assert "excluded with `mltrace exclude`: s.000 (a)" in warnings
    assert "excluded" in command("ls").splitlines()[-1]
    command("exclude", "latest")
    assert "Every run is left out" in command("compare", "latest", status=2)
    assert "counts in no other comparison" in command("show", "latest")
    command("exclude", "latest", "--undo")
    arms, warnings = compared(command, "latest")
    assert (arms["a"], "excluded" in warnings) == (["s.000", "s.002"], False)


def test_the_description_of_a_sweep_follows_exclusions_and_keeps_its_notes(
    record, command, store, where
):
    record.sweep("s", {"a": 100, "b_2": 200, "c*": 300})
    where()
    command("note", "latest", "a note")
    command("sync")
    for flags, opening in (([], "b_2 is 2.0"), (["--undo"], "    c* is 3.0")):
        command("exclude", "s.002", "s.005", *flags)
        (stored,) = store.search_runs(["1"], "tags.`mltrace.id` = 's'")
        description = stored.data.tags["mlflow.note.content"]
        assert description.startswith(opening)
        assert ("Left out" in description, description.count("a note")) == (not flags, 1)


def test_a_gate_fails_if_its_baseline_is_left_out(record, command):
    record.sweep("old", {"a": 100, "b": 200})
    record.sweep("new", {"a": 100, "b": 200})
    command("exclude", "old")
    output = command("compare", "old", "new", "--max-regression", "5%", status=1)
    assert "old is left out entirely" in output


def test_notes_are_kept_in_order_with_their_secrets_masked(record, command, where, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "correct-horse")
    record.run("single")
    where()
    command("note", "latest", "the", "fan\nwas \x1b[31moff")
    command("note", "latest", f"used {TOKEN}, correct-horse and --api_key=abcd1234efgh")
    assert json.loads(command("show", "latest", "--json"))["notes"] == [
        "the fan was \\x1b[31moff",
        "used ***, *** and --api_key=***",
    ]


def test_annotations_reach_mlflow_whenever_they_were_made(record, command, store, ws):
    run = record.run("single")
    command("note", "latest", "before the <b>upload</b>")
    command("sync")
    command("note", "latest", "after it")
    database = ws.path / "mlflow.db"
    database.rename(ws.path / "away.db")
    assert "not in MLflow yet" in command("exclude", "latest")
    assert not database.exists()
    (ws.path / "away.db").rename(database)
    assert "mltrace.excluded" not in stored_tags(store, run)
    for flags in ([], ["--again"]):
        command("sync", *flags)
        tags = stored_tags(store, run)
        assert tags["mltrace.excluded"] == "true"
        assert [line for line in tags["mlflow.note.content"].splitlines() if line] == [
            *("The verdict.", "Note:", "    before the <b>upload</b>", "Note:", "    after it")
        ]
    assert "Nothing to upload" in command("sync")
    command("exclude", "latest", "--undo", "--uri", store.tracking_uri)
    assert "mltrace.excluded" not in stored_tags(store, run)
    assert not json.loads(command("ls", "--json"))[0]["excluded"]


def check_changes_in_the_store(record, command, client, sweep_id):
    points = record.sweep(sweep_id, {"a": 100, "b": 200}).points()
    command("sync", "--uri", client.tracking_uri)
    deleted, excluded = (stored_runs(client, point)[0].info.run_id for point in points[2:])
    client.delete_run(deleted)
    client.set_tag(excluded, "mltrace.excluded", "true")
    for flags in ([], ["--uri", client.tracking_uri]):
        arms, warnings = compared(command, sweep_id, *flags)
        assert arms == {"a": [f"{sweep_id}.000"], "b": [f"{sweep_id}.001"]}
        assert f"deleted in MLflow: {sweep_id}.002 (a)" in warnings
        assert f"`mltrace exclude`: {sweep_id}.003 (b)" in warnings
    assert "was deleted in MLflow" in command("note", points[2].path, "kept on disk")
    assert "Nothing to upload" in command("sync", "--uri", client.tracking_uri)
    client.restore_run(deleted)
    command("exclude", points[3].path, "--undo")
    assert [len(ids) for ids in compared(command, sweep_id)[0].values()] == [2, 2]


def test_a_local_comparison_follows_what_was_done_in_a_database(record, command, store):
    check_changes_in_the_store(record, command, store, "s")


def test_a_local_comparison_follows_a_server_and_says_if_it_cannot(record, command, proxy, ws):
    from mlflow import MlflowClient

    check_changes_in_the_store(record, command, MlflowClient(proxy.uri), "on-a-server")
    proxy.down()
    assert f"still count here: {proxy.uri} cannot be reached" in command("compare", "latest")
    shutil.move(ws.path / "outputs", ws.path / "theirs")
    assert "it was not asked; name it with --uri" in command("compare", "theirs")


def test_a_damaged_exclusion_is_reported_and_not_overwritten(record, command):
    point = record.sweep("s", {"a": 100, "b": 200}).points()[0]
    point.annotations.write_text('{"tags": {"mltrace.excluded": "tr')
    output = command("compare", "s", "--max-regression", "5%", status=1)
    assert "The notes and any exclusion of s.000 are left out" in output
    assert "annotations.json is damaged" in command("note", "s.000", "hello", status=2)
    assert point.annotations.read_text().endswith('"tr')
