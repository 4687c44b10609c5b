import math
import random

import pytest
from scipy import stats

from mltrace.comparison.compare import compare
from mltrace.comparison.verdict import difference
from mltrace.report import forms, table
from mltrace.report.answer import answer
from tests.helpers import made_run

TRIALS = 1000


def sweep(rng, speeds, noise, repeats=5):
    runs = [
        made_run(f"arm{n}", {"samples_per_s": speed * math.exp(rng.gauss(0, noise))})
        for _ in range(repeats)
        for n, speed in enumerate(speeds)
    ]
    return compare([runs], 0.02)


def verdicts(comparison):
    return [entry.difference.verdict for entry in comparison.entries[1:]]


@pytest.mark.parametrize(("arms", "noise", "repeats"), [(2, 0.01, 5), (5, 0.05, 5), (5, 0.1, 2)])
def test_identical_arms_get_at_most_5_percent_false_verdicts(arms, noise, repeats):
    rng = random.Random(1)
    sweeps = (verdicts(sweep(rng, [100] * arms, noise, repeats)) for _ in range(TRIALS))
    assert sum(bool({"better", "worse"} & set(found)) for found in sweeps) <= 0.05 * TRIALS


@pytest.mark.parametrize("arms", [2, 5])
def test_a_5_percent_change_is_found_90_percent_of_the_time(arms):
    rng = random.Random(2)
    speeds = [100, 105, *[100] * (arms - 2)]
    found = sum(verdicts(sweep(rng, speeds, 0.01))[0] == "better" for _ in range(TRIALS))
    assert found >= 0.9 * TRIALS


@pytest.mark.parametrize(
    ("before", "after", "verdict", "ratio"),
    [
        ([20, 21, 20, 21, 20], [30, 10, 11, 10, 11], "better", 10.5 / 20.4),
        ([60, 21, 20, 21, 20], [16, 17, 16, 17, 16], "better", 16.4 / 20.5),
        ([30, 10, 11, 10, 11], [20, 21, 20, 21, 20], "worse", 20.4 / 10.5),
        # The slow run may be the regression. In the next two, the means point the other way.
        ([20, 21, 20, 21, 20], [60, 22, 23, 22, 23], "inconclusive", 30 / 20.4),
        ([20, 21, 20, 21, 20], [90, 10, 11, 10, 11], "inconclusive", 26.4 / 20.4),
        ([60, 21, 20, 21, 20], [25, 26, 25, 26, 25], "inconclusive", 25.4 / 28.4),
        ([20, 21, 20, 21], [30, 10, 11, 10], "inconclusive", 15.25 / 20.5),
        ([20, 21, 20, 21, 20], [30, 29, 11, 10, 11], "inconclusive", 18.2 / 20.4),
    ],
)
def test_one_disturbed_repeat_hides_no_verdict_and_no_regression(before, after, verdict, ratio):
    times = {"a": before, "b": after}
    runs = [made_run(name, {"step_time_s": t}) for name, each in times.items() for t in each]
    comparison = compare([runs], 0.02)
    a, b = comparison.entries
    assert (b.verdict, b.ratio) == (verdict, pytest.approx(ratio))
    assert b.arm.metrics["step_time_s"] / a.arm.metrics["step_time_s"] == pytest.approx(ratio)
    slowest, text = max(runs, key=lambda run: run.metrics["step_time_s"]), forms.as_text(comparison)
    assert verdict == "inconclusive" or slowest not in (a.arm.representative, b.arm.representative)
    for words in ("5 (1 left out)", f"Run {slowest.id} of", "Caution: a far slower repeat"):
        assert (words in text) == (verdict != "inconclusive")


def test_the_interval_is_welchs_on_the_logarithms():
    before, after = [10, 10.4, 9.7], [12, 13.5, 12.2, 11.1]
    test = stats.ttest_ind(*(list(map(math.log, v)) for v in (after, before)), equal_var=False)
    expected = [math.exp(end) for end in test.confidence_interval(1 - 0.05 / 3)]
    assert difference(before, after, "higher", 0.02, 3).interval == pytest.approx(expected)


def test_the_interval_matches_a_textbook_case_and_never_overflows():
    # The logarithms have means 1 and 4, and variance 1: t is 2.776445, at 4 degrees of freedom.
    before, after = ([math.exp(x + shift) for x in (0, 1, 2)] for shift in (0, 3))
    half = 2.776445 * math.sqrt(2 / 3)
    interval = difference(before, after, "higher", 0.02).interval
    assert interval == pytest.approx((math.exp(3 - half), math.exp(3 + half)))
    wild = difference([1, 1.001], [1e-6, 1e6], "higher", 0.02, 100)
    assert wild.interval == pytest.approx((math.exp(-50), math.exp(50)), rel=1e-3, abs=0)


