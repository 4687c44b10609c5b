"""`repeats=auto`, in simulated sweeps and in a real one."""

import functools
import json
import random
from collections import Counter

import pytest

from mltrace.comparison.compare import as_configured
from tests import simulated
from tests.helpers import OFFLINE, made_run


@pytest.fixture(scope="module")
def simulate():
    """Return a function that runs the real search, with drawn speeds in place of jobs."""

    @functools.cache
    def search_of(names):
        words = ("-m", f"name={names}", "repeats=auto", "--", "true")
        with simulated.search_for("run", *words) as search:
            return search

    def sweep(**speeds):
        def job(point):
            speed = speeds[point.name]()
            metrics, outcome = ({"samples_per_s": speed}, "ok") if speed else ({}, "failed")
            return made_run(point.name, metrics, outcome, point.tags, repeats="auto")

        search = search_of(",".join(speeds))
        _, rounds = simulated.simulate(search.steps(), job)
        runs = [result.run for results in rounds for result in results]
        return as_configured(runs, search.first.hints), "".join(run.name for run in runs)

    return sweep


def noisy(mean, noise, seed):
    draws = random.Random(seed)
    return lambda: mean * draws.lognormvariate(0, noise)


def test_equal_arms_seldom_get_a_winner(simulate):
    speed = noisy(100, 0.05, seed=1)
    winners = [simulate(a=speed, b=speed)[0].winner for _ in range(1000)]
    assert 0 < sum(winner is not None for winner in winners) < 50


def test_a_real_effect_is_found_with_fewer_runs_than_ten_repeats(simulate):
    speeds = {"a": noisy(100, 0.03, seed=2), "b": noisy(110, 0.03, seed=3)}
    sweeps = [simulate(**speeds) for _ in range(100)]
    assert all(comparison.winner.arm.name == "b" for comparison, _ in sweeps)
    assert sum(len(order) for _, order in sweeps) < 0.6 * 20 * len(sweeps)


def test_a_settled_arm_is_dropped_and_the_others_stay_interleaved(simulate):
    speeds = {"a": noisy(100, 0.05, 4), "b": noisy(300, 0.05, 5), "c": noisy(100, 0.05, 6)}
    comparison, order = simulate(**speeds)
    assert order == "abc" * 3 + "ac" * 7
    assert [entry.verdict for entry in comparison.entries] == [None, "better", "inconclusive"]


@pytest.mark.parametrize("speed", [lambda: None, lambda: 90.0], ids=["failing", "identical"])
def test_an_arm_that_cannot_get_a_verdict_is_not_repeated(simulate, speed):
    assert Counter(simulate(a=noisy(100, 0.05, 7), b=speed)[1]) == {"a": 3, "b": 3}
    assert Counter(simulate(a=speed, b=noisy(100, 0.05, 7))[1]) == {"a": 3, "b": 3}


def test_a_real_sweep_goes_on_when_it_is_resumed_with_auto(ws):
    # The arms differ by 9, and their repeats by up to 6. That takes five repeats to show.
    job = """
        n=$(cat count$1 2>/dev/null || echo 0); echo $((n + 1)) > count$1
        echo "{'train_loss': 1, 'train_runtime': 1, 'fit_per_s': $((100 + 9 * $1 + 3 * (n % 3)))}"
    """
    ws.write("job.sh", job)
    metric = "compare.metric=reported/fit_per_s"
    sweep = ("run", "-m", OFFLINE, "gpus=0", "vars.arm=0,1", metric)
    command = ("--", "sh", "job.sh", "${vars.arm}")
    ws.mltrace(*sweep, "repeats=2", *command)
    preview = ws.mltrace(*sweep, "repeats=auto", "resume=true", "dry_run=true", *command).stdout
    assert preview.count("# vars.arm=") == 2
    done = ws.mltrace(*sweep, "repeats=auto", "resume=true", *command)
    assert "No verdict on vars.arm=1 after 3 repeats. Going on to 5." in done.stderr
    assert "times as fast as vars.arm=0" in done.stdout
    assert len(ws.runs()) == 10
    (own,) = ws.runs(sweeps=True)
    later = json.loads(ws.mltrace("compare", "latest", "--json", "--metric", metric[15:]).stdout)
    assert (
        later["arms"][1]["interval"]
        == json.loads(own.artifacts.comparison.with_suffix(".json").read_text())["arms"][1][
            "interval"
        ]
    )
