"""The search among speed-ups, on simulated jobs."""

import math
import random
import re
from dataclasses import replace

import pytest

from mltrace.comparison.view import Check, Sameness
from mltrace.features.tune.answer import Findings
from mltrace.features.tune.speedups import SPEEDUPS, Costs
from mltrace.features.tune.tuning import NO_TIME, Measured, Stage, Tuning
from mltrace.record.tag_names import FINDING_PREFIX
from mltrace.sweep.search import drive
from tests.helpers import made_run

EVERYTHING = Costs(*[0.3] * len(Costs._fields))
LOADER = EVERYTHING._replace(data_wait=0.9)


class NoEffects(dict):
    """Stands in for the lines of a job, which only the edits need."""

    def __missing__(self, _):
        return self

    def of(self, _):
        return []


class Job:
    """Each speed-up divides the step by its gain. A gain may also be what goes wrong."""

    # The seconds of a run, of a pass of the check, and of compiling with a cold cache.
    run_s, pass_s, compile_s, is_gpu_bound = 10, 2, 20, False

    def __init__(
        self, gains, verdicts=None, budget_s=1000, noise=0.005, seed=0, costs=EVERYTHING, doubt=()
    ):
        self.gains, self.verdicts, self.costs = gains, verdicts or {}, costs
        self.left_s, self.noise, self.random = budget_s, noise, random.Random(seed)
        self.runs = []
        self.tuning = Tuning(
            self.run, self.check, lambda: set(doubt), lambda: self.left_s, 0.02, lambda _: None
        )
        self.findings = Findings(self.tuning, made_run("survey", {}), effects=NoEffects())
        survey = self.measured(())
        drive(self.tuning.steps(survey, list(gains), False), lambda _: [])
        self.findings.has_ended = True
        self.findings.repeats = {
            names: [made_run("", {"step_time_s": run.step_s}) for run in runs]
            for names, runs in self.tuning.repeats.items()
        }
        self.answer = self.findings.as_json()

    def measured(self, names):
        gains = [self.gains[name] for name in names]
        if "crash" in gains:
            return Measured(None, failure="it ended as failed: RuntimeError")
        idle = {name: "the script already uses it" for name in names if self.gains[name] == "idle"}
        step_s = self.random.gauss(1, self.noise) / math.prod(
            1.1 if g == "idle" else g for g in gains
        )
        compile_s = self.compile_s * ("compile" in names)
        seconds = self.run_s, self.pass_s + compile_s, compile_s
        return Measured(step_s, self.costs, step_s, 0, *seconds, self.is_gpu_bound, obstacles=idle)

    def run(self, names, stage, limit_s):
        yield []
        seconds, is_first = self.run_s, (names, stage) not in self.runs
        if is_first:
            seconds += self.pass_s * (stage is Stage.CONFIRMATION) * (1 if names else 3)
            seconds += self.compile_s * ("compile" in names)
        self.runs.append((names, stage))
        if seconds > limit_s or any(self.gains[name] == "hang" for name in names):
            self.left_s -= limit_s
            return Measured(None, failure=NO_TIME, is_cut=True)
        self.left_s -= seconds
        return self.measured(names)

    def check(self, names):
        verdicts = [self.verdicts[name] for name in ("", *names) if name in self.verdicts]
        return Check(min(verdicts, default=Sameness.SAME), "The reason.")


def test_it_combines_what_helps_and_says_why_the_rest_is_left_out():
    gains = {"workers": 2, "gc": "crash", "bf16": 0.8, "tf32": 1.5, "compile": 1.6}
    job = Job(gains | {"cuda_graphs": "idle", "channels_last": "hang", "fused_optimizer": 1})
    assert set(job.answer["speedups"]) == {"workers", "tf32", "compile"}
    low, high = job.answer["interval"]
    assert low < 4.8 < high < 5.2
    reasons = {name: why.split()[0] for name, why in job.answer["rejected"].items()}
    assert reasons == {
        **{"gc": "it", "bf16": "slower", "cuda_graphs": "no"},
        **{"channels_last": "it", "fused_optimizer": "no"},
    }
    assert "hung" in job.answer["rejected"]["channels_last"]
    share = re.search(r"- workers: (\d+)% of the gain", job.answer["answer"])[1]
    assert int(share) == pytest.approx(100 * math.log(2) / math.log(4.8), abs=1)
    # It saves an eighth of a second in each step.
    assert "Compiling took 20 s, and has paid off at step 1" in job.answer["answer"]
    confirmations = [bool(names) for names, stage in job.runs if stage is Stage.CONFIRMATION]
    assert confirmations == [False, True, False, True, False, True]


