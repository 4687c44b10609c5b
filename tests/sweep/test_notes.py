"""Which notes of its runs a sweep prints."""

import pytest

from mltrace.config import arguments, compose
from mltrace.record.model import Outcome, Result
from mltrace.record.notes import doubt
from mltrace.sweep.points import plan_drafts, points_in
from mltrace.sweep.runs import RunRegistry


@pytest.mark.parametrize(("key", "names"), [("null", "ab"), ("vars.n", "a")])
def test_a_note_is_said_once_and_a_doubt_once_for_each_arm(tmp_path, capfd, key, names):
    words = f"search.key={key} -m name=a,b repeats=2 vars.n=1 gpus=0 -- true".split()
    with compose.hydra_session("run", arguments.parse("run", words)) as composer:
        points = points_in(plan_drafts(composer, composer.grid()))
    runs = RunRegistry(tmp_path)
    for number, point in enumerate(points):
        notes = [f"It took {number} s.", doubt("Hm.")]
        runs.say_details(point, None, None, Result(Outcome.OK, 0, notes=notes))
    doubts = [f"mltrace: {name}: Hm." for name in names]
    assert capfd.readouterr().err.splitlines() == ["mltrace: a: It took 0 s.", *doubts]
