"""Comparisons in which an arm has no figure, or has only one sample despite its repeats."""

import json
from dataclasses import replace

import pytest

from mltrace.comparison.compare import compare
from mltrace.record.model import Outcome, Result
from mltrace.record.notes import why_no
from mltrace.record.run import NAMES, UNFINISHED
from mltrace.record.stored_result import as_json
from mltrace.report import forms, page
from mltrace.report.answer import answer
from mltrace.report.gate import regressions
from tests.helpers import made_run

TOO_SHORT = why_no("step_time_s", "The log shows only 3 steps.")
SPEED = "samples_per_s"


def with_notes(run, path, *notes):
    path.write_text(json.dumps(as_json(Result(Outcome.OK, 0, notes=list(notes)))))
    return replace(run, artifact=lambda name: path if name == NAMES.summary else None)


def measured():
    return [made_run("bs=32", {SPEED: 100}), made_run("bs=64", {SPEED: 150})]


def test_every_form_says_which_arm_became_the_baseline_and_why(tmp_path):
    first = with_notes(made_run("bs=16", {"steps": 9}), tmp_path / "s", "Unrelated.", TOO_SHORT)
    comparison = compare([[first, *measured()]], 0.02)
    sentence = f"The baseline is bs=32, because bs=16 has no {SPEED}."
    assert forms.as_text(comparison).endswith(sentence)
    for text in (
        forms.as_text(comparison),
        forms.as_json(comparison),
        forms.as_markdown(comparison).replace("\\", ""),
        page.render("title", comparison),
    ):
        assert sentence in text
        assert TOO_SHORT in text
        assert "Unrelated" not in text
    facts = json.loads(forms.as_json(comparison))
    assert facts["passed_over_baseline"] == "bs=16"
    reasons = [arm["why_no_figure"] for arm in facts["arms"]]
    assert reasons == [None, f"bs=16 has no {SPEED}. {TOO_SHORT}", None]


@pytest.mark.parametrize(
    ("first", "why"),
    [
        (
            made_run("a", {}, "oom", {"mltrace.cause": "CUDA out of memory"}),
            "a ended as oom. Its outcome is oom: CUDA out of memory",
        ),
        (made_run("a", {SPEED: 5}, UNFINISHED), "a has no result yet."),
        (made_run("a", {SPEED: 0}), f"a has a {SPEED} of 0 or less."),
    ],
)
def test_the_reason_fits_the_arm(first, why):
    comparison = compare([[first, *measured()]], 0.02)
    assert comparison.entries[1].why_no_figure == why
    assert answer(comparison).endswith(f"because {why.partition('.')[0]}.")


def test_a_chosen_baseline_and_a_later_arm_are_explained_too(tmp_path):
    note = why_no(SPEED, "The batch is unknown.")
    last = made_run("last", {"step_time_s": 1})
    runs = [*measured(), with_notes(last, tmp_path / "s", note, "step_time_s is the mean.")]
    assert compare([runs], 0.02).warnings == [f"last has no {SPEED}. {note}"]
    assert compare([runs], 0.02, baseline="last").warnings == [f"last has no {SPEED}. {note}"]
    (tmp_path / "s").write_text("[]")
    assert compare([runs], 0.02).warnings == [f"last has no {SPEED}."]


def test_sweeps_that_are_compared_arm_by_arm_have_no_one_baseline():
    sweeps = [[made_run("big", {}, "oom"), *measured()] for _ in range(2)]
    assert "The baseline is" not in answer(compare(sweeps, 0.02))


def losses(before, after):
    arms = {"a": before, "b": after}
    runs = [made_run(name, {"train/loss": v}) for name, values in arms.items() for v in values]
    return compare([runs], 0.02, "train/loss", better="lower")


@pytest.mark.parametrize(
    ("before", "after", "names"),
    [
        ([2, 2, 2], [1, 1, 1], "a and b"),
        ([2, 2.01, 1.99], [1, 1, 1], "b"),
        ([2, 2], [1, 1.01, 0.99], "a"),
        ([2, 2 + 1e-14], [1, 1 + 1e-14], "a and b"),
    ],
)
def test_identical_repeats_are_one_sample(before, after, names):
    comparison = losses(before, after)
    assert comparison.entries[1].difference == (pytest.approx(0.5), None, None)
    assert f"the repeats of {names} are identical, so they are one sample" in answer(comparison)
    assert "identical values" in comparison.warnings[0]
    arms = json.loads(forms.as_json(comparison))["arms"]
    assert [arm["name"] for arm in arms if arm["identical_repeats"]] == names.split(" and ")
    assert "(identical)" in forms.as_text(comparison)


def test_a_tie_among_repeats_that_vary_still_gets_a_verdict():
    assert losses([2, 2, 2.01], [1, 1, 1.01]).entries[1].difference.verdict == "better"


def test_the_gate_goes_by_the_ratio_of_identical_repeats():
    (failure,) = regressions(losses([1, 1], [2, 2]), 0.05)
    assert "b is 100.0% worse" in failure
    assert not regressions(losses([1, 1], [1, 1]), 0.05)