@pytest.mark.parametrize(("gain", "faster"), [(1.2, "cuda_graphs"), (3, "compile")])
def test_compile_and_cuda_graphs_are_never_combined(gain, faster):
    assert Job({"compile": gain, "cuda_graphs": 2}).answer["speedups"] == (faster,)


def test_what_the_profile_does_not_support_is_not_tried():
    job = Job({"workers": 2, "gc": 2}, costs=Costs(0.5, *[0] * 7))
    assert {names for names, _ in job.runs} == {(), ("workers",)}
    assert job.answer["rejected"] == {"gc": "not tried, as the profile promises too little"}


@pytest.mark.parametrize("culprit", ["workers", "bf16", "gc"])
def test_a_set_that_computes_something_else_is_never_offered(culprit):
    gains = {"workers": 2, "bf16": 3, "gc": 1.5}
    answer = Job(gains, {culprit: Sameness.DIFFERENT}).answer
    assert set(answer["speedups"]) == gains.keys() - {culprit}
    assert answer["rejected"] == {culprit: "it changes the results: The reason"}
    assert answer["unverified"] is None


@pytest.mark.parametrize("doubt", [(), ["bf16"]])
def test_an_undecided_set_is_offered_beside_the_best_verified_one(doubt):
    gains = {"workers": 2, "bf16": 3, "tf32": 1.5}
    answer = Job(gains, {"bf16": Sameness.UNKNOWN}, doubt=doubt).answer
    assert set(answer["speedups"]) == {"workers", "tf32"}
    assert set(answer["unverified"]["speedups"]) == {"workers", "bf16"}
    assert answer["unverified"]["speedup"] == pytest.approx(6, rel=0.03)
    assert answer["rejected"] == {"bf16": "unverified: The reason"}


def test_a_job_that_amplifies_rounding_needs_two_checks_for_both_sets():
    doubt = {"bf16": 1.3, "channels_last": 1.3, "cudnn_benchmark": 1.3}
    job = Job(doubt | {"workers": 1.6}, dict.fromkeys(doubt, Sameness.UNKNOWN), doubt=doubt)
    assert job.answer["speedups"] == ("workers",)
    assert set(job.answer["unverified"]["speedups"]) == {"workers", *doubt}
    assert len({names for names, stage in job.runs if names and stage is Stage.CONFIRMATION}) == 2


@pytest.mark.parametrize(("verdict", "offered"), [("same", 2), ("different", 1)])
def test_a_doubtful_speed_up_still_gets_its_check(verdict, offered):
    answer = Job({"workers": 2, "bf16": 3}, {"bf16": Sameness(verdict)}, doubt=["bf16"]).answer
    assert (len(answer["speedups"]), answer["unverified"]) == (offered, None)


@pytest.mark.parametrize("compile_s", range(10, 200, 10))
def test_a_slow_compilation_never_costs_the_gains_before_it(compile_s):
    times = {"run_s": 12, "pass_s": 12, "compile_s": compile_s, "is_gpu_bound": True}
    gains = {"bf16": 2.5, "fused_optimizer": 1.08, "compile": 2.3}
    job = type("Transformer", (Job,), times)(gains, budget_s=230)
    assert set(job.answer["speedups"]) == gains.keys() - ({"compile"} if compile_s > 60 else set())


def test_a_second_look_at_a_small_gain_never_costs_another_speed_up_its_trial():
    doubt = {"bf16": 1.1, "channels_last": 1.6, "cudnn_benchmark": 1.1, "compile": 1}
    gains = {"workers": 2.1, "cuda_graphs": 1.07, "fused_optimizer": 1} | doubt
    resnet = type("ResNet", (Job,), {"run_s": 15, "pass_s": 10})
    job = resnet(gains, dict.fromkeys(doubt, Sameness.UNKNOWN), 280, costs=LOADER, doubt=doubt)
    assert job.answer["speedups"] == ("workers", "cuda_graphs")
    assert {"bf16", "channels_last"} < set(job.answer["unverified"]["speedups"])


@pytest.mark.parametrize("is_gpu_bound", [True, False])
def test_a_small_but_steady_gain_is_kept_for_a_compilation_that_leaves_no_time(is_gpu_bound):
    times = {"run_s": 16, "pass_s": 19, "compile_s": 40, "is_gpu_bound": is_gpu_bound}
    gains = {"bf16": 2.7, "fused_optimizer": 1.02, "compile": 2}
    job = type("Transformer", (Job,), times)(gains, budget_s=320, noise=0.001)
    assert "compile" in job.answer["speedups"]
    assert ("fused_optimizer" in job.answer["speedups"]) == is_gpu_bound


