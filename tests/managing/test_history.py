"""`compare --history`, and the workflow for pull requests."""

import csv
import json
import random
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import mltrace
from benchmarks import history as simulated
from mltrace.comparison import history, levels
from mltrace.record import tag_names
from mltrace.report import history as forms
from tests.helpers import PYTHON, ROOT, commit_all, git, made_run

NIGHTS = [100, 101, 99, 70, 100, 102, 35, 36, 34, 35]


def night(number, speed, name="job", tags=None, **params):
    tags = {tag_names.COMMIT: f"c{number}"} | (tags or {})
    run = made_run(name, {"samples_per_s": speed}, "ok" if speed else "oom", tags, **params)
    return replace(run, created=86_400 * number)


def history_of(runs):
    return history.of(random.Random(0).sample(runs, len(runs)), [(None, None)], 0.02)


def changes(runs):
    found = json.loads(forms.as_json(history_of(runs)))["changes"]
    return [(c["arm"], c["commit"], round(c["ratio"], 2), *c["also_changed"]) for c in found]


def test_the_command_names_the_commit_in_every_form(record, command, where, tmp_path):
    # The ids do not sort by time.
    for number, speed in enumerate(NIGHTS):
        record.run(f"n{9 - number}", speed, tags={tag_names.COMMIT: f"c{number}", "nightly": "1"})
    record.run("other", 500)
    where()
    asked = ("compare", "--history", "tag:nightly=1")
    document = json.loads(command(*asked, "--json"))
    assert [(c["commit"], c["ratio"]) for c in document["changes"]] == [("c6", 0.35)]
    assert document["answer"].startswith("job became 65.0% worse in samples per second")
    assert "mltrace bisect c5 c6" in document["answer"]
    rows = list(csv.DictReader(command(*asked, "--csv").splitlines()))
    assert [row["level"] for row in rows] == [*"000", "", *"001111"]
    assert re.search(r"c3 .* outlier +70", command(*asked, "--html", "h.html"))
    assert re.search(r'(?s)<h1>job became 65.0%.*id="runs".*>c6<', Path("h.html").read_text())
    gated = command(*asked, "--markdown", "--max-regression", "5%", status=1)
    assert gated.startswith("**The performance gate failed.**")
    assert "The last run of job, at run other, is 1,328.6% better" in command(*asked[:2])

    listed = json.loads(command("ls", "--json"))
    assert [(run["commit"], run["tags"]) for run in listed[:2]] == [
        (None, {}),
        ("c9", {"nightly": "1"}),
    ]
    assert "load_runs" in dir(mltrace)
    frame = mltrace.load_runs().dropna(subset="tags.nightly").sort_values("created")
    assert frame["commit"].tolist() == [f"c{number}" for number in range(10)]


def test_jobs_are_followed_apart_and_through_a_change_of_their_config():
    runs = [night(n, 100 + n % 2, bs=8) for n in range(8)]
    runs += [night(n + 0.5, 50 if n < 4 else 80, bs=4) for n in range(8)]
    runs += [night(n, 10, tags={tag_names.GPU: "T4"}, bs=8) for n in range(8)]
    runs += [night(9, 1, tags={tag_names.BISECTS: "a..b"}, bs=8)] * 2
    assert changes(runs) == [("job GPU=- bs=4", "c4.5", 1.6)]
    moved = [night(n, 100 if n < 4 else 200, bs=8 if n < 4 else 16) for n in range(8)]
    assert changes(moved) == [("job", "c4", 2, "bs")]


def test_a_change_under_a_busy_host_is_doubted():
    busy = {f"{tag_names.FINDING_PREFIX}busy_host": "Other work."}
    runs = [night(n, 100) if n < 4 else night(n, 80, tags=busy) for n in range(8)]
    assert forms.sentences(history_of(runs))[1] == "Caution: a run had a busy host, at commit c4."


def test_the_repeats_of_one_night_are_no_level():
    runs = [night(n, 100) for n in range(8) if n != 4]
    runs += [replace(night(4, 60), sweep="slow night") for _ in range(5)]
    assert changes(runs) == []


@pytest.mark.parametrize(
    ("speeds", "words", "passes"),
    [
        ([100, 101, 60, 100, 99], "shows no change of level", True),
        ([100, 100, 50, 50, 100, 100], "became 100.0% better", True),
        ([100, 101, 99, 100, 60], "Run it again", False),
        ([100, 101, 99, 100, 0], "ended as oom", False),
        ([100 * 0.97**n for n in range(20)], "gradually became 40.4% worse", False),
        ([100, 100, 100, 100, 100, 30, 40, 35], "became 65.0% worse", False),
        ([100, 50], "too few", False),
    ],
)
def test_the_answer_and_the_gate(speeds, words, passes):
    found = history_of([night(*item) for item in enumerate(speeds)])
    assert words in forms.sentences(found)[0]
    assert (not forms.regressions(found, 0.05)) == passes


def test_changes_in_simulated_histories_are_seldom_false_or_missed():
    false, _, _ = simulated.rates(simulated.ours, simulated.busy_nights, 30, 1, 200)
    _, _, exact = simulated.rates(simulated.ours, simulated.normal, 30, 0.9, 200)
    assert (false < 0.06, exact > 0.95) == (True, True)


def test_levels_follow_each_other_in_any_series():
    rng = random.Random(0)
    for _ in range(300):
        values = [rng.choice([1, 1, 2, 1e-9, rng.random()]) for _ in range(rng.randint(1, 15))]
        found = levels.find(values, rng.choice([0, 0.02]))
        indices = [index for level in found for index in level]
        assert all(found)
        assert indices == sorted(set(indices))


def test_the_documented_workflow_fails_a_slow_pull_request(ws):
    text = (ROOT / "docs/ci.md").read_text().partition("```yaml")[2].partition("```")[0]
    workflow = yaml.safe_load(text)
    steps = {step.get("name"): step.get("run") for step in workflow["jobs"]["gate"]["steps"]}
    for speed in (100, 50):
        ws.write("job.py", f"print('Avg sec/step: {1 / speed}')")
        commit_all(ws.path)
    env = ws.env | workflow["env"] | {"GITHUB_SHA": git(ws.path, "rev-parse", "HEAD")}
    env |= {"JOB": f"gpus=0 -- {PYTHON} job.py"}
    gate = steps["Gate"].replace("--html report.html", "--metric avg_sec_per_step")
    script = f'mltrace() {{ {PYTHON} -m mltrace "$@"; }}\n{steps["Measure"]}{gate}'
    assert subprocess.run(["bash", "-ec", script], cwd=ws.path, env=env).returncode == 1
    comment = (ws.path / "comment.md").read_text()
    assert comment.startswith("**The performance gate failed.**")
    assert f"job.py commit={env['GITHUB_SHA'][:8]} is 100.0% worse" in comment
    assert "Warnings" not in comment
    assert json.loads(ws.mltrace("ls", "--json").stdout)[0]["commit"] == env["GITHUB_SHA"]
