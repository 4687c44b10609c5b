"""What a comparison says: the winner, the failures, and each finding once."""

import json
from dataclasses import replace

import pytest

from mltrace.comparison.compare import compare, with_sweeps
from mltrace.finalize.steps import finalize
from mltrace.record.journal import append_events
from mltrace.record.model import SWEEP_KIND, Header
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.report import forms, sections
from mltrace.report.answer import answer
from mltrace.report.labels import short_names, shortener
from mltrace.report.layout import columns, stated
from mltrace.runner.liveness import sweep_ending
from tests.helpers import made_run
from tests.recorded import STARTED, record_run

SPEED = "samples_per_s"
MODELS = "model=/mnt/shared/checkpoints/meta-llama"


def failed(name, cause, outcome="failed", **metrics):
    return made_run(name, metrics, outcome, {"mltrace.cause": cause})


def swept(*runs):
    return compare([[replace(run, sweep="s") for run in runs]], 0.02)


@pytest.mark.parametrize(
    ("metric", "a", "b", "expected"),
    [
        (SPEED, 100, 150, "b is 1.50 times as fast as a in samples per second (@1.47 to 1.53)."),
        (SPEED, 230, 100, "a is 2.3 times as fast as b in samples per second (@2.2 to 2.4)."),
        ("wall_s", 9, 1, "b is 9.0 times as fast as a in wall time (@8.8 to 9.2)."),
        ("my_ms", 1, 9, "a is 9.0 times as fast as b in my_ms (@8.8 to 9.2)."),
        ("gpu/energy_j", 8, 10, "a is 20.0% better than b in energy (@18.2% to 21.8%)."),
        ("accuracy", 8, 10, "b is 25.0% better than a in accuracy (@22.2% to 27.9%)."),
    ],
)
def test_the_answer_names_the_better_arm_first_and_says_how_sure_it_is(metric, a, b, expected):
    runs = [made_run(n, {metric: v * k}) for n, v in (("a", a), ("b", b)) for k in (0.99, 1, 1.01)]
    comparison = compare([runs], 0.02, metric)
    assert answer(comparison) == expected.replace("@", "95% interval: ")
    assert json.loads(forms.as_json(comparison))["winner"] == expected[0]


def test_a_figure_is_stated_in_words_and_with_its_unit():
    metrics = (SPEED, "capacity/requests_per_s", "attention/geomean_us", "gpu/energy_j", "my_ms")
    assert [stated(metric, 120) for metric in metrics] == [
        *("120 samples per second", "capacity 120 requests/s", "attention time 120 us"),
        *("energy 120 J", "my_ms 120"),
    ]


def test_a_tuning_is_shown_against_its_repeated_baseline_and_its_answer_has_the_only_verdict():
    def run(name, speed, **params):
        return made_run(name, {SPEED: speed}, tags={"mltrace.tune_stage": "trial"}, **params)

    runs = [run("survey", 80, profiler="timeline"), *(run("baseline", v) for v in (99, 101))]
    runs += [run("speedups=[gc]", speed, speedups="[gc]") for speed in (199, 201)]
    own = made_run("sweep", {}, tags={"mltrace.search": "It helps.\n\n- An edit."})
    comparison = with_sweeps(swept(*runs), [own], with_answer=True)
    assert [(e.arm.name, e.ratio, e.verdict, e.check) for e in comparison.entries] == [
        ("baseline", 1, None, None),
        ("survey", 0.8, None, None),
        ("speedups=[gc]", 2, None, None),
    ]
    assert answer(comparison) == "It helps.\n\n- An edit."


def test_a_job_that_only_its_log_times_is_not_told_to_take_a_trace():
    tags = {"mltrace.step_time_from": "log"}
    comparison = swept(*(made_run(name, {SPEED: len(name)}, tags=tags) for name in ("a", "bb")))
    assert "profiler=timeline" not in forms.as_text(comparison)


def test_a_table_stays_aligned_whatever_its_names_hold():
    text = columns(["arm", "s"], [["模型", "1.5"], ["a\nb", "12.0"]], left=1)
    assert text.splitlines() == ["arm      s", "模型   1.5", r"a\nb  12.0"]


def test_figures_of_failed_arms_are_marked_and_their_causes_stand_next_to_the_answer():
    comparison = swept(
        failed("bs=64", "CUDA out of memory", "oom", samples_per_s=300),
        made_run("bs=16", {SPEED: 100}),
        failed("bs=32", "KeyError: 'labels'", samples_per_s=200),
    )
    text = forms.as_text(comparison)
    assert "[300]" in text
    assert "[100]" not in text
    assert text.endswith(
        "Failed in 2 of 3 arms\n- bs=64: CUDA out of memory\n- bs=32: KeyError: 'labels'\n\n"
        "No comparison: only bs=16 has a run that is ok."
    )
    markdown = forms.as_markdown(comparison)
    assert markdown.index("KeyError") < markdown.index("| arm |")
    (failure,) = json.loads(forms.as_json(comparison))["arms"][1]["failures"]
    assert (failure["outcome"], failure["values"]) == ("oom", [300])


