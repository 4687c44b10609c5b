"""`search.key`, with real jobs and with made-up results."""

import json
import signal

import pytest

from mltrace.errors import UsageError
from mltrace.record import tag_names
from mltrace.sweep.search import InterruptedSearchError
from tests.helpers import OFFLINE, assert_landed, made_run
from tests.simulated import search_for, simulate

# Takes the batch size and the largest that fits.
JOB = """
    echo "$1" >> tried
    if [ -e "hang$1" ]; then echo hanging; sleep 600; fi
    if [ "$1" -gt "$2" ]; then echo "torch.OutOfMemoryError: CUDA out of memory."; exit 1; fi
"""
COMMAND = ("--", "sh", "job.sh", "${vars.bs}", "${vars.fits}")


def search(ws, *settings, status=0):
    ws.write("job.sh", JOB)
    return ws.mltrace("run", "gpus=0", "search.key=vars.bs", *settings, *COMMAND, status=status)


def tried(ws):
    values = list(map(int, (ws.path / "tried").read_text().split()))
    (ws.path / "tried").unlink()
    return values


def found(ws):
    (sweep,) = ws.runs(sweeps=True)
    return {key: value for key, value in sweep.result().metrics.items() if "search" in key}


def test_the_largest_value_is_found_although_the_search_is_interrupted(ws, store):
    ws.write("job.sh", JOB)
    obstacle = ws.write("hang6", "")
    settings = ("search.goal=largest", "vars.bs=4", "vars.fits=5")
    process = ws.fork("run", "gpus=0", "search.key=vars.bs", *settings, *COMMAND)
    ws.await_log("hanging")
    process.send_signal(signal.SIGINT)
    assert "vars.bs=4 ran. Add resume=true" in ws.finish(process, 130).stdout
    assert (tried(ws), found(ws)) == ([4, 8, 6], {})

    obstacle.unlink()
    answer = "The largest vars.bs that runs is 5. vars.bs=6 is too large."
    assert answer in search(ws, *settings, "resume=true").stdout
    assert tried(ws) == [6, 5]
    (sweep,) = ws.runs(sweeps=True)
    stored = assert_landed(store, sweep)
    assert (stored.info.status, stored.data.metrics["search/value"]) == ("FINISHED", 5)
    assert "The largest vars.bs that runs is 5." in sweep.artifacts.report.read_text()
    assert json.loads(ws.mltrace("compare", "latest", "--json").stdout)["answer"] == answer


def made_up(point):
    """A job that is fastest at a batch size of 4, and runs until it is stopped."""
    size, fits = (int(point.config.vars[name]) for name in ("bs", "fits"))
    if size > fits:
        return made_run(point.name, {}, "oom")
    metrics = {"reported/fit_per_s": 100 - (size - 4) ** 2, "steps": point.config.until or 100}
    return made_run(point.name, metrics, until=point.config.until, **{"vars.bs": size})


def simulated(*settings, job=made_up):
    """Return the answer, and the points of each round."""
    with search_for("run", "search.key=vars.bs", *settings, "--", "echo", *COMMAND[3:]) as search:
        answer, rounds = simulate(search.steps(), job)
    return answer, [[result.point for result in results] for results in rounds]


def sizes(rounds):
    return [int(point.config.vars["bs"]) for points in rounds for point in points]


def test_the_value_is_doubled_and_then_bisected():
    answer, rounds = simulated("vars.bs=16", "vars.fits=92")
    assert sizes(rounds) == [16, 32, 64, 128, 96, 80, 88, 92, 94, 93]
    assert (answer.metrics, answer.succeeded) == ({"search/value": 92}, True)


def test_each_arm_has_a_search_whose_trials_stop_early():
    answer, rounds = simulated("-m", "vars.fits=1,9", "vars.bs=1", "search.max=4", "name=job")
    assert [sizes([points]) for points in rounds] == [[1, 1], [2, 2], [4]]
    assert answer.metrics == {"search/value/vars.fits_1": 1, "search/value/vars.fits_9": 4}
    assert rounds[0][0].name == "job vars.fits=1 vars.bs=1"
    assert {point.config.until for points in rounds for point in points} == {10}
    text = " ".join(answer.sentences)
    assert "vars.fits=1: The largest vars.bs that runs is 1." in text
    assert "vars.fits=9: The largest vars.bs that runs is 4. That is the limit" in text
    assert "vars.bs=1 ran for 10 steps. If a later batch" in text


def test_an_arm_that_has_ended_keeps_its_answer_when_the_others_are_interrupted():
    def job(point):
        if point.config.vars["bs"] == 4:
            raise InterruptedSearchError
        return made_up(point)

    answer, _ = simulated("-m", "vars.fits=1,9", "vars.bs=1", job=job)
    assert (answer.metrics, answer.succeeded) == ({"search/value/vars.fits_1": 1}, False)


def test_the_best_value_is_not_the_largest():
    metric = "compare.metric=reported/fit_per_s"
    answer, rounds = simulated("search.goal=best", "vars.bs=2", "vars.fits=7", metric)
    assert answer.sentences[0] == "The best vars.bs is 4, with reported/fit_per_s 100."
    assert "No smaller value" not in " ".join(answer.sentences)
    assert (sizes(rounds), answer.metrics) == ([2, 4, 8, 6, 5, 3], {"search/value": 4})


def test_another_failure_stops_the_search():
    def job(point):
        failed = made_run(point.name, {}, "failed", {tag_names.CAUSE: "ValueError: a bad shape"})
        return failed if point.config.vars["bs"] == 2 else made_up(point)

    answer, rounds = simulated("vars.bs=1", "vars.fits=9", job=job)
    assert answer.sentences[0] == "The search stopped at vars.bs=2."
    assert "ValueError: a bad shape" in answer.sentences[1]
    assert (sizes(rounds), answer.metrics, answer.succeeded) == ([1, 2], {}, False)


def test_a_search_in_which_nothing_runs_fails(ws):
    assert "even 1 is too large" in search(ws, OFFLINE, "vars.bs=1", "vars.fits=0", status=1).stdout
    assert (ws.runs(sweeps=True)[0].result().outcome, found(ws)) == ("failed", {})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("search.goal=best", "needs the key to vary"),
        ("search.key=", "needs the key to vary"),
        ("search.key=repeats", "does not change the job"),
        ("search.key=bs search.goal=fastest", "Choose from largest, best"),
        ("search.key=batch", "no key 'batch'.* args.batch=VALUE"),
        ("search.key=args.seed", "search.key=args.seed is not set"),
        ("search.key=lr", "starts from a whole number"),
        ("search.key=bs search.max=8", "search.max=8 is below bs=16"),
        ("search.key=bs -m bs=8,16", "both swept and searched"),
        ("-m search.key=bs,null", "has no search.key"),
        ("search.key=vars.n vars.n=1", "Nothing uses vars.n"),
        ("search.key=bs repeats=auto", "Give repeats as a count"),
        ("repeats=many", "Give a count, or auto"),
    ],
)
def test_a_search_that_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=message), search_for("train", *settings.split()):
        pass
