"""The observer and the reader of its records agree on the ids of its parts."""

from mltrace.formats.observer import ObserverPart, Process
from mltrace.inside import loop, patches


def test_the_reader_knows_the_observers_ids():
    parts = (loop.STEPS, patches.LOADERS, loop.WINDOW, loop.WORK)
    assert [part.name for part in parts] == list(ObserverPart)


def test_the_names_in_released_records_are_read_as_ids():
    process = Process()
    for name in ("steps", "data loaders", "the profiler", "work"):
        process.add({"type": "fault", "part": name, "error": "KeyError()"})
    assert list(process.faults) == list(ObserverPart)
