"""Check an arm against its baseline, from what their runs recorded."""

import json
from collections.abc import Iterable
from pathlib import Path

from mltrace.comparison.view import Check
from mltrace.features.check import verdict
from mltrace.features.check.distances import FAULT_SIZE, Kind
from mltrace.features.check.precisions import PRECISIONS
from mltrace.features.check.recording import Recording
from mltrace.record.run import NAMES, Run


def read(path: Path) -> Recording:
    try:
        return Recording.of_json(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return Recording(problem=f"its {path.name} is damaged")


def _recording(runs: Iterable[Run]) -> Recording:
    """Return the recording of an arm. Only its first run has one."""
    path = next(filter(None, (run.artifact(NAMES.check) for run in runs)), None)
    return read(path) if path else Recording(problem="none of its runs had a pass of check=true")


def check(baseline: Iterable[Run], arm: Iterable[Run], others: Iterable[Run] = ()) -> Check:
    """Return whether an arm's runs compute what the baseline's do.

    The first run of a sweep measures the job's noise. If that is in neither arm, give it among
    `others`.
    """
    paths = filter(None, (run.artifact(NAMES.check) for run in others))
    return verdict.judge(_recording(baseline), _recording(arm), map(read, paths))


def blurred_precisions(baseline: Iterable[Run]) -> set[int]:
    """Return the precisions in which an arm that rounds differently may well be `unknown`."""
    recording = _recording(baseline)
    noises = {bits: recording.noise.get(str(min(bits, recording.bits)), {}) for bits in PRECISIONS}
    return {bits for bits, noise in noises.items() if noise.get(Kind.GRADIENT, 0) > FAULT_SIZE}
