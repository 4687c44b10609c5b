"""A monitor's output becomes a run's samples."""

import math
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from enum import StrEnum
from itertools import islice
from pathlib import Path

from mltrace.commands.importing.source import Monitor
from mltrace.formats.detect import open_trace
from mltrace.formats.text import FormatError
from mltrace.record.catalogue import GPU_FIELDS
from mltrace.record.samples import SampleFile

_ROWS_AT_ONCE = 4096


class Times(StrEnum):
    """Where the times of a run's samples come from."""

    RECORDED = "recorded"
    INTERVAL = "interval"
    NONE = "none"
    UNREAD = "unread"
    EMPTY = "empty"


@dataclass(frozen=True)
class Options:
    """What the user says of traces that do not say it themselves."""

    columns: str | None = None
    interval_s: float | None = None

    def add_to(self, times: str | None) -> bool:
        """Whether they supply what an earlier import lacked."""
        supplied = {Times.NONE: self.interval_s, Times.UNREAD: self.columns}
        return any(times == lack and option for lack, option in supplied.items())


@dataclass(frozen=True)
class Converted:
    times: Times
    notes: list[str]
    # The Unix times of the first and the last sample, if the file has dates.
    span: tuple[float, float] | None = None
    gpu_memory_mib: dict[str, float | None] = field(default_factory=dict)
    gpu_names: str = ""


def columns_for(path: Path, options: Options) -> str | None:
    """One folder can hold several kinds of trace: --columns is for those that need it.

    Raises FormatError if the start of the trace cannot be read either way.
    """
    try:
        with open_trace(path):
            return None
    except FormatError:
        if options.columns is None:
            raise
    with open_trace(path, options.columns):
        return options.columns


def _in_zone(time: float, zone: tzinfo | None) -> float:
    """The readers take a time without a zone to be this machine's."""
    return datetime.fromtimestamp(time).replace(tzinfo=zone).timestamp() if zone else time


def _note_on_times(times: Times, monitor: Monitor, options: Options) -> list[str]:
    if times == Times.INTERVAL:
        return [
            f"The trace has no times: its samples were placed {options.interval_s:g} s apart, by "
            "--interval. The system/ series and any energy are only as exact as that."
        ]
    if times != Times.NONE:
        return []
    hint = f" The script sleeps {monitor.sleep_s} s after each query, whose own time adds to that."
    return [
        "The trace has no times, so there are no system/ series and no energy. Import again with "
        f"--interval SECONDS to add them.{hint if monitor.sleep_s else ''}"
    ]


def _convert(monitor: Monitor, target: Path, origin: float, options: Options) -> Converted:
    columns = columns_for(monitor.path, options)
    with open_trace(monitor.path, columns) as trace:
        times = (
            Times.RECORDED if trace.timed else Times.INTERVAL if options.interval_s else Times.NONE
        )
    # As in a new run, gpu0 is the job's first GPU.
    own = {index: f"gpu{n}" for n, index in enumerate(monitor.gpus or ())}

    def device(index: int) -> str | None:
        return own.get(index) if own else f"gpu{index}"

    first, last = math.inf, -math.inf
    with (
        open_trace(monitor.path, columns, options.interval_s) as trace,
        closing(SampleFile(target, GPU_FIELDS)) as file,
    ):

        def placed(time: float) -> float:
            return _in_zone(time, monitor.zone) if trace.dated else origin + time

        rows = (
            (None if sample.time is None else placed(sample.time), name, sample.values)
            for sample in trace
            if (name := device(sample.gpu))
        )
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            file.write(batch)
            if known := [time for time, _, _ in batch if time is not None]:
                first, last = min(first, *known), max(last, *known)
    gpus = {name: gpu for index, gpu in trace.gpus.items() if (name := device(index))}
    if missing := [index for index in own if index not in trace.gpus]:
        raise FormatError(f"it has no samples of the job's GPU {missing[0]}")
    return Converted(
        times,
        [f"{monitor.path.name}: {note}" for note in trace.notes]
        + _note_on_times(times, monitor, options)
        + ["Samples that are seconds apart can miss a peak."] * bool(monitor.sleep_s),
        (first, last) if trace.dated and first <= last else None,
        {name: gpu.capacity_mib for name, gpu in gpus.items() if gpu.capacity_mib},
        ", ".join(sorted({gpu.name for gpu in gpus.values() if gpu.name})),
    )


def convert(monitor: Monitor, target: Path, origin: float, options: Options) -> Converted:
    """Samples without a date count from `origin`. Raises FormatError, and then leaves no file."""
    try:
        return _convert(monitor, target, origin, options)
    except FormatError:
        target.unlink(missing_ok=True)
        raise