def test_causes_share_a_line_only_if_they_differ_in_nothing_but_amounts():
    comparison = swept(
        made_run("a", {SPEED: 1}),
        failed("a", "exit status 1"),
        failed("b", "exit status 137"),
        *(failed(name, f"Tried to allocate {n}.00 GiB", "oom") for n, name in enumerate("cd", 1)),
        failed("e", "stopped by SIGINT", "interrupted"),
    )
    assert sections.problems(comparison) == {
        "Failed in 4 of 5 arms": [
            "a (1 of 2 runs): exit status 1",
            "b: exit status 137",
            "c: Tried to allocate 1.00 GiB (Likewise d, with other figures.)",
        ],
        "Not finished": ["e: stopped by SIGINT"],
    }


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (
            sweep_ending(STARTED, [], (1, 6)),
            "5 runs never started, because sweep s was interrupted.",
        ),
        (None, "Sweep s was cut short, so some of its runs may never have started."),
        (sweep_ending(STARTED, [], None), None),
    ],
)
def test_a_sweep_that_was_cut_short_says_so(tmp_path, command, ending, expected):
    sweep = RunDir(tmp_path / "outputs" / "s")
    sweep.create(Header("s", SWEEP_KIND, "s", STARTED, "e", None, "s"), Redactor([])).release()
    append_events(sweep.journal, [ending] if ending else [])
    header = record_run(tmp_path, "s.000").path / "mltrace.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"sweep": "s"}))
    description = finalize(sweep).tags["mlflow.note.content"]
    texts = (sweep.artifacts.comparison.read_text(), sweep.artifacts.report.read_text())
    for text in (*texts, description, command("compare", "s")):
        assert expected in text if expected else "Not finished" not in text


def test_a_finding_of_many_arms_is_given_once_and_swept_keys_draw_no_warning():
    def run(name, busy):
        tags = {
            "mltrace.finding.starved": f"It is busy for {busy}%. Add workers.",
            "mltrace.finding.throttled": f"It ran at {busy} MHz. Cool it.",
        }
        return made_run(name, {SPEED: busy}, tags=tags, bs=busy, lr=name)

    comparison = swept(run("small", 20), run("large", 30), run("huge", 40))
    assert sections.after_table(comparison) == {
        "Why": ["To split the difference by operator, run both arms with profiler=timeline."],
        "Findings": [
            "small: It is busy for 20%. Add workers. (Likewise large, huge, with other figures.)"
        ],
        "Warnings": ["A run was throttled, in every arm. In small: It ran at 20 MHz. Cool it."],
    }


def fitted(key, size, mib, **params):
    metrics = {"gpu/peak_memory_mib": mib, "gpu/peak_memory_pct": mib / 800}
    advice = "Sweep two batch sizes for an estimate of the largest."
    tags = {"mltrace.finding.memory": f"The peak takes 5% of the GPU's memory. {advice}"}
    name = " ".join(f"{k}={v}" for k, v in {key: size, **params}.items())
    return made_run(name, metrics, tags=tags, **{key: size}, **params)


def test_batch_sizes_are_advised_only_if_they_were_not_swept():
    (alone,) = sections.findings(compare([[fitted("bs", 8, 2000)]], 0.02))
    assert "Sweep two batch sizes" in alone
    for runs in ([fitted("bs", 8, 2000)], [fitted("vars.bs", n, 2000 + n) for n in (1, 2, 3)]):
        (finding,) = sections.findings(swept(*runs))
        assert finding.endswith("A larger batch may fit.")


def test_the_largest_batch_is_one_finding_under_any_usual_key():
    runs = [fitted("args.batch_size", n, 1000 * n * w, w=w) for w in (1, 2) for n in (1, 2)]
    (finding,) = sections.findings(swept(*runs))
    assert "Try args.batch_size=76 to be sure" in finding
    assert finding.endswith("In other arms: about 38, from args.batch_size=2 w=2.")


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["model=a/b bs=1", "model=a/b bs=2"], None),
        ([f"{MODELS}/8B bs=1", f"{MODELS}/70B bs=1"], ["model=…8B", "model=…70B"]),
        ([f"{MODELS}/8B bs=1", f"{MODELS}/8B bs=2"], ["bs=1", "bs=2"]),
        ([f"{MODELS}/{n}/weights.pt" for n in ("a", "b")], ["model=…a…", "model=…b…"]),
        (
            [f"{MODELS}/Llama-3.1-8B-Instruct", f"{MODELS}/Llama-3.1-8B-Instruct-fp8"],
            ["model=…Instruct", "model=…Instruct-fp8"],
        ),
        ([f"{MODELS}/8B", f"{MODELS}/8B again"], None),
        (["speedups=[workers]", "speedups=[workers,cuda_graphs,fused_optimizer]"], None),
    ],
)
def test_long_names_are_labelled_by_what_differs(names, labels):
    assert short_names(names) == (labels or names)
    sentence = shortener(names)("{} beats {}.".format(*names))
    assert sentence == "{} beats {}.".format(*labels or names)


def test_the_cause_of_a_sweep_names_the_repeats_of_an_arm_once():
    assert sweep_ending(0, ["a: oom", "b: failed", "a: oom"], None).detail == "a: oom, b: failed"
