"""A new search is one subclass of Search, and works with each runner."""

import pytest

from tests.helpers import PYTHON

# Bisects for the largest size that the job accepts, which is 2.
SEARCH = """
    import sys
    from mltrace.config import arguments, compose
    from mltrace.record.model import Answer
    from mltrace.sweep.parallel import ParallelRunner
    from mltrace.sweep.points import plan_drafts
    from mltrace.sweep.serial import SerialRunner
    from mltrace.sweep.session import Search, SweepSession

    class Bisection(Search):
        def __init__(self, composer):
            self.composer = composer
            self.example = self.plan(1)
            self.first = self.example[0][0]

        def plan(self, size):
            return plan_drafts(self.composer, [self.composer.trial([f"vars.size={size}"])])

        def propose(self, results):
            fits = {r.point.config.vars["size"]: r.outcome == "ok" for r in results}
            self.low = max((size for size in fits if fits[size]), default=0)
            high = min((size for size in fits if not fits[size]), default=4)
            return self.plan((self.low + high) // 2) if high - self.low > 1 else []

        def answer(self):
            return Answer([f"The largest size is {self.low}."], {}, succeeded=True)

    settings = ["tracking.uri=offline", "gpus=0", "allow=failed"]
    parsed = arguments.parse("run", [*settings, "command=test ${vars.size} -le 2"])
    with compose.hydra_session("run", parsed) as composer:
        search = Bisection(composer)
        session = SweepSession(search)
        if sys.argv[1] == "parallel":
            runner = ParallelRunner(session.runs, session.interrupts, search.example)
        else:
            runner = SerialRunner(session.runs, session.interrupts)
        sys.exit(session.run(runner.run))
"""


@pytest.mark.parametrize("runner", ["serial", "parallel"])
def test_a_search_chooses_each_point_from_the_results_so_far(ws, runner):
    ws.write("search.py", SEARCH)
    assert "The largest size is 2" in ws.mltrace(runner, program=(PYTHON, "search.py")).stdout
    endings = [(run.header.name, run.result().outcome) for run in ws.runs()]
    assert endings == [("vars.size=2", "ok"), ("vars.size=3", "failed")]
    (sweep,) = ws.runs(sweeps=True)
    assert sweep.result().outcome == "ok"
