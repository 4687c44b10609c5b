"""A run's Result, from its evidence."""

import math
from dataclasses import replace
from pathlib import Path

from mltrace.analysis import diagnosis, outcome, resources, telemetry
from mltrace.analysis.phases import Interval, Phases
from mltrace.analysis.training import Speed, Training
from mltrace.record.journal import History, Phase
from mltrace.record.model import Result
from mltrace.record.redact import Redactor
from mltrace.record.run import FINDING_TAG
from mltrace.record.rundir import RunDir

_MAX_CAUSE = 300


def _one_line(text: str) -> str:
    line = "".join(c for c in " ".join(text.split()) if c.isprintable())
    return line if len(line) <= _MAX_CAUSE else line[: _MAX_CAUSE - 3] + "..."


def presentable(result: Result, redactor: Redactor) -> Result:
    """Without secrets or values that are not finite, and with a cause of one line."""
    return replace(
        result,
        # Redact first: a secret cut in two would not be recognised.
        cause=result.cause and _one_line(redactor.tree(result.cause)),
        metrics={k: float(v) for k, v in result.metrics.items() if math.isfinite(v)},
        notes=[redactor.text(note) for note in result.notes],
    )


def _of_server(history: History, started: float) -> Speed:
    """A server's steady phase is the time in which its client ran."""
    ready, begin, end = map(
        history.phases.get, (Phase.READY, Phase.CLIENT_STARTED, Phase.CLIENT_ENDED)
    )
    metrics = {"startup_s": ready - started} if ready else {}
    if not (begin and end):
        return Speed(metrics=metrics)
    return Speed(Phases(steady=[Interval(begin, end, 1)]), metrics | {"client_s": end - begin})


def summarise(run: RunDir, history: History, training: Training, parquet: Path) -> Result:
    """`training` has read the log. Writes the telemetry to `parquet` in the same pass."""
    started, ended = history.started, history.ended
    verdict, cause = outcome.judge(run, ended, training)
    result = Result(
        verdict,
        ended.time if ended else run.last_sign_of_life(),
        cause,
        ended.exit_code if ended else None,
        notes=history.notes,
    )
    if started is None:
        return result
    notes = list(history.notes)
    speed, metrics, findings = Speed(), {}, {}
    # A fault in one part of the analysis must not cost the run its other figures.
    try:
        if run.header.kind == "serve":
            speed = _of_server(history, started.time)
        elif run.header.kind != "attention":
            speed = training.speed(started.time)
            # A job under ncu is often no training, and its steps are of no interest.
            notes += [] if run.header.hints.capture else training.log.notes + speed.notes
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
        gpus, _ = resources.own_gpus(devices, run.header.hints.gpus_assigned)
        findings = diagnosis.diagnose(gpus, metrics, run.header.hints.capture is not None)
    except OSError:
        raise
    except Exception as error:
        notes.append(f"mltrace could not read its samples ({error!r}). They are in {run.raw}.")
    if ended:
        metrics["wall_s"] = ended.time - started.time
    tags = speed.tags | {FINDING_TAG + name: text for name, text in findings.items()}
    return replace(result, metrics=metrics, tags=tags, notes=notes)