class SlowSurvey(Job):
    def measured(self, names):
        found = super().measured(names)
        return found if self.runs else replace(found, cost=1.5, step_s=1.5)


@pytest.mark.parametrize(("gain", "shares"), [(1, ["100"]), (2, ["50", "50"])])
def test_a_survey_that_was_slow_by_chance_earns_the_first_speed_up_no_credit(gain, shares):
    answer = SlowSurvey({"workers": gain, "gc": 2}, costs=LOADER, noise=1e-5).answer
    assert re.findall(r"(\d+)% of the gain", answer["answer"]) == shares
    assert ("workers" in answer["speedups"]) == (gain > 1)


def test_compiling_pays_off_by_the_step_times_that_the_answer_shows():
    class LuckyTrial(Job):
        def measured(self, names):
            self.gains["compile"] = 4 if self.runs[-1:] == [(names, Stage.TRIAL)] else 1.6
            return super().measured(names)

    answer = LuckyTrial({"compile": 1.6}, noise=1e-5).answer["answer"]
    assert "625 ms in place of 1,000. Compiling took 20 s, and has paid off at step 54." in answer


def test_a_job_that_is_already_tuned_is_spared_the_passes_of_the_check():
    job = Job({"workers": 1, "gc": 0.9})
    assert {stage for _, stage in job.runs} == {Stage.TRIAL}


@pytest.mark.parametrize(("is_gpu_bound", "repeats"), [(True, 2), (False, 1)])
def test_short_of_time_the_survey_is_a_repeat_if_the_gpu_sets_the_pace(is_gpu_bound, repeats):
    job = type("Short", (Job,), {"is_gpu_bound": is_gpu_bound})({"bf16": 3}, budget_s=40)
    assert [len(job.tuning.repeats[names]) for names in ((), ("bf16",))] == [repeats, 2]
    assert bool(job.answer["speedups"]) == is_gpu_bound


def test_a_trial_that_may_have_been_lucky_is_never_a_repeat():
    job = Job({"workers": 1.1}, budget_s=60)
    assert len(job.tuning.repeats["workers",]) == job.runs.count((("workers",), Stage.CONFIRMATION))


def test_nothing_is_recommended_for_a_job_that_cannot_be_checked():
    answer = Job({"workers": 2, "bf16": 3}, {"": Sameness.UNKNOWN}).answer
    assert (answer["speedups"], answer["speedup"]) == ([], 1)
    assert set(answer["unverified"]["speedups"]) == {"workers", "bf16"}


@pytest.mark.parametrize("evaluating", [[], [("workers",)], [(), ("workers",)]])
def test_an_evaluation_that_only_the_faster_arm_reached_is_not_its_cost_in_memory(evaluating):
    findings = Job({"workers": 4}).findings
    for names, runs in findings.repeats.items():
        for run in runs:
            run.metrics["torch/peak_allocated_mib"] = 465 if names in evaluating else 121
            run.metrics.update({"paused/evaluation_s": 0.4} if names in evaluating else {})
    changes, is_fair = findings.sentences()[2], len(evaluating) != 1
    assert ("MiB" in changes, "until=N" in changes) == (is_fair, not is_fair)


def test_a_busy_host_casts_doubt_on_nothing_helped():
    findings = Job({"workers": 1}).findings
    findings.survey = made_run("survey", {}, tags={f"{FINDING_PREFIX}busy_host": "It was busy."})
    assert findings.sentences()[0].startswith("Nothing helped, but other work")


def test_a_gain_that_the_time_left_unsettled_is_not_called_nothing():
    jobs = [Job({"workers": 1.7}, budget_s=75, noise=0.15, seed=seed) for seed in range(20)]
    unsettled = [
        job.answer for job in jobs if "repeats" in job.answer["rejected"].get("workers", "")
    ]
    assert unsettled
    assert all(each["answer"].startswith("No speed-up was confirmed") for each in unsettled)


def test_an_interval_of_two_repeats_that_says_nothing_is_not_shown():
    answer = Job({"workers": 1.3}, budget_s=50, noise=0.03, seed=1).answer
    assert answer["rejected"]["workers"].endswith("but two repeats could not confirm that")


def diverging(gains, names, stage, count):
    """Tune a job that fails in one of its runs."""

    class Diverging(Job):
        def measured(self, own):
            is_it = self.runs[-1:] == [(names, stage)] and self.runs.count((names, stage)) == count
            return Measured(None, failure="loss is nan") if is_it else super().measured(own)

    return Diverging(gains).answer


