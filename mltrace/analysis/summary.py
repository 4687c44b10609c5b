"""A run's Result, from its evidence."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mltrace.analysis import outcome, resources, telemetry
from mltrace.analysis.training import Speed, Training
from mltrace.record.journal import History
from mltrace.record.model import Result
from mltrace.record.redact import Redactor
from mltrace.record.rundir import RunDir

_MAX_CAUSE = 300


def _last_sign_of_life(run: RunDir) -> float:
    files = (run.journal, run.log, run.gpu_samples, run.host_samples)
    return max([run.header.created, *(path.stat().st_mtime for path in files if path.exists())])


def _one_line(text: str, redact: Callable[[str], str]) -> str:
    # Redact first: a secret cut in two would not be recognised.
    line = "".join(c for c in " ".join(redact(text).split()) if c.isprintable())
    return line if len(line) <= _MAX_CAUSE else line[: _MAX_CAUSE - 3] + "..."


def summarise(
    run: RunDir, history: History, training: Training, redactor: Redactor, parquet: Path
) -> Result:
    """`training` has read the log. Writes the telemetry to `parquet` in the same pass."""
    started, ended = history.started, history.ended
    verdict, cause = outcome.judge(ended, training)
    result = Result(
        verdict,
        ended.time if ended else _last_sign_of_life(run),
        cause and _one_line(cause, redactor.tree),
        ended.exit_code if ended else None,
        notes=history.notes,
    )
    if started is None:
        return result
    notes = list(history.notes)
    speed, metrics = Speed(), {}
    # A fault in one part of the analysis must not cost the run its other figures.
    try:
        speed = training.speed(started.time)
        notes += training.log.notes + speed.notes
        metrics = speed.metrics | training.log.reported
    except Exception as error:
        notes.append(f"mltrace failed in timing the steps ({error!r}). Please report this.")
    try:
        devices = telemetry.convert(run, parquet, started.time, speed.phases.steady)
        figures, remarks = resources.summarise(
            devices,
            started.gpu_memory_mib,
            run.header.hints.gpus_assigned,
            metrics.get("samples_per_s"),
        )
        metrics, notes = metrics | figures, notes + remarks
    except OSError:
        raise
    except Exception as error:
        notes.append(f"mltrace could not read its samples ({error!r}). They are in {run.raw}.")
    if ended:
        metrics["wall_s"] = ended.time - started.time
    return replace(
        result,
        metrics={key: float(value) for key, value in metrics.items() if math.isfinite(value)},
        tags=speed.tags,
        notes=[redactor.text(note) for note in notes],
    )