@pytest.mark.parametrize(
    ("speeds", "noise", "repeats", "expected", "words"),
    [
        ([100, 120, 90], 0.002, 5, ["better", "worse"], "arm1 is 1."),
        ([100, 120, 120.5], 0.002, 5, ["better"] * 2, "too close to arm1 to say which is better"),
        ([100, 80], 0.001, 2, ["worse"], "arm0 is 1.25"),
        ([100, 80], 0, 2, [None], "the repeats of arm0 and arm1 are identical"),
        ([100, 101], 0.001, 5, ["same"], "No arm beats arm0"),
        ([100, 103], 0.2, 3, ["inconclusive"], "No winner"),
        ([100, 150], 0, 1, [None], "as arm0 in samples per second, but one run gives no verdict"),
    ],
)
def test_the_answer(speeds, noise, repeats, expected, words):
    comparison = sweep(random.Random(3), speeds, noise, repeats)
    assert verdicts(comparison) == expected
    assert words in answer(comparison)


def test_unlike_runs_are_never_averaged_and_what_differs_is_named():
    runs = [
        made_run("job", {"step_time_s": seconds}, tags={"mltrace.driver": driver}, bs=8)
        for driver, seconds in (("570", 1.0), ("580", 0.5), ("570", 1.02), ("580", 0.51))
    ]
    comparison = compare([[made_run("big", {}, "oom"), *runs]], 0.02)
    assert [arm.name for arm in comparison.arms] == ["job driver=570", "big", "job driver=580"]
    assert comparison.entries[2].difference.verdict == "better"
    assert comparison.warnings == [
        "The arms differ in driver: 570 (job driver=570), 580 (job driver=580).",
    ]


def test_a_failed_repeat_is_shown_and_not_averaged():
    runs = [made_run("a", {"wall_s": s}, how) for s, how in ((10, "ok"), (1, "failed"), (12, "ok"))]
    (arm,) = compare([runs], 0.02).arms
    assert (arm.outcome, arm.metrics["wall_s"]) == ("failed", 11)


def test_counters_come_largest_change_first_and_profiled_times_draw_a_warning():
    def captured(name, ns, hits):
        metrics = {"kernel/duration_ns": ns, "kernel/l2_hit_pct": hits, "wall_s": 9}
        return made_run(name, metrics, tags={"mltrace.timed_under": "ncu"})

    runs = [captured("cold", 100, 40), captured("warm", 90, 99)]
    comparison = compare([runs], 0.02)
    assert [c.subject for c in comparison.entries[1].changes] == ["l2_hit_pct", "duration_ns"]
    assert not comparison.warnings
    assert compare([runs], 0.02, "wall_s").warnings[0] == (
        "These arms ran under a profiler, which distorts their times: cold (ncu), warm (ncu)."
    )


def test_the_table_names_the_profiler_that_the_run_names():
    run = made_run("a", {"wall_s": 9}, tags={"mltrace.timed_under": "toy"})
    text = forms.as_text(compare([[run]], 0.02))
    assert "ok (toy)" in text
    assert "(toy): the profiler distorts these times" in text
    assert "ncu" not in text


@pytest.mark.parametrize(
    ("metric", "title"),
    [
        ("step_time_s", "step time s"),
        ("client/median_ttft_ms", "first token ms"),
        ("reported/output_throughput", "tokens/s"),
        ("attention/shapes", "shapes"),
    ],
)
def test_the_columns_follow_the_metrics_and_not_the_kind_of_job(metric, title):
    titles, _ = table.cells(compare([[made_run("a", {metric: 1})]], 0.02))
    assert titles == ["arm", "outcome", title]


def repeated(name, key, *values, **params):
    return [made_run(name, {key: value}, **params) for value in values]


def test_two_sweeps_are_compared_arm_by_arm():
    old = repeated("slow", "wall_s", 1.0, 1.001, t=1) + repeated("fast", "wall_s", 0.2, 0.201, t=2)
    new = repeated("slow", "wall_s", 1.0, 1.001, t=1) + repeated("fast", "wall_s", 0.8, 0.801, t=2)
    comparison = compare([old, new], 0.02)
    assert verdicts(comparison) == [None, "same", "worse"]
    assert answer(comparison).endswith("is 299.3% worse than its baseline in wall time.")
    assert "1 same, 1 worse. At worst, fast" in answer(comparison)


def test_zeros_are_not_dropped_from_an_arm():
    key = "gpu/throttled_pct"
    comparison = compare([repeated("a", key, 0, 0, 10, 11) + repeated("b", key, 5, 5.1)], 0.02, key)
    assert answer(comparison).startswith("No comparison")
    assert "is 0 or less, which gives no ratio, in a" in comparison.warnings[-1]


def test_a_win_names_a_faster_arm_that_has_no_verdict():
    key = "samples_per_s"
    runs = repeated("a", key, 100, 100.1) + repeated("b", key, 110, 110.1) + repeated("c", key, 500)
    assert answer(compare([runs], 0.02)).endswith("No verdict on c, which may be better.")


def test_a_swept_key_does_not_hide_one_that_ends_alike():
    runs = [made_run(f"log_steps={n}", {"wall_s": 1}, log_steps=n, steps=n) for n in (1, 2)]
    assert compare([runs], 0.02).warnings == ["The arms' configs differ in steps."]


def test_no_arm_wins_while_one_was_too_short_to_time():
    runs = repeated("a", "step_time_s", 0.04, 0.041) + repeated("b", "step_time_s", 0.02, 0.021)
    comparison = compare([runs + repeated("c", "steps", 40, 40)], 0.02)
    assert (comparison.winner, comparison.entries[1].verdict) == (None, "better")
    assert [confounder.kind for confounder in comparison.confounders] == ["untimed"]