@pytest.mark.parametrize("count", [1, 2])
def test_a_baseline_that_fails_in_a_repeat_is_the_answer(count):
    answer = diverging({"bf16": 2}, (), Stage.CONFIRMATION, count)
    assert answer["speedups"] == []
    assert answer["answer"].startswith("The job cannot be tuned: as it is, loss is nan.")


def test_a_crash_in_the_second_trial_rejects_a_speed_up():
    assert diverging({"gc": 1.1}, ("gc",), Stage.TRIAL, 2)["rejected"] == {"gc": "loss is nan"}


def test_a_rival_comes_back_if_the_one_in_its_place_is_dropped():
    verdicts = dict.fromkeys(["gc", "compile"], Sameness.DIFFERENT)
    costs = EVERYTHING._replace(garbage_collection=0.9)
    job = Job({"cuda_graphs": 2, "compile": 3, "gc": 1.5}, verdicts, costs=costs)
    assert job.answer["speedups"] == ("cuda_graphs",)


def test_a_doubtful_speed_up_is_not_blamed_for_the_unknown_of_another():
    answer = Job({"gc": 3, "compile": 3}, {"gc": Sameness.UNKNOWN}, doubt=["compile"]).answer
    assert (answer["speedups"], list(answer["rejected"])) == (("compile",), ["gc"])


def test_a_gain_that_changes_the_results_is_not_called_nothing():
    answer = Job({"workers": 2}, {"workers": Sameness.DIFFERENT}).answer["answer"]
    assert answer.startswith("Nothing helped without changing the results.")


@pytest.mark.parametrize("seed", range(10))
def test_whatever_the_budget_only_checked_sets_are_offered_and_the_reasons_are_true(seed):
    draw = random.Random(seed)
    for _ in range(40):
        gains = {name: draw.choice([1, 1.1, 2, 3]) for name in draw.sample(list(SPEEDUPS), 4)}
        verdicts = {name: draw.choice(list(Sameness)) for name in gains}
        job = Job(gains, verdicts, draw.randint(30, 300), doubt=draw.sample(list(gains), 1))
        offered = (job.answer["unverified"] or job.answer)["speedups"]
        assert Sameness.DIFFERENT not in map(verdicts.get, offered)
        assert sorted([*job.answer["speedups"], *job.answer["rejected"]]) == sorted(gains)
        timed = {name for names, _ in job.runs[:-1] for name in names if name != "compile"}
        for name, why in job.answer["rejected"].items():
            assert not (why.startswith("not tried") and name in timed and why != NO_TIME)
            assert "changes the results" not in why or verdicts[name] is Sameness.DIFFERENT


def test_a_set_that_fails_late_in_a_repeat_is_not_called_useless():
    answer = diverging({"bf16": 2}, ("bf16",), Stage.CONFIRMATION, 2)
    assert answer["rejected"] == {"bf16": "a repeat of speedups=[bf16] failed: loss is nan"}
    assert answer["answer"].startswith("Nothing is recommended")
    assert "'speedups=[],[bf16]'" in answer["answer"]


def test_noise_is_seldom_a_win():
    useless = dict.fromkeys(SPEEDUPS, 1)
    answers = [Job(useless, noise=0.08, seed=seed).answer for seed in range(100)]
    assert sum(bool(answer["speedups"]) for answer in answers) <= 3
    assert answers[0]["answer"].startswith("Nothing helped.")


@pytest.mark.parametrize("budget_s", range(0, 200, 13))
def test_it_keeps_to_its_budget_and_accounts_for_every_speed_up(budget_s):
    gains = {"workers": 2, "bf16": 3, "gc": 1.1, "compile": 1.5}
    job = Job(gains, {"bf16": Sameness.UNKNOWN}, budget_s=budget_s)
    assert job.left_s >= 0
    assert sorted([*job.answer["speedups"], *job.answer["rejected"]]) == sorted(gains)
    assert bool(job.answer["speedups"]) == bool(job.answer["interval"])
    if not job.answer["speedups"]:
        assert "raise tune.budget_s" in job.answer["answer"]


@pytest.mark.parametrize(
    ("budget_s", "doubt"),
    # If the survey has not foretold it, the check needs some time to spare.
    [*((s, ["bf16"]) for s in range(60, 200, 7)), *((s, []) for s in range(88, 200, 7))],
)
def test_an_undecided_check_leaves_time_to_confirm_another_set(budget_s, doubt):
    gains = {"workers": 2, "gc": 1.5, "bf16": 3}
    job = Job(gains, {"bf16": Sameness.UNKNOWN}, budget_s, costs=LOADER, doubt=doubt)
    assert "workers" in job.answer["speedups"]
