"""`mltrace sync` asks once which runs a store lacks, and still stores none twice."""

import shutil

import pytest

from mltrace.tracking.backlog import Backlog
from mltrace.tracking.store import Store
from mltrace.tracking.sync import Shipment
from tests.helpers import assert_landed
from tests.recorded import record_run


@pytest.mark.parametrize(("others", "lacks_new"), [(0, False), (20, True)])
def test_a_run_that_lost_its_cursor_is_found(ws, store, others, lacks_new):
    old, new = (record_run(ws.path, name) for name in ("run-old", "run-new"))
    target = Store(store.tracking_uri)
    Shipment(old, target, lambda: None).ship()
    shutil.rmtree(old.cursors)
    ids = ["run-old", "run-new", *(f"run-{number}" for number in range(others))]
    # A search that fills its page proves nothing about the other runs.
    assert bool(Backlog(ids).take(new.header, target)) == lacks_new
    backlog = Backlog(ids)
    for run in (new, old, new):
        Shipment(run, target, lambda: None, backlog=backlog).ship()
        assert_landed(store, run)
        shutil.rmtree(run.cursors)
